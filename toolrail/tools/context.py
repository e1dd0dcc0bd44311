"""What the engine tells a tool about the call that it serves."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolContext:
    """A parameter of this type is filled in by the engine and hidden from the model.

    Attributes:
        thread: The conversation that the call belongs to.
        idempotency_key: The same for every attempt at one call. Pass it to a service that
            drops duplicate requests.
        context: Whatever the caller gave as `context=` for this turn.
        call_id: The call's id, under which the result of a `Wait` is delivered.
    """

    thread: str
    idempotency_key: str
    # Callers put credentials here.
    context: Any = field(default=None, repr=False)
    call_id: str = ""
