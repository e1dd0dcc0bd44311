"""What a tool returns when its result will come later."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic_core import CoreSchema, core_schema

from toolrail.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Wait:
    """Says that the work has begun, and that `deliver` will bring its result.

    Give `ToolContext.call_id` to whoever does the work: the result is delivered under that id.

    Attributes:
        expires_after: Seconds or a `timedelta`, after which the call has failed for good.
        note: What is awaited, for the model and for people.
    """

    expires_after: float | timedelta | None = None
    note: str = ""

    def __post_init__(self) -> None:
        span: object = self.seconds
        if span is not None and not (isinstance(span, int | float) and 0 < span < math.inf):
            raise UsageError("expires_after= must be a positive number of seconds, or a timedelta.")

    @property
    def seconds(self) -> float | None:
        """`expires_after` in seconds."""
        span = self.expires_after
        return span.total_seconds() if isinstance(span, timedelta) else span

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        # As a return annotation it says nothing of the result, so any path may bind to that.
        return core_schema.any_schema()
