"""A copy of a flow that has its rules, but can reach none of its tools."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, Protocol

from toolrail.flows.calls import Call
from toolrail.flows.flow import Flow
from toolrail.flows.rulebook import Rulebook
from toolrail.models.exchange import Backend
from toolrail.tools import Tool, ToolContext


class Understudy(Protocol):
    """Plays the parts of a flow's tools and models."""

    async def result(self, context: ToolContext) -> Any:
        """Return or raise what the tool did."""

    def reconciled(self, call: Call, history: object) -> Any:
        """Return or raise what the tool's `reconcile` hook did."""

    def model(self, flow: str | None) -> Backend:
        """The model of a sub-flow."""


def harmless(flow: Flow, understudy: Understudy) -> Flow:
    """The flow with every tool played by an understudy, in its sub-flows too."""
    tools = {name: _stand_in(tool, understudy) for name, tool in flow.tools.items()}
    made = copy.copy(flow)
    made._declared = tuple(tools.values())
    made._rules = Rulebook(MappingProxyType(tools), flow.edges, flow.guards)
    return made


def every_tool(
    flow: Flow, name: str | None = None
) -> Iterator[tuple[tuple[str | None, str], Tool]]:
    """The tools of a flow and of its sub-flows, each with its sub-flow's name and its own."""
    for tool in flow.tools.values():
        yield (name, tool.name), tool
        if inner := getattr(tool, "flow", None):
            yield from every_tool(inner, inner.name)


def _stand_in(tool: Tool, understudy: Understudy) -> Tool:
    def prepare(source: Any, args: Mapping[str, Any], context: ToolContext) -> Callable[[], Any]:
        return partial(source, context)

    blueprint = dataclasses.replace(tool._blueprint, prepare=prepare, is_async=True)
    options = copy.copy(tool._options)
    options.update(name=tool.name, description=tool.description, retries=0, timeout=None)
    options.update(no_effect_on=(), reconcile=tool.reconcile and understudy.reconciled)
    return Tool(understudy.result, blueprint, options)
