"""Holds a report's rates to those of an earlier report."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from toolrail.errors import UsageError
from toolrail.evals.scores import RATES


class _Rate(BaseModel):
    rate: float | None = Field(ge=0, le=1)


class _Scorecard(BaseModel):
    model: str
    unanswered: int
    right_tool: _Rate
    valid_arguments: _Rate
    multi_step: _Rate
    needless_calls: _Rate


class _Report(BaseModel):
    cases_digest: str
    models: list[_Scorecard] = Field(min_length=1)


class Baseline:
    """An earlier report. Each model is held to its own scores there, or else to the only ones.

    Raises:
        UsageError: The file is no report, or can't be compared with these models on these cases.
    """

    def __init__(self, path: Path, models: Sequence[str], cases_digest: str) -> None:
        again = "Make one with: toolrail eval --output FILE.json"
        try:
            report = _Report.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise UsageError(f"Can't read {path}: {error.strerror}. {again}") from error
        except (ValidationError, UnicodeDecodeError):
            raise UsageError(f"{path} is not an evaluation's report in UTF-8. {again}") from None
        if report.cases_digest != cases_digest:
            raise UsageError(f"{path} is a baseline for other cases than these. {again}")
        named = {card.model: card for card in report.models}
        self._cards = {}
        for name in models:
            card = report.models[0] if len(named) == 1 else named.get(name)
            if card is None:
                raise UsageError(f"{path} has no scores for {name}, only for {', '.join(named)}.")
            if card.unanswered:
                raise UsageError(f"{path} is from a run that did not finish. {again}")
            self._cards[name] = card

    def regressions(self, report: Mapping[str, Any], tolerance: float) -> Iterator[dict[str, Any]]:
        """The rates that are worse by more than a tolerance."""
        for card in report["models"]:
            for key in RATES:
                before, now = getattr(self._cards[card["model"]], key).rate, card[key]["rate"]
                if before is None or now is None:
                    continue
                loss = now - before if key == "needless_calls" else before - now
                if round(loss, 9) > tolerance:
                    yield {"model": card["model"], "rate": key, "baseline": before, "now": now}


def described(regression: Mapping[str, Any]) -> str:
    """One regression as a sentence."""
    return (
        f"{regression['model']}: {RATES[regression['rate']].lower()} went from "
        f"{regression['baseline']:.1%} to {regression['now']:.1%}."
    )
