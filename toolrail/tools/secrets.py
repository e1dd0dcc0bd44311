"""Which of a tool's arguments are secret: those that it names, and those typed as secrets."""

from collections.abc import Iterable, Iterator
from typing import Any

from toolrail.telemetry.masking import Path
from toolrail.tools.jsondata import quote
from toolrail.tools.schemas import Schema, resolve


def secret_paths(parameters: Schema, named: Iterable[str]) -> list[Path]:
    """Where the secrets are. Pydantic's `SecretStr` shows in a schema as a password."""
    typed = (
        path
        for path, schema in _fields(parameters, parameters)
        if schema.get("writeOnly") is True or schema.get("format") == "password"
    )
    return list(dict.fromkeys([*(_path(name, parameters) for name in named), *typed]))


def secret_problems(parameters: Schema, named: Iterable[object]) -> Iterator[str]:
    """One sentence for each name that is no argument, and so would leave a secret in the open."""
    names = [name for name in named if isinstance(name, str)]
    known = {path for path, _ in _fields(parameters, parameters)} if names else set()
    for name in names:
        path = _path(name, parameters)
        under_any_name = any((*path[:n], "*") in known for n in range(len(path)))
        if path not in known and not under_any_name:
            listed = ", ".join(sorted(".".join(one) for one in known if one)[:20]) or "none"
            yield f"secret has {quote(name)}, which is not an argument. The tool has: {listed}."


def _path(name: str, parameters: Schema) -> Path:
    return (name,) if name in parameters.get("properties", ()) else tuple(name.split("."))


def _fields(
    root: Schema, node: Any, path: Path = (), inside: tuple[str, ...] = ()
) -> Iterator[tuple[Path, Schema]]:
    """Each part of a schema with its path. A recursive type is followed once."""
    if node is True:
        node = {}
    if not isinstance(node, dict):
        return
    yield path, node
    if (ref := node.get("$ref")) and ref not in inside:
        yield from _fields(root, resolve(root, ref), path, (*inside, ref))
    for key in ("items", "prefixItems", "anyOf", "oneOf", "allOf"):
        held = node.get(key)
        for child in held if isinstance(held, list) else [held]:
            yield from _fields(root, child, path, inside)
    named = {**node.get("properties", {}), "*": node.get("additionalProperties")}
    for name, child in named.items():
        yield from _fields(root, child, (*path, name), inside)
