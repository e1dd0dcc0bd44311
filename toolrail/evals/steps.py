"""What a case file may say. Its keys are a stored format: add, but never rename."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from toolrail.evals import patterns
from toolrail.models.replies import text_of
from toolrail.tools.parsing import load_json

DECISIONS = ("approve", "reject", "resolve", "deliver", "expire", "reconcile")
"""The steps that settle a call which an earlier step left open."""

_KINDS = ("user", "engine", *DECISIONS, "abandon")


def _arguments(value: Any) -> Any:
    if isinstance(value, str):
        value = load_json(value or "{}")
    if patterns.is_pattern(value):
        raise ValueError("put a pattern on one argument, not on all")
    patterns.check(value)
    return {} if value is None else value


def _words(value: Any) -> Any:
    if isinstance(value, int | float | dict) and not patterns.is_pattern(value):
        raise ValueError("this must be text. Put it in quotes")
    patterns.check(value)
    return (text_of(value) if isinstance(value, list) else value) or None


Arguments = Annotated[dict[str, Any], BeforeValidator(_arguments)]


class Part(BaseModel):
    """A mapping in a case file."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Expected(Part):
    """A call that the conversation should have, and how it ends in that step.

    Attributes:
        args: What the model writes. `filled` has the defaults and bound values that join them.
        garbled: The model's arguments can't be read.
        status: `pending` is held for an approval, and `waiting` has run and awaits its result.
        final: The failure is one for good.
        in_doubt: The failure was an exception or a timeout, so it may have reached its service.
    """

    tool: str
    args: Arguments = {}
    filled: Arguments = {}
    garbled: bool = False
    status: Literal["succeeded", "failed", "refused", "pending", "waiting", "unknown"] = "succeeded"
    result: Any = None
    reason: str | None = None
    final: bool = False
    in_doubt: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        return {"tool": value} if isinstance(value, str) else value


class Approval(Expected):
    """An approved call, with the arguments that the approver changed."""

    edit: Arguments = {}


class Step(Part):
    """One thing that happens.

    Attributes:
        context: With `user`: the context of this turn, in place of the case's.
        interrupts: With `user`: the turn before was cut short, and this one takes it over.
        flow: The sub-flow in which it happens.
    """

    user: Annotated[str | None, BeforeValidator(_words)] = None
    context: Any = None
    interrupts: bool = False
    flow: str | None = None
    assistant: Annotated[Any, BeforeValidator(_words)] = None
    calls: Annotated[list[Expected], BeforeValidator(lambda v: [] if v is None else v)] = []
    engine: list[Expected] = []
    approve: Approval | None = None
    reject: Expected | None = None
    resolve: Expected | None = None
    deliver: Expected | None = None
    expire: Expected | None = None
    reconcile: Expected | None = None
    abandon: bool = False

    @property
    def is_reply(self) -> bool:
        """Whether it is the model's. An `assistant` with no text stands for any answer."""
        return bool(self.calls) or "assistant" in self.model_fields_set

    @property
    def kind(self) -> str:
        """`reply`, or else the key that says what happens."""
        return next((kind for kind in _KINDS if getattr(self, kind)), "reply")

    @property
    def comes_from_outside(self) -> bool:
        """Whether the engine waits for it, rather than bringing it about."""
        return self.kind not in ("reply", "engine")

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if "user" in self.model_fields_set and not (self.user or "").strip():
            raise ValueError("the user's message is blank")
        if self.is_reply + sum(bool(getattr(self, kind)) for kind in _KINDS) != 1:
            kinds = ", ".join(("assistant", "calls", *_KINDS))
            raise ValueError(f"a step starts with a dash, and is one of: {kinds}")
        if (self.context is not None or self.interrupts) and self.user is None:
            raise ValueError("context and interrupts go with a user step")
        return self


class Written(Part):
    """A whole case."""

    id: Annotated[str, BeforeValidator(lambda v: str(v) if type(v) is int else v)]
    flow: str | None = None
    tools: list[dict[str, Any]] | None = None
    instructions: Annotated[str, BeforeValidator(lambda v: _words(v) or "")] = ""
    context: Any = None
    conversation: list[Step]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.conversation or self.conversation[0].user is None:
            raise ValueError("a conversation starts with a user step")
        if len(self.conversation) < 2:
            raise ValueError("the case checks nothing. Add a step with calls or assistant")
        if self.flow and self.tools is not None:
            raise ValueError("give a flow or tools, but not both")
        if self.instructions and self.tools is None:
            raise ValueError("instructions go with tools. A flow has its own")
        return self


KEYS = {key for part in (Approval, Step, Written) for key in part.model_fields}
