"""Keeps the values of secret arguments out of what is logged or traced."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MASK = "[hidden]"
# Errors cut a long value short, so its start is enough to know it by.
_START = 16
# A shorter value is only hidden where it stands alone, or a PIN of 1 would hide every 1.
_SHORT = 4

Path = tuple[str, ...]
"""The names that lead to a value. Lists on the way need no step, and `*` is any name."""


class Secrets:
    """The secret values that a turn has met, to be hidden in any text that repeats them.

    Args:
        paths: Where the secrets are in each tool's arguments, under every name of the tool.
    """

    def __init__(self, paths: Mapping[str, Sequence[Path]]) -> None:
        self.paths = paths
        self._forms: frozenset[str] = frozenset()
        self._pattern: re.Pattern[str] | None = None

    def arguments(self, tool: str, args: Any) -> Any:
        """A call's arguments, as data or as the model's text, with the secrets hidden and noted."""
        paths = self.paths.get(tool, ())
        if isinstance(args, str):
            try:
                args = json.loads(args)
            except (ValueError, RecursionError):
                return MASK if paths else self.text(args)
        if paths and not isinstance(args, dict):
            return MASK
        for path in paths:
            args = self._without(args, path)
        return self.data(args)

    def note(self, messages: Iterable[Mapping[str, Any]]) -> None:
        """Note the secrets in the calls of OpenAI-format messages."""
        for message in messages if self.paths else ():
            for call in message.get("tool_calls") or ():
                if call["function"]["name"] in self.paths:
                    self.arguments(call["function"]["name"], call["function"]["arguments"])

    def text(self, text: str) -> str:
        """Text with each noted value hidden."""
        return self._pattern.sub(MASK, text) if self._pattern else text

    def data(self, value: Any) -> Any:
        """JSON data with each noted value hidden."""
        if self._pattern is None:
            return value
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if type(value) in (int, float):
            return MASK if str(value) in self._forms else value
        return self.text(value) if isinstance(value, str) else value

    def _without(self, value: Any, path: Path) -> Any:
        if isinstance(value, list):
            return [self._without(item, path) for item in value]
        if path and isinstance(value, dict):
            return {
                key: self._without(item, path[1:]) if path[0] in (key, "*") else item
                for key, item in value.items()
            }
        # Text where an object belongs may be that object, written as JSON.
        if value is None or (path and (not isinstance(value, str) or "{" not in value)):
            return value
        self._note(value)
        return MASK

    def _note(self, value: Any) -> None:
        forms = self._forms.union(_forms_of(value)) - {"", MASK}
        if forms != self._forms:
            longest_first = sorted(forms, key=len, reverse=True)
            self._forms = forms
            self._pattern = re.compile("|".join(map(_pattern_of, longest_first)))


def _forms_of(value: Any) -> Iterator[str]:
    """Each value inside JSON data, as it is and as JSON and Python would quote it."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _forms_of(item)
    elif isinstance(value, str):
        # Twice, for an error that quotes the value and is then written as JSON.
        yield from (twice for once in _quoted(value) for twice in _quoted(once))
    elif type(value) in (int, float):
        yield str(value)


def _quoted(text: str) -> set[str]:
    quoted = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
    return {text, *(form[1:-1] for form in quoted)}


def _pattern_of(form: str) -> str:
    whole = re.escape(form)
    if len(form) < _SHORT:
        return rf"(?<!\w){whole}(?!\w)"
    return whole if len(form) <= _START else rf"{whole}|{re.escape(form[:_START])}\S*"
