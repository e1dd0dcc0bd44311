"""Calls that a model writes as text."""
