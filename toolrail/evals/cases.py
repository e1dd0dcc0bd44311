"""A case: a conversation with the calls that it should have, and their results."""

import difflib
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    field_validator,
    model_validator,
)

from toolrail.errors import FlowError, UsageError
from toolrail.evals import casefiles, patterns
from toolrail.flows.calls import canonical
from toolrail.models.replies import text_of
from toolrail.tools import Tool
from toolrail.tools.parsing import check_data, load_json

BUILT_IN = Path(__file__).with_name("builtin")
_SHARED = ("flow", "tools", "instructions", "context")


def _arguments(value: Any) -> Any:
    if isinstance(value, str):
        value = load_json(value or "{}")
    if patterns.is_pattern(value):
        raise ValueError("put a pattern on one argument, not on all")
    patterns.check(value)
    return {} if value is None else value


def _words(value: Any) -> Any:
    if isinstance(value, int | float):
        raise ValueError("this must be text. Put it in quotes")
    patterns.check(value)
    return text_of(value) if isinstance(value, list | None) else value


Arguments = Annotated[dict[str, Any], BeforeValidator(_arguments)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Expected(_Part):
    """A call that the conversation should have.

    Attributes:
        args: What the model writes. `filled` is what the engine adds or changes.
    """

    tool: str
    args: Arguments = {}
    filled: Arguments = {}
    status: Literal["succeeded", "failed", "refused"] = "succeeded"
    result: Any = None


class Step(_Part):
    """One thing that happens."""

    user: Annotated[str | None, BeforeValidator(_words)] = None
    assistant: Annotated[Any, BeforeValidator(_words)] = None
    calls: list[Expected] = []

    @property
    def is_reply(self) -> bool:
        """Whether it is the model's."""
        return bool(self.calls) or self.assistant is not None


class _Written(_Part):
    id: str
    flow: str | None = None
    tools: list[dict[str, Any]] | None = None
    instructions: str = ""
    context: Any = None
    conversation: list[Step]

    @field_validator("id", mode="before")
    @classmethod
    def _numbered(cls, value: Any) -> Any:
        return str(value) if type(value) is int else value

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if not self.conversation or self.conversation[0].user is None:
            raise ValueError("a conversation starts with a user step")
        if self.flow and (self.tools is not None or self.instructions):
            raise ValueError("give a flow, or tools and instructions, but not both")
        return self


@dataclass(frozen=True, kw_only=True, repr=False)
class Case:
    """A case that has been read and checked.

    Attributes:
        flow: The flow that it names, as on the command line.
        tools: The tools that it defines in place of a flow.
        digest: Changes with anything that the case says.
    """

    id: str
    flow: str | None
    tools: Sequence[Tool] | None
    instructions: str
    context: Any
    steps: Sequence[Step]
    digest: str
    document: casefiles.Document
    place: tuple[str | int, ...]

    def where(self, *steps: str | int) -> str:
        """The file and line of the case, or of a part of its conversation."""
        return self.document.where((*self.place, "conversation", *steps) if steps else self.place)

    def __repr__(self) -> str:
        return f"<Case {self.id!r}>"


def load(paths: Iterable[Path]) -> list[Case]:
    """The cases in files and folders, in order.

    Raises:
        UsageError: A case is wrong, two have one id, or there is none.
    """
    paths = list(paths)
    found: dict[str, Case] = {}
    for path in dict.fromkeys(file for path in paths for file in _files(path)):
        for case in _in_file(path):
            if (first := found.setdefault(case.id, case)) is not case:
                problem = f"the id {case.id!r} is taken, by {first.where()}. Give it another."
                raise UsageError(f"{case.where()}: {problem}")
    if not found:
        raise UsageError(
            f"There is no case in {', '.join(map(str, paths))}. "
            "Save one with: toolrail cases add THREAD"
        )
    return list(found.values())


def digest(data: Any) -> str:
    """A short name for JSON data."""
    return hashlib.sha256(canonical(data).encode(errors="replace")).hexdigest()[:16]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    inside = (file for file in path.rglob("*") if file.suffix.lower() in casefiles.SUFFIXES)
    return sorted(f for f in inside if not any(p[0] == "." for p in f.relative_to(path).parts))


def _in_file(path: Path) -> Iterator[Case]:
    listed = [(doc, *entry) for doc in casefiles.read(path) for entry in _entries(doc)]
    made: dict[str, Tool] = {}
    for number, (document, place, data) in enumerate(listed, 1):
        name = path.stem if len(listed) == 1 else f"{path.stem}-{number}"
        yield _case(document, place, {"id": name} | data, made)


def _entries(document: casefiles.Document) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Each case of a document with its place, and with what the cases share."""
    data, shared = document.data, {}
    entries: list[tuple[tuple[str | int, ...], Any]] = [((), data)]
    if isinstance(data, list):
        entries = [((n,), item) for n, item in enumerate(data)]
    elif isinstance(data, dict) and isinstance(data.get("cases"), list):
        entries = [(("cases", n), item) for n, item in enumerate(data["cases"])]
        shared = {key: value for key, value in data.items() if key != "cases"}
        for key in shared.keys() - {*_SHARED}:
            problem = f"{key} can't stand beside cases. Only these can: {', '.join(_SHARED)}."
            raise UsageError(f"{document.where([key])}: {problem}")
    for place, item in entries:
        if not isinstance(item, dict):
            raise UsageError(f"{document.where(place)}: a case is a mapping with a conversation.")
        yield place, shared | item


def _case(
    document: casefiles.Document,
    place: tuple[str | int, ...],
    data: dict[str, Any],
    made: dict[str, Tool],
) -> Case:
    own = document.data
    for step in place:
        own = own[step]

    def mistake(problem: str, *steps: str | int) -> UsageError:
        shared = steps and steps[0] in data and steps[0] not in own
        return UsageError(f"{document.where(steps if shared else (*place, *steps))}: {problem}")

    try:
        check_data(data)
        written = _Written.model_validate(data)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise mistake(_explained(first), *first["loc"]) from None
    except ValueError as error:
        raise mistake(f"{error}.") from None
    tools = []
    for number, spec in enumerate(written.tools or ()):
        try:
            if (key := canonical(spec)) not in made:
                made[key] = Tool.from_schema(spec, _never_run)
        except FlowError as error:
            raise mistake(" ".join(error.problems), "tools", number) from None
        tools.append(made[key])
    names = [tool.name for tool in tools]
    if len({*names}) < len(names):
        raise mistake("two tools have one name.", "tools")
    for number, step in enumerate(written.conversation if written.tools is not None else ()):
        for index, call in enumerate(step.calls):
            if call.tool not in names and call.status != "refused":
                problem = f"the case has no tool {call.tool!r}.{_hint(call.tool, names)}"
                raise mistake(problem, "conversation", number, "calls", index)
    return Case(
        id=written.id,
        flow=written.flow,
        tools=None if written.tools is None else tools,
        instructions=written.instructions,
        context=written.context,
        steps=written.conversation,
        digest=digest(written.model_dump(exclude_defaults=True, exclude={"flow"})),
        document=document,
        place=place,
    )


def _explained(error: Any) -> str:
    key = next((part for part in reversed(error["loc"]) if isinstance(part, str)), "")
    if error["type"] == "extra_forbidden":
        known = [name for part in _Part.__subclasses__() for name in part.model_fields]
        return f"the key {key!r} doesn't belong here.{_hint(key, {*known} - {key})}"
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["type"] == "model_type":
        return f"{key} takes mappings, such as `user: Hello` or `tool: search`."
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key}: {problem}." if key else f"{problem}."


def _hint(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, sorted(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _never_run(**_: Any) -> None:
    raise UsageError("A tool that a case defines has nothing to run.")
