"""Log records that say which thread and call they belong to, and hold no secret argument."""

import contextlib
import json
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from toolrail.telemetry.masking import Secrets


@dataclass(frozen=True, slots=True)
class Scope:
    """What the running code is working on."""

    thread_id: str | None = None
    call_id: str | None = None
    job: int | None = None
    secrets: Secrets = Secrets({})  # noqa: RUF009 (With no paths, it never changes.)


_IDS = ("thread_id", "call_id", "job")
_SECRETS = "_toolrail_secrets"
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
scope = ContextVar("toolrail_scope", default=Scope())  # noqa: B039 (It is frozen.)


@contextlib.contextmanager
def within(**fields: Any) -> Iterator[None]:
    """Set fields of the scope for a block, and for the tasks and threads that it starts."""
    before = scope.get()
    scope.set(replace(before, **fields))
    try:
        yield
    except Exception as error:
        # It is logged by whoever catches it, outside the turn whose secrets it may quote.
        if "secrets" in fields and fields["secrets"].paths:
            vars(error)[_SECRETS] = fields["secrets"]
        raise
    finally:
        scope.set(before)


def secrets_in(*values: object) -> Secrets:
    """The secrets of the turn that raised one of these, or else those of the running code."""
    errors = (vars(value) for value in values if isinstance(value, Exception))
    return next((one[_SECRETS] for one in errors if _SECRETS in one), scope.get().secrets)


def get_logger(name: str) -> logging.Logger:
    """One of Toolrail's loggers. Its records are complete and masked before any handler's turn."""
    logger = logging.getLogger(name)
    logger.addFilter(_prepare)
    return logger


def _prepare(record: logging.LogRecord) -> bool:
    here = scope.get()
    for name in _IDS:
        if getattr(here, name) is not None:
            vars(record).setdefault(name, getattr(here, name))
    secrets = secrets_in(*record.args or (), *record.exc_info or ())
    if secrets.paths:
        record.msg, record.args = secrets.text(record.getMessage()), None
        if record.exc_info:
            record.exc_text, record.exc_info = secrets.text(_traceback(record)), None
    return True


def _traceback(record: logging.LogRecord) -> str:
    if record.exc_info:
        return logging.Formatter().formatException(record.exc_info)
    return record.exc_text or ""


class JsonFormatter(logging.Formatter):
    """Writes a record as one line of JSON.

    What a tool logs gets its thread, call and trace too, and has secret arguments masked. That
    takes a handler which formats where the record was made, as `QueueHandler` does but its
    listener does not.
    """

    def format(self, record: logging.LogRecord) -> str:
        from opentelemetry import trace

        here = scope.get()
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": here.secrets.text(record.getMessage()),
        }
        line |= {name: getattr(record, name, getattr(here, name)) for name in _IDS}
        extra = {k: v for k, v in vars(record).items() if k not in _STANDARD and k not in line}
        line |= {name: here.secrets.data(_plain(value)) for name, value in extra.items()}
        span = trace.get_current_span().get_span_context()
        if span.is_valid:
            line |= {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
        line["exception"] = here.secrets.text(_traceback(record)) or None
        return json.dumps({name: value for name, value in line.items() if value is not None})


def _plain(value: object) -> Any:
    try:
        return json.loads(json.dumps(value, default=str, allow_nan=False))
    except (TypeError, ValueError):
        return str(value)
