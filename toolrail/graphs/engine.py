"""Claims a thread, applies a caller's request to it, and runs the graph."""

import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.types import Command

from toolrail.errors import ToolrailError
from toolrail.flows.flow import rules_of, sources_of
from toolrail.graphs import runtime
from toolrail.graphs.claims import Claims, IfBusy
from toolrail.graphs.operations import Operation
from toolrail.nodes import recovery, turns
from toolrail.nodes.events import Reply
from toolrail.nodes.run import Listener, Run, Setup
from toolrail.store.archive import Archive, checked_id
from toolrail.store.checkpoints import Checkpointer, driven
from toolrail.store.database import Database
from toolrail.store.records import Turn
from toolrail.store.session import Session
from toolrail.store.windows import Windows

# The flow's own limits end every turn, with a named reason.
NO_STEP_LIMIT = 1_000_000
_LIVE_CONTEXTS = 1024


@dataclass(slots=True)
class Start:
    """A run that is ready for the graph.

    Attributes:
        input: What to give the graph.
        earlier: The turn whose reply answers a repeated message.
    """

    run: Run
    input: Any
    earlier: Turn | None


class Engine:
    """One flow, one model and one database."""

    def __init__(self, setup: Setup, database: Database) -> None:
        self.setup, self.database = setup, database
        with contextlib.ExitStack() as retained:
            for source in sources_of(setup.flow):
                source.retain()
                retained.callback(source.release)
            rules_of(setup.flow)
            self._sources = retained.pop_all()
        self.archive = Archive(database)
        self.claims = Claims(database)
        checkpointer = Checkpointer(database, self.claims.leases)
        self.graph = runtime.build().compile(checkpointer, name=setup.flow.name)
        self._windows = Windows()
        # Live objects and secrets are not stored, but this process can keep them for a while.
        self._contexts: OrderedDict[str, dict[str, object]] = OrderedDict()

    async def perform(
        self,
        thread: str,
        operation: Operation,
        *,
        context: object = None,
        listener: Listener | None = None,
        if_busy: IfBusy = "wait",
    ) -> Reply:
        """Carry out a request, to the end of the turn."""
        async with self.started(thread, operation, context, listener, if_busy) as start:
            run = start.run
            if run.route not in ("wait", "end") or run.session.wrote:
                await self._drive(start)
            if start.earlier is None and run.reply is not None:
                return run.reply
            return await run.step(lambda: turns.reply_of(run, start.earlier or run.turn))

    async def _drive(self, start: Start) -> None:
        resuming = isinstance(start.input, Command)
        config: RunnableConfig = {
            "configurable": driven(start.run.thread, anew=not resuming),
            "recursion_limit": NO_STEP_LIMIT,
        }
        # Inside someone else's graph, take its callbacks but not its thread or checkpointer.
        if callbacks := (var_child_runnable_config.get() or {}).get("callbacks"):
            config["callbacks"] = callbacks
        first = start.input if resuming else runtime.onward(start.run)
        outer = var_child_runnable_config.set(None)
        try:
            async for _ in self.graph.astream(
                first, config, context=start.run, durability="exit", stream_mode=[]
            ):
                pass
        finally:
            var_child_runnable_config.reset(outer)

    @contextlib.asynccontextmanager
    async def started(
        self,
        thread: str,
        operation: Operation,
        context: object,
        listener: Listener | None,
        if_busy: IfBusy,
    ) -> AsyncIterator[Start]:
        """Hold a thread with the request applied, for a block that runs the graph."""
        flow = self.setup.flow
        checked_id(thread, "The thread id")
        create_as = flow.name if operation.creates else None
        async with self.claims.hold(thread, create_as=create_as, if_busy=if_busy) as lease:
            session = Session(self.database, self.claims.leases, lease, flow.name, rules_of(flow))
            run = Run(self.setup, session, listener)
            run.given_context, run.live_contexts = context, self._contexts.pop(thread, {})
            try:
                outcome = await self._apply(run, operation)
                earlier = outcome if isinstance(outcome, Turn) else None
                yield Start(run, await self._input(run, operation), earlier)
            except BaseException:
                if session.failure is None:
                    with contextlib.suppress(ToolrailError):
                        await run.step(lambda: recovery.doubt_running(run))
                raise
            finally:
                self._remember_context(run)
                session.leave(self._windows)
            if isinstance(outcome, ToolrailError):
                raise outcome

    async def _apply(self, run: Run, operation: Operation) -> Turn | ToolrailError | None:
        def open_thread() -> bool:
            run.opening = True
            run.session.load(self._windows, continuing=operation.continues)
            run.restore_context(run.progress.context)
            recovery.recover(run)
            return any(entry.status == "unknown" for entry in run.ledger.open())

        def apply() -> Turn | ToolrailError | None:
            run.opening = False
            outcome = operation.apply(run)
            if run.ledger.standing.notes and run.turn.status != "running":
                turns.reopen(run)
            turns.advance(run)
            return outcome

        # With no outcome in doubt, which is the usual case, one step does both.
        done = await run.step(lambda: None if open_thread() else [apply()])
        if done:
            return done[0]
        for entry in run.ledger.open():
            if entry.status == "unknown":
                await recovery.reconcile(run, entry)
        return await run.step(apply)

    async def _input(self, run: Run, operation: Operation) -> Any:
        """Resume the graph's interrupt if it has one. After a crash it may not, and starts anew."""
        if operation.continues and run.route not in ("wait", "end"):
            state = await self.graph.aget_state({"configurable": {"thread_id": run.thread}})
            if state.interrupts:
                return Command(resume={pause.id: True for pause in state.interrupts})
        return runtime.cursor(run)

    def _remember_context(self, run: Run) -> None:
        live = {entry.id: run.live_contexts.get(entry.id) for entry in run.ledger.open()}
        if run.turn.status != "done":
            live[""] = run.ledger.context
        if any(context is not None for context in live.values()):
            self._contexts[run.thread] = live
            if len(self._contexts) > _LIVE_CONTEXTS:
                self._contexts.popitem(last=False)

    def forget(self, thread: str) -> None:
        """Drop a deleted thread's context, which a new thread of that id must not get."""
        self._contexts.pop(thread, None)

    def close(self) -> None:
        """Stop the heartbeat and close the database."""
        self.claims.leases.close()
        self.database.close()
        self._sources.close()
