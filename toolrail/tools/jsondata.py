"""Any Python value as JSON data, and JSON data as the text that a model reads."""

import dataclasses
import enum
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping, MappingView, Set
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_DEEPEST = 100
# Python refuses to print an integer of more than 4,300 digits.
_WIDEST_INT_BITS = 14_000


def to_json(value: object) -> Any:
    """Return a copy of the value as JSON data. Only parts with no JSON form become text."""
    return _convert(value, ())


def render(result: object) -> str:
    """Return what the model reads: text as it is, anything else as compact JSON."""
    return render_data(to_json(result))


def render_data(data: Any) -> str:
    """`render`, for what is known to be JSON data already."""
    return data if isinstance(data, str) else _compact(data)


def as_text(value: object) -> str:
    """Return `str(value)`, even if the value's `__str__` is broken."""
    try:
        return str(value)
    except Exception:
        return f"<{type(value).__name__}>"


def clip(text: str, limit: int) -> str:
    """Cut text to a length, and mark the cut."""
    return text if len(text) <= limit else text[: limit - 1] + "…"


def quote(value: object, limit: int = 60) -> str:
    """Show the start of a value in a message, with control characters escaped."""
    return clip(json.dumps(to_json(value), ensure_ascii=False), limit)


def _convert(value: object, parents: tuple[int, ...]) -> Any:
    if id(value) in parents:
        return "<circular reference>"
    if len(parents) > _DEEPEST:
        return "<nested too deeply>"
    if type(value) is str and value.isascii():
        return value
    try:
        return _by_type(value, parents)
    except Exception:
        return as_text(value)


def _by_type(value: Any, parents: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, enum.Enum):
        return _convert(value.value, parents)
    if isinstance(value, str):
        return as_text(value)
    if isinstance(value, int):
        return int(value) if value.bit_length() <= _WIDEST_INT_BITS else hex(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode(errors="backslashreplace")
    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        return {render(key): _convert(item, parents) for key, item in value.items()}
    if isinstance(value, list | tuple | deque | range | MappingView):
        return [_convert(item, parents) for item in value]  # type: ignore[union-attr]
    if isinstance(value, Set):
        return in_order([_convert(item, parents) for item in value])
    return _convert(_unpack(value), parents)


def in_order(items: list[Any]) -> list[Any]:
    """Sort the JSON members of a set, whose own order differs between processes."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=json.dumps)


def _unpack(value: Any) -> object:
    if isinstance(value, BaseModel):
        return _model_fields(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Iterator):
        # Reading it would run the tool's code outside its timeout, perhaps for ever.
        return as_text(value)
    if hasattr(type(value), "tolist"):
        return value.tolist()
    return to_jsonable_python(value)


def _model_fields(model: BaseModel) -> object:
    try:
        return model.model_dump(mode="json", by_alias=True, warnings=False)
    except Exception:
        fields = type(model).model_fields
        declared = {
            field.serialization_alias or name: getattr(model, name, None)
            for name, field in fields.items()
            if not field.exclude
        }
        return declared | (model.model_extra or {})
