"""Warnings about flows that work, but confuse models or may not do what was meant."""

from collections.abc import Iterator

from toolrail.flows.edges import Undo, name_of, names_of
from toolrail.flows.rulebook import Rulebook

MANY_TOOLS = 20
MANY_REQUIRED = 5


def about(rules: Rulebook) -> Iterator[str]:
    """One sentence or two for each thing worth changing."""
    if len(rules.tools) > MANY_TOOLS:
        yield (
            f"The flow has {len(rules.tools)} tools. Models choose less well among more than "
            f"{MANY_TOOLS}: lock some behind edges, or split the flow."
        )
    for name, tool in rules.tools.items():
        if not tool.description.strip():
            yield f"{name} has no description. Add a docstring that says when to use it."
        bound = {arg for need in rules.needs[name] for link in need.links for arg in link.bind}
        bound |= {given.name for given in rules.given[name]}
        required = [arg for arg in tool.parameters.get("required", ()) if arg not in bound]
        if len(required) > MANY_REQUIRED:
            yield (
                f"{name} has {len(required)} required parameters. Models tend to invent values "
                f"past {MANY_REQUIRED}: bind some, or give them defaults."
            )
    for edge in rules.edges:
        if isinstance(edge, Undo):
            source = name_of(edge.source)
            for failing in names_of(edge.if_fails):
                above = rules.upstream[failing]
                if source not in above and not any(rules.lists_items(t, source) for t in above):
                    yield (
                        f"{edge}: no edge leads from {source} to {failing}, so only calls of "
                        "the same turn can be undone. Add a Before or Force between them."
                    )
