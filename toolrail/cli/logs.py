"""The engine's log, as `--verbose` shows it."""

import logging
import sys

from toolrail.cli.terminal import visible

_FIELDS = ("thread_id", "call_id", "tool", "status", "reason", "result")


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = {name: getattr(record, name, None) for name in _FIELDS}
        pairs = "".join(f" {name}={value}" for name, value in fields.items() if value)
        return (super().formatMessage(record) + pairs).replace("\n", "\\n")

    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, as a live display stands in for stderr while it is drawn.
        sys.stderr.write(self.format(record) + "\n")


def show_log(verbose: bool) -> bool:
    """Send the log to standard error, or else keep even its warnings off the screen."""
    handler = _Handler() if verbose else logging.NullHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("toolrail")
    logger.addHandler(handler)
    if verbose:
        logger.setLevel(logging.DEBUG)
    return verbose
