"""The LangGraph graph that every flow runs on. Its conditional edges follow the flow's rules."""

import dataclasses
from collections.abc import Awaitable, Callable, Hashable
from typing import Annotated, Any, TypedDict

from langgraph.channels import UntrackedValue
from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt

from toolrail.nodes.compact import compact
from toolrail.nodes.executor import execute
from toolrail.nodes.guard import guard
from toolrail.nodes.model import ask_model
from toolrail.nodes.run import Route, Run


class Cursor(TypedDict, total=False):
    """The graph's state. The log is the truth, so this only points into it.

    Attributes:
        next: The node that the rules chose.
        log: How many messages the thread has, and `ledger` how many calls.
        reply: The `Reply`, once the turn has ended. It is not checkpointed.
    """

    next: Route
    turn: int
    log: int
    ledger: int
    reply: Annotated[Any, UntrackedValue]


def cursor(run: Run) -> Cursor:
    """Where a run stands."""
    return Cursor(
        next=run.route,
        turn=run.turn.number,
        log=run.progress.messages,
        ledger=run.ledger.standing.calls,
    )


def _node(work: Callable[[Run], Awaitable[None]]) -> Any:
    async def node(state: Cursor, runtime: Runtime[Run]) -> Cursor:
        run = runtime.context
        if run.direct:
            run.listener = runtime.stream_writer
        await work(run)
        update = cursor(run)
        if run.reply:
            update["reply"] = run.reply
        return update

    return node


async def _wait(run: Run) -> None:
    """Pause until a person decides. The decision is in the ledger before the graph resumes."""
    waiting = [entry.view(run.thread) for entry in run.ledger.open() if entry.needs_person]
    interrupt({"pending": [dataclasses.asdict(call) for call in waiting]})


async def _next(state: Cursor) -> Route:
    return state["next"]


def build() -> StateGraph[Cursor, Run, Cursor, Cursor]:
    """The nodes and the routes between them."""
    graph = StateGraph(Cursor, context_schema=Run)
    nodes = {
        "compact": compact,
        "model": ask_model,
        "guard": guard,
        "tools": execute,
        "wait": _wait,
    }
    for name, work in nodes.items():
        graph.add_node(name, _node(work))
    graph.add_edge("compact", "model")
    routes = {
        START: ("compact", "guard", "tools", "wait", "end"),
        "model": ("guard", "compact"),
        "guard": ("tools", "compact", "guard", "wait", "end"),
        "tools": ("compact", "guard", "wait", "end"),
        "wait": ("compact", "guard", "tools", "wait", "end"),
    }
    for source, targets in routes.items():
        paths: dict[Hashable, str] = {name: END if name == "end" else name for name in targets}
        graph.add_conditional_edges(source, _next, paths)
    return graph
