"""An evaluation's report as one HTML page that loads nothing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from toolrail.evals import baselines, scores


def to_html(report: Mapping[str, Any]) -> str:
    """The page. Whatever models and cases say stays text."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    cases: dict[str, dict[str, list[Any]]] = {}
    for card in report["models"]:
        for trial in card["trials"]:
            cases.setdefault(trial["case"], {}).setdefault(card["model"], []).append(trial)
    return environment.from_string(source).render(
        report=report,
        cases=cases,
        rows=list(scores.rows(report)),
        rates={label: key for key, label in scores.RATES.items()},
        regressions=[baselines.described(found) for found in report.get("regressions", ())],
    )
