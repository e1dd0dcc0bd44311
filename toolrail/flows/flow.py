"""A flow: tools, and the rules for calling them."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from toolrail.errors import FlowError
from toolrail.flows import advice, mistakes
from toolrail.flows.edges import Edge, ToolRef
from toolrail.flows.guards import Guard
from toolrail.flows.rulebook import Rulebook
from toolrail.tools import Tool, as_tool


class Flow:
    """Tools, and the rules that any model is held to when it calls them.

    A flow is checked when it is built, never changes, and can be shared between agents.

    Args:
        name: What the flow is called in listings and pictures.
        instructions: The system prompt.
        tools: Tools, plain functions or LangChain tools.
        edges: `Before`, `Force` and `Undo` edges.
        guards: `Check`, `Approve` and `Limit` guards.
        max_rounds: The most model replies in a turn, and the most steps that the engine forces.
        max_calls: The most calls in one reply. Further ones are refused.
        max_tools: The most tools in one request. Past it, the most relevant ones are offered.
        max_retries: How often the model is asked again after replies of which nothing could run.

    Raises:
        FlowError: With every mistake in the declaration.
    """

    def __init__(
        self,
        name: str,
        *,
        instructions: str = "",
        tools: Sequence[ToolRef] = (),
        edges: Sequence[Edge] = (),
        guards: Sequence[Guard] = (),
        max_rounds: int = 25,
        max_calls: int = 16,
        max_retries: int = 3,
        max_tools: int = 30,
    ) -> None:
        self.name = name
        self.instructions = instructions
        self.max_rounds = max_rounds
        self.max_calls = max_calls
        self.max_retries = max_retries
        self.max_tools = max_tools
        problems = list(mistakes.in_settings(self, tools=tools, edges=edges, guards=guards))
        self.tools: Mapping[str, Tool] = MappingProxyType(_by_name(_listed(tools), problems))
        self.edges: tuple[Edge, ...] = tuple(_listed(edges))
        self.guards: tuple[Guard, ...] = tuple(_listed(guards))
        sound_edges = mistakes.sound(self.edges, "edges", self.tools, problems)
        sound_guards = mistakes.sound(self.guards, "guards", self.tools, problems)
        self._rules = Rulebook(self.tools, sound_edges, sound_guards)
        problems += mistakes.in_graph(self._rules)
        if problems:
            raise FlowError(f"Flow {name!r}", problems)

    def __repr__(self) -> str:
        return f"<Flow {self.name!r}: {len(self.tools)} tools, {len(self.edges)} edges>"

    def warnings(self) -> list[str]:
        """What is allowed, but tends to confuse models or to surprise the flow's author."""
        return list(advice.about(self._rules))


def rules_of(flow: Flow) -> Rulebook:
    """A flow's rules, arranged for the engine."""
    return flow._rules


def _listed(items: object) -> Sequence[ToolRef]:
    return items if isinstance(items, (list, tuple)) else ()


def _by_name(declared: Sequence[ToolRef], problems: list[str]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    owners: dict[str, str] = {}
    for item in declared:
        try:
            tool = as_tool(item)
        except FlowError as error:
            problems += error.problems
            continue
        for name in dict.fromkeys((tool.name, *tool.aliases)):
            if name in owners:
                problems.append(
                    f"The name {name!r} is used twice, by {owners[name]} and {tool.name}. "
                    "Give each tool and alias its own name."
                )
            owners[name] = tool.name
        tools[tool.name] = tool
    return tools
