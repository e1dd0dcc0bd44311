"""What the engine asks of a model and what it gets back, whichever server answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Message = dict[str, Any]
"""An OpenAI-format message.

An assistant message, and each of its calls, may hold an `extra` key with what a provider wants
sent back. A backend decides what of it goes on the wire, and never changes a message in place.
"""


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens and requests, as the server reported them."""

    input_tokens: int = 0
    output_tokens: int = 0
    requests: int = 0

    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.requests + other.requests,
        )


@dataclass(frozen=True, slots=True)
class Option:
    """A value that a bound argument may take, and the record of a result that it comes from."""

    value: Any
    record: Any


@dataclass(frozen=True, slots=True)
class Request:
    """One question to a model.

    Attributes:
        messages: At most one system message, first. Each call is followed by its result, and the
            last message is the user's or a tool's.
        tools: OpenAI-format definitions of the tools on offer, under their wire names.
        force: The reply must call one of `tools`.
        attempt: How many replies in a row were of no use before this request.
        purpose: A step of a turn, or the writing of a summary.
        max_tokens: A cap on the reply, in place of the model's own.
        state: The end of the system message, which says where the flow stands.
        leading: The tools on offer that lead to what the flow owes.
        options: By tool and argument, what the model must choose between.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    force: bool = False
    attempt: int = 0
    purpose: Literal["turn", "summary"] = "turn"
    max_tokens: int | None = None
    state: str = ""
    leading: tuple[str, ...] = ()
    options: dict[str, dict[str, list[Option]]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RawCall:
    """A call as the model wrote it. Nothing about it has been checked."""

    name: str
    arguments: str
    extra: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Completion:
    """A model's whole reply.

    Attributes:
        cut_off: The reply hit the output limit, so none of its calls may run.
        extra: Provider state, as JSON data, to store with the message and send back.
    """

    text: str = ""
    calls: tuple[RawCall, ...] = ()
    usage: Usage = Usage(requests=1)
    cut_off: bool = False
    extra: dict[str, Any] | None = None


OnText = Callable[[str | None], None]
"""Takes each piece of a reply's text as it arrives, or `None` to withdraw the pieces so far."""


class Backend(Protocol):
    """A model that the engine can ask. It may be used from several event loops."""

    @property
    def max_tokens(self) -> int | None:
        """The cap on a reply's length, if one is set."""

    async def complete(self, request: Request, on_text: OnText | None = None) -> Completion:
        """Ask once, retrying passing errors. Raises `ModelError` when there is no reply."""

    async def aclose(self) -> None:
        """Close the connections that were opened on the running event loop."""
