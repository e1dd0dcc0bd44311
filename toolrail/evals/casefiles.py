"""The text of a case file: YAML in which a value means what it would in JSON, or JSON itself."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from toolrail.errors import UsageError

SUFFIXES = (".yaml", ".yml", ".json", ".jsonl")
MAX_BYTES = 10_000_000
_MOST_VALUES = 1_000_000
_WHOLE = r"-?(0|[1-9][0-9]*)"
# YAML's own rules make a date of 2026-03-03, false of `no`, 83 of 0123 and 750 of 12:30.
_SCALARS = {
    "null": r"null|Null|NULL|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": _WHOLE,
    "float": _WHOLE + r"(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "merge": "<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = "this key is repeated, or is not text. Each step starts with a dash"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
            if not key.tag.endswith(":merge"):
                key.tag = "tag:yaml.org,2002:str"
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes the text that YAML's rules or ours would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _text_node(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    # Outside double quotes, these are read back as a newline or a space.
    style = '"' if re.search("[\x85\u2028\u2029]", text) else "|" if "\n" in text else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _text_node)
for _kind, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(
            f"tag:yaml.org,2002:{_kind}", re.compile(rf"(?:{_pattern})\Z"), None
        )


@dataclass(frozen=True)
class Document:
    """The data of a file, or of one line or YAML document in it, and where each value stands."""

    path: Path
    data: Any
    node: yaml.Node | None = None
    line: int = 1

    def where(self, steps: Sequence[str | int] = ()) -> str:
        """The file and line of the value that these keys and indexes lead to."""
        node, line = self.node, self.node.start_mark.line + 1 if self.node else self.line
        for step in steps:
            if isinstance(node, yaml.MappingNode):
                mark, node = next((kv for kv in node.value if kv[0].value == step), (None, None))
            elif isinstance(node, yaml.SequenceNode) and step in range(len(node.value)):
                mark = node = node.value[step]
            else:
                break
            line = mark.start_mark.line + 1 if mark else line
        return f"{self.path}, line {line}"


def read(path: Path) -> list[Document]:
    """The documents of a file.

    Raises:
        UsageError: It can't be read, or is not well formed.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than {MAX_BYTES // 10**6} MB. Split it.")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".jsonl":
            lines = enumerate(text.split("\n"), 1)
            return [Document(path, _json(path, s, n), line=n) for n, s in lines if s.strip()]
        if path.suffix.lower() == ".json":
            return [Document(path, _json(path, text, 1), _outline(text))]
        return list(_yaml(path, text))
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except RecursionError:
        raise UsageError(f"{path} has values that are nested too deeply.") from None


def dump(data: Any) -> str:
    """JSON data as YAML that `read` gives back unchanged."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def _json(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        problem = getattr(error, "msg", error)
        raise UsageError(f"{path}, line {line}: this is not valid JSON: {problem}.") from None


def _outline(text: str) -> yaml.Node | None:
    """Where the values of a JSON text stand. JSON is nearly always YAML too."""
    try:
        node: yaml.Node | None = yaml.compose(text.replace("\t", " "), yaml.BaseLoader)
    except yaml.YAMLError:
        return None
    return node


def _yaml(path: Path, text: str) -> Iterator[Document]:
    try:
        loader = _Loader(text)
        while loader.check_node():
            node: Any = loader.get_node()
            _check(path, node)
            if (data := loader.construct_document(node)) is not None:
                yield Document(path, data, node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"this is not valid YAML: {error.problem}"
        raise UsageError(f"{path}, line {line}: {problem}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: remove the control character.") from None
    except UsageError:
        raise
    except (ValueError, KeyError) as error:
        raise UsageError(f"{path} has a value that can't be read: {error}.") from None


def _check(path: Path, root: yaml.Node) -> None:
    """Refuse what has no JSON form, and aliases that multiply without bound."""
    waiting, count = [root], 1
    while waiting:
        node = waiting.pop()
        if node.tag.removeprefix("tag:yaml.org,2002:") not in {*_SCALARS, "str", "seq", "map"}:
            line = node.start_mark.line + 1
            raise UsageError(f"{path}, line {line}: a case holds only JSON data. Remove the tag.")
        if not isinstance(node, yaml.ScalarNode):
            waiting += [item[1] if isinstance(item, tuple) else item for item in node.value]
            count += len(node.value)
        if count > _MOST_VALUES:
            raise UsageError(f"{path} has over {_MOST_VALUES:,} values, counting its aliases.")
