"""Arguments that come from the caller's context, which a model neither sees nor chooses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from toolrail.flows.calls import canonical
from toolrail.flows.links import normal, search
from toolrail.flows.places import Place, values_at
from toolrail.tools import Tool, to_json


@dataclass(frozen=True, slots=True, kw_only=True)
class Given:
    """One argument of one tool that a `Before(CONTEXT, ...)` binds."""

    rule: str
    tool: Tool
    name: str
    place: Place
    path: str

    def value(self, context: object) -> Any:
        """The value for this caller, or `None` if their context lacks it."""
        found = search(self.path, context) if isinstance(context, Mapping) else None
        return None if found is None else normal(self.tool, self.place, to_json(found))

    def values_in(self, args: Mapping[str, Any]) -> set[str]:
        """What a call has in this place, as canonical text."""
        return {canonical(normal(self.tool, self.place, v)) for v in values_at(args, self.place)}
