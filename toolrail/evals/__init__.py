"""Proving a flow before it ships: audits of logs, regression cases and scores for models."""

from toolrail.evals.regressions import CaseError, load_cases, run_case

__all__ = ["CaseError", "load_cases", "run_case"]
