"""Which part of a caller's context is stored, so that a turn can go on in another process."""

import re
from collections.abc import Mapping
from typing import Any

_SECRET = re.compile(r"key|token|secret|passw|credential|authoriz|cookie|bearer", re.IGNORECASE)
_DEEPEST = 20


def storable(context: object) -> Any:
    """A mapping's plain data, less every entry that is a live object or named like a secret."""
    if isinstance(context, Mapping):
        return _entries(context, 0)
    return context if isinstance(context, int | float) else None


def _entries(mapping: Mapping[Any, Any], depth: int) -> dict[str, Any]:
    return {
        name: _entries(value, depth + 1) if isinstance(value, dict) else value
        for name, value in mapping.items()
        if isinstance(name, str) and not _SECRET.search(name)
        if (isinstance(value, dict) and depth < _DEEPEST) or _is_plain(value, depth)
    }


def _is_plain(value: object, depth: int) -> bool:
    if depth >= _DEEPEST:
        return False
    if isinstance(value, list):
        return all(_is_plain(item, depth + 1) for item in value)
    if isinstance(value, dict):
        return _entries(value, depth + 1) == value
    return value is None or type(value) in (str, int, float, bool)


def restored(stored: Any, given: object) -> object:
    """The context for work that an earlier caller began. What is given only fills its gaps."""
    if isinstance(stored, dict) and isinstance(given, dict):
        kept = {
            name: restored(value, given.get(name)) if isinstance(value, dict) else value
            for name, value in stored.items()
        }
        return given | kept
    return stored if given is None else given
