"""What a flow's callbacks can ask about the past."""

from collections.abc import Iterator, Sequence
from typing import Any

from toolrail.flows.calls import COUNTED, Call, Entry, Status, canonical, copied
from toolrail.flows.edges import ToolRef, name_of
from toolrail.flows.ledger import Ledger
from toolrail.tools import to_json


class History:
    """What a callback may know about its thread. It covers the whole thread, summarised or not."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    @property
    def context(self) -> Any:
        """The `context` that the caller gave."""
        return self._ledger.context

    @property
    def turn(self) -> int:
        """The number of the present turn, from 1."""
        return self._ledger.standing.turn

    def results(self, tool: ToolRef, /, **args: Any) -> list[Any]:
        """The results of the tool's successful calls that had these arguments, oldest first."""
        return [copied(e.result) for e in self._matching(tool, args)][::-1]

    def latest(self, tool: ToolRef, /, **args: Any) -> Any:
        """The last of `results`, or `None`, without reading the older ones."""
        return next((copied(e.result) for e in self._matching(tool, args)), None)

    def calls(self, tool: ToolRef, /, **args: Any) -> list[Call]:
        """The tool's calls with these arguments that ran or may yet run, oldest first."""
        return [e.view(self._ledger.thread) for e in self._matching(tool, args, COUNTED)][::-1]

    def _matching(
        self, tool: ToolRef, args: dict[str, Any], statuses: Sequence[Status] = ("succeeded",)
    ) -> Iterator[Entry]:
        wanted = {name: canonical(to_json(value)) for name, value in args.items()}
        for entry in self._newest_first(name_of(tool), statuses):
            if all(canonical(entry.args.get(name)) == value for name, value in wanted.items()):
                yield entry

    def _newest_first(self, tool: str, statuses: Sequence[Status]) -> Iterator[Entry]:
        late = self._ledger.standing.late.get(tool)
        if late and (entry := self._ledger.get(late)).status in statuses:
            yield entry
        yield from (entry for entry in self._ledger.of(tool, statuses) if entry.seq != late)
