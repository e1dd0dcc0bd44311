"""Where each value stands in a call's arguments or its result."""

import json
import re
from collections.abc import Iterator
from typing import Any

Value = str | int | float

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LONGEST = 200
_DEEPEST = 8


def in_arguments(data: Any, path: str = "") -> Iterator[tuple[str, Value]]:
    """The values of a call, each under the name by which `bind=` would take it."""
    if isinstance(data, dict):
        for key, item in data.items():
            if _NAME.fullmatch(key):
                yield from in_arguments(item, f"{path}.{key}" if path else key)
    elif isinstance(data, list):
        for item in data:
            # A list of plain values is bound by its own name.
            yield from in_arguments(item, f"{path}[*]" if isinstance(item, dict) else path)
    elif _tells(data):
        yield path, data


def in_result(data: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Value]]:
    """The values of a result, each under a JMESPath that finds it with its fellows."""
    if depth > _DEEPEST:
        return
    if isinstance(data, dict):
        by_id = _is_by_id(data)
        for key, item in data.items():
            if by_id and "*" not in path and not (isinstance(item, dict) and key in item.values()):
                yield f"keys({path or '@'})", key
            step = "*" if by_id else key if _NAME.fullmatch(key) else json.dumps(key)
            yield from in_result(item, f"{path}.{step}" if path else step, depth + 1)
    elif isinstance(data, list):
        for item in data:
            yield from in_result(item, f"{path}[*]", depth + 1)
    elif _tells(data):
        yield path or "@", data


def _is_by_id(data: dict[str, Any]) -> bool:
    """Whether an object's keys are the ids of its records, rather than the names of fields."""
    return all(
        any(map(str.isdigit, key))
        or key.isupper()
        or (isinstance(one, dict) and key in one.values())
        for key, one in data.items()
    )


def _tells(value: object) -> bool:
    """Whether finding the same value twice could mean that it was passed on."""
    if isinstance(value, str):
        return 0 < len(value) <= _LONGEST
    return isinstance(value, int | float) and not isinstance(value, bool)
