"""The engine's log, as `--verbose` shows it and as a server or a worker writes it."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Annotated, Literal

import typer

from toolrail.cli.terminal import visible
from toolrail.telemetry.logs import JsonFormatter, scope

LogFormat = Annotated[
    Literal["text", "json"],
    typer.Option(
        "--log-format", help="Of the log on standard error.", envvar="TOOLRAIL_LOG_FORMAT"
    ),
]
_FIELDS = ("thread_id", "job", "call_id", "tool", "status", "reason", "result")
_LINE = "%(asctime)s %(levelname)s %(message)s"


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = {name: getattr(record, name, None) for name in _FIELDS}
        pairs = "".join(f" {name}={value}" for name, value in fields.items() if value)
        return (super().formatMessage(record) + pairs).replace("\n", "\\n")

    def format(self, record: logging.LogRecord) -> str:
        return visible(scope.get().secrets.text(super().format(record)))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, as a live display stands in for stderr while it is drawn.
        sys.stderr.write(self.format(record) + "\n")


def show_log(verbose: bool) -> bool:
    """Send the log to standard error, or else keep even its warnings off the screen."""
    handler = _Handler() if verbose else logging.NullHandler()
    handler.setFormatter(_Formatter(_LINE, "%H:%M:%S"))
    logger = logging.getLogger("toolrail")
    logger.addHandler(handler)
    if verbose:
        logger.setLevel(logging.DEBUG)
    return verbose


@contextlib.contextmanager
def service_log(form: str, verbose: bool) -> Iterator[None]:
    """Write every logger's records to standard error, and Toolrail's from `INFO` up."""
    handler = _Handler()
    handler.setFormatter(JsonFormatter() if form == "json" else _Formatter(_LINE))
    root, ours = logging.getLogger(), logging.getLogger("toolrail")
    for shown in [one for one in ours.handlers if isinstance(one, _Handler)]:
        ours.removeHandler(shown)
    ours.setLevel(logging.DEBUG if verbose else logging.INFO)
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
