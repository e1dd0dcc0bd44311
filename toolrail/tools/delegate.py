"""What stands behind a sub-flow's tool. It is plain data: the engine runs the flow."""

from dataclasses import dataclass
from typing import Any, NoReturn

from toolrail.errors import UsageError


@dataclass(frozen=True, eq=False)
class Delegate:
    """A flow that another one calls.

    Attributes:
        model: Its own model, if it has one.
        handover: It takes the conversation over, rather than answering one request.
    """

    flow: Any
    model: Any
    handover: bool

    def __call__(self, **_: Any) -> NoReturn:
        raise UsageError(f"The flow {self.flow.name!r} needs a model. Run it with an Agent.")
