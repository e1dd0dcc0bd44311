"""The options of a tool, and the mistakes that can be made in them."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import jmespath
from jmespath.exceptions import JMESPathError


class ToolOptions(TypedDict, total=False):
    """The keywords of `tool` and `Tool.from_schema`. `Tool` describes each."""

    name: str
    description: str
    aliases: str | Sequence[str]
    read_only: bool
    idempotent: bool
    repeatable: bool
    concurrent: bool
    timeout: float | None
    failed_if: Callable[[Any], object] | None
    no_effect_on: type[BaseException] | Sequence[type[BaseException]]
    retries: int
    backoff: float
    reconcile: Callable[..., Any] | None
    show: str | Callable[[Any], Any] | None
    pin: str | Sequence[str]
    secret: str | Sequence[str]


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Accept one item where several may be given."""
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and value >= 0


def _is_plain_function(value: object) -> bool:
    return callable(value) and not inspect.iscoroutinefunction(value)


def _is_exception(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


_FLAG = ("True or False", lambda v: isinstance(v, bool))
_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "name": ("text that is not empty", _is_text),
    "description": ("text", lambda v: isinstance(v, str)),
    "aliases": ("a name or a list of names", lambda v: all(map(_is_text, as_tuple(v)))),
    "read_only": _FLAG,
    "idempotent": _FLAG,
    "repeatable": _FLAG,
    "concurrent": _FLAG,
    "timeout": ("seconds above 0, or None", lambda v: v is None or (_is_seconds(v) and v > 0)),
    "failed_if": ("a plain function of the result", lambda v: v is None or _is_plain_function(v)),
    "no_effect_on": ("exception classes", lambda v: all(map(_is_exception, as_tuple(v)))),
    "retries": ("a whole number, 0 or more", lambda v: type(v) is int and v >= 0),
    "backoff": ("seconds, 0 or more", _is_seconds),
    "reconcile": ("a function", lambda v: v is None or callable(v)),
    "show": ("a JMESPath or a function", lambda v: v is None or _is_text(v) or callable(v)),
    "pin": ("a JMESPath or a list of them", lambda v: all(map(_is_text, as_tuple(v)))),
    "secret": ("an argument's name or a list of them", lambda v: all(map(_is_text, as_tuple(v)))),
}


def option_problems(options: Mapping[str, Any]) -> Iterator[str]:
    """Yield one sentence for each mistake."""
    for key, value in options.items():
        if key not in _RULES:
            close = difflib.get_close_matches(key, _RULES, n=1)
            yield f"There is no option {key!r}." + (f" Did you mean {close[0]!r}?" if close else "")
        elif not _RULES[key][1](value):
            yield f"{key} must be {_RULES[key][0]}, not {value!r}."
    if options.get("retries") and not (options.get("read_only") or options.get("idempotent")):
        yield "retries could repeat a side effect. Drop it, or set read_only or idempotent."
    for key in ("show", "pin"):
        for path in filter(_is_text, as_tuple(options.get(key))):
            try:
                jmespath.compile(path)
            except JMESPathError:
                yield f"{key} has {path!r}, which is not a valid JMESPath."
