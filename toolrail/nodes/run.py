"""One stretch of work on a claimed thread, which the nodes share."""

import asyncio
import logging
import secrets
import string
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from toolrail.flows.calls import Entry
from toolrail.flows.flow import Flow, rules_of
from toolrail.flows.offer import Offer
from toolrail.models.exchange import Backend, Completion, Request, Usage
from toolrail.nodes.events import Event, Reply
from toolrail.store.records import Progress, Turn
from toolrail.store.session import Session
from toolrail.tools import render

T = TypeVar("T")
Route = Literal["compact", "model", "guard", "tools", "wait", "end"]
Listener = Callable[[Event], None]

logger = logging.getLogger("toolrail")
LOGGED_CHARACTERS = 200
_ID_CHARACTERS = string.ascii_letters + string.digits


def new_call_id() -> str:
    """Nine letters and digits, which every known server accepts."""
    return "".join(_ID_CHARACTERS[byte % 62] for byte in secrets.token_bytes(9))


def now() -> float:
    """The time to store, to the millisecond."""
    return round(time.time(), 3)


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    """What all of an agent's runs have in common."""

    flow: Flow
    model: Backend


@dataclass(frozen=True, slots=True)
class Incoming:
    """A user's message that has yet to begin its turn."""

    text: str
    message_id: str | None
    context: object


@dataclass(eq=False, repr=False)
class Run:
    """A session with what the nodes pass to each other in memory. A crash loses only that.

    Attributes:
        route: The node that comes next.
        offer: The terms of the coming model request, and `request` the request itself.
        completion: The model's reply, until the guard has logged it.
        incoming: A message that waits for an interrupted turn's calls to finish.
        given_context: The context that this run's caller gave.
        opening: The caller's request has yet to be applied.
        abandoning: The open duties are to be given up.
        quiet: The model is not to be asked.
        reply: How the turn ended, once it has.
        direct: The caller drives the graph through LangGraph's own API.
    """

    setup: Setup
    session: Session
    listener: Listener | None = None
    given_context: object = None
    route: Route = "end"
    offer: Offer | None = None
    request: Request | None = None
    completion: Completion | None = None
    incoming: Incoming | None = None
    reply: Reply | None = None
    opening: bool = False
    abandoning: bool = False
    quiet: bool = False
    direct: bool = False

    def __post_init__(self) -> None:
        self.flow, self.rules = self.setup.flow, rules_of(self.setup.flow)
        self.ledger, self.thread = self.session.ledger, self.session.lease.thread
        self._outbox: list[Event] = []
        self._lock = asyncio.Lock()

    @property
    def progress(self) -> Progress:
        """How far the engine has got."""
        return self.session.state.progress

    @property
    def turn(self) -> Turn:
        """The thread's latest turn."""
        return self.session.state.turn

    async def step(self, change: Callable[[], T]) -> T:
        """Make a change and store it, off the event loop. Its events follow once it is stored."""

        def work() -> T:
            if self.session.failure:
                raise self.session.failure
            try:
                result = change()
            except BaseException as error:
                # Half a change must never be stored by a later step.
                self.session.failure = error
                raise
            self.session.commit()
            return result

        async with self._lock:
            result = await self.session.database.offload(work)
            # A stream's first event acknowledges its message, so none may precede the storing.
            if self.opening or self.incoming:
                return result
            events, self._outbox = self._outbox, []
        for event in events:
            self.emit(event)
        return result

    def emit(self, event: Event) -> None:
        """Tell the caller at once. Only for use on the event loop."""
        if self.listener:
            self.listener(event)

    def say(self, text: str) -> None:
        """Tell the caller, once the step in hand is stored."""
        if self.listener:
            self._outbox.append(Event(type="note", thread=self.thread, text=text))

    def report(self, entry: Entry) -> None:
        """Count a call as part of this turn, and tell the caller and the log how it stands."""
        if entry.seq not in self.turn.calls:
            self.turn.calls.append(entry.seq)
        if self.listener:
            kind: Literal["call", "result"] = "call" if entry.status == "running" else "result"
            self._outbox.append(Event(type=kind, thread=self.thread, call=entry.view(self.thread)))
        if logger.isEnabledFor(logging.INFO):
            outcome = entry.reason or ("" if entry.result is None else render(entry.result))
            fields = {"thread_id": self.thread, "call_id": entry.id, "tool": entry.tool}
            fields |= {"status": entry.status, "result": outcome[:LOGGED_CHARACTERS]}
            logger.info("call %r %s", entry.tool, entry.status, extra=fields)

    def spend(self, usage: Usage) -> None:
        """Count a request against the turn and the thread."""
        total = Usage(*self.turn.usage) + usage
        self.turn.usage = [total.input_tokens, total.output_tokens, total.requests]
        self.progress.tokens += usage.total_tokens
