"""Proving a flow before it ships: audits of logs, regression cases and scores for models."""
