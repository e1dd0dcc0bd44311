"""The pieces that formats share: JSON calls, Python calls and untyped values."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from toolrail.models.exchange import RawCall
from toolrail.models.replies import argument_text, encodable
from toolrail.tools import ArgumentError
from toolrail.tools.parsing import load_json, parse_arguments

Schemas = Mapping[str, Any]
Found = tuple[list[RawCall], int]
"""Calls, and where their markup ends."""

NAME = r"[\w.-]{1,200}+"
SPACE = re.compile(r"\s*+")
PYTHON_START = re.compile(rf"(\[\s*+)?({NAME})\(")
_TOKEN = re.compile(r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?|[\[\]{}()<]""", re.DOTALL)
_NAMED = re.compile(rf"""["']name["']\s*+:\s*+["']({NAME})""")
_NEXT_PYTHON = re.compile(rf"\s*+,?\s*+({NAME})\(")
_LIST_END = re.compile(r"\s*+,?\s*+\]")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_LONGEST_PYTHON = 100_000


def skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    """The place after a pattern, if it is there."""
    return match.end() if (match := pattern.match(text, at)) else at


def bracket_end(text: str, start: int) -> int:
    """Where the bracket at `start` closes; if it never does, the next tag or the text's end."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        mark = text[token.start()]
        if mark == "<":
            return token.start()
        depth += (mark in "[{(") - (mark in "]})")
        if not depth:
            return token.end()
    return len(text)


def broken(name: str, text: str) -> RawCall:
    """A call that the guard is sure to refuse."""
    try:
        parse_arguments(text)
    except ArgumentError:
        return RawCall(name, text)
    # A whole object inside broken markup must not pass for the arguments.
    return RawCall(name, "{" + text.replace("{", "(").replace("}", ")"))


def json_calls(source: str) -> list[RawCall]:
    """The calls in JSON that holds each one's name and arguments."""
    try:
        data = load_json(source)
    except (ValueError, RecursionError):
        named = _NAMED.search(source)
        return [broken(named[1] if named else "", source)]
    return [_json_call(item) for item in (data if isinstance(data, list) and data else [data])]


def _json_call(item: Any) -> RawCall:
    if isinstance(item, dict) and isinstance(item.get("function"), dict):
        item = item["function"]
    if not isinstance(item, dict) or not isinstance(item.get("name"), str):
        return broken("", argument_text(item))
    name = encodable(item["name"])
    for key in _ARGUMENT_KEYS:
        if key in item:
            return RawCall(name, argument_text(item[key]))
    # Arguments beside the name would be dropped, and the tool would run on its defaults.
    if item.keys() - {"name", "id", "type"}:
        return broken(name, argument_text(item))
    return RawCall(name, "{}")


def python_calls(text: str, start: int) -> Found | None:
    """Calls such as `[stock(sku="A7")]`. Only literals are read; nothing is evaluated."""
    first = PYTHON_START.match(text, start)
    if not first:
        return None
    calls, at = [], first.start(2)
    while head := _NEXT_PYTHON.match(text, at):
        at = bracket_end(text, head.end() - 1)
        calls.append(_python_call(head[1], text[head.end() - 1 : at]))
        if at - start > _LONGEST_PYTHON:
            return [broken(first[2], text[start:])], len(text)
    if first[1] and not _LIST_END.match(text, at):
        return [broken(first[2], text[start:at])], at
    return calls, skip(_LIST_END, text, at) if first[1] else at


def _python_call(name: str, source: str) -> RawCall:
    if len(source) > _LONGEST_PYTHON:
        return broken(name, source)
    try:
        with warnings.catch_warnings(action="ignore"):
            call = ast.parse(f"f{source}", mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            args = {k.arg: _literal(k.value) for k in call.keywords if k.arg}
            if len(args) == len(call.keywords):
                return RawCall(name, encodable(json.dumps(args, ensure_ascii=False)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    return broken(name, source)


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id in _WORDS:
        return _WORDS[node.id]
    return ast.literal_eval(node)


def typed(value: str, schema: Any, key: str) -> Any:
    """An untyped value as its parameter's type. What doesn't fit stays text, for the guard."""
    root = schema if isinstance(schema, dict) else {}
    kinds = _kinds(root.get("properties", {}).get(key), root)
    word = value.strip().lower()
    if "string" in kinds:
        return None if "null" in kinds and word == "null" else value
    return _WORDS[word] if kinds and word in _WORDS else json_or_text(value)


def json_or_text(value: str) -> Any:
    """The data in a text, or the text if it is not JSON."""
    try:
        return load_json(value)
    except (ValueError, RecursionError):
        return value


def _kinds(schema: Any, root: dict[str, Any], depth: int = 0) -> set[str]:
    if not isinstance(schema, dict) or depth > 4:
        return set()
    declared = schema.get("type", [])
    kinds = {declared} if isinstance(declared, str) else set(declared)
    if any(isinstance(value, str) for value in (*schema.get("enum", ()), schema.get("const"))):
        kinds.add("string")
    options = [option for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key, ())]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for part in reference.split("/")[1:]:
            target = target.get(part) if isinstance(target, dict) else None
        options.append(target)
    return kinds.union(*(_kinds(option, root, depth + 1) for option in options))
