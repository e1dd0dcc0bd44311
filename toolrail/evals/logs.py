"""The conversations in a log file or a database, one at a time."""

import codecs
import contextlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import ijson  # type: ignore[import-untyped]

from toolrail.errors import UsageError
from toolrail.store.conversations import Conversation, Line, lines, read_conversation

_SQLITE = b"SQLite format 3\0"
_PEEK = 4096


@dataclass(frozen=True, slots=True)
class Record:
    """One conversation, or the `problem` that kept it from being read.

    Attributes:
        line: Its line; in a JSON array or a database, its place. The first is 1.
        progress: How much of the log has been read, from 0 to 1, if that is known.
    """

    line: int
    progress: float | None
    conversation: Conversation | None = None
    problem: str | None = None

    @property
    def id(self) -> str | int:
        """Its own id, or else its line."""
        given = self.conversation.given_id if self.conversation else None
        return self.line if given is None else given


def read_logs(source: str, flow: str | None = None) -> Iterator[Record]:
    """Read a file, standard input for `-`, or the threads of a database.

    Args:
        source: A path, or a database's URL.
        flow: In a database that has threads of the flow with this name, read only those.

    Raises:
        UsageError: The source can't be opened.
    """
    if "://" not in source:
        with _opened(source) as file:
            if source == "-" or file.read(len(_SQLITE)) != _SQLITE:
                yield from _of_file(file)
                return
    from toolrail.evals.logs_stored import stored_threads

    for number, thread in enumerate(stored_threads(source, flow), 1):
        yield _record(number, None, thread)


@contextlib.contextmanager
def _opened(source: str) -> Iterator[IO[bytes]]:
    """The source as a file that can be read twice, since its layout is found by looking ahead."""
    with contextlib.ExitStack() as stack:
        try:
            file = (
                sys.stdin.buffer if source == "-" else stack.enter_context(Path(source).open("rb"))
            )
        except OSError as error:
            raise UsageError(f"Can't read {Path(source).absolute()}: {error.strerror}.") from error
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        yield file


def _of_file(file: IO[bytes]) -> Iterator[Record]:
    size = file.seek(0, 2)
    prefix = _layout(file)
    _rewind(file)
    if prefix is None:
        for number, line in lines(file):
            yield _record(number, file.tell() / size, line)
        return
    number = 0
    try:
        for number, item in enumerate(ijson.items(file, prefix, multiple_values=not prefix), 1):
            # As text again, its numbers are read just as those of a line are.
            yield _record(number, file.tell() / size, json.dumps(item, default=float))
    except (ijson.JSONError, ValueError, RecursionError) as error:
        cause = error.args[0] if error.args else ""
        cause = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
        problem = "The JSON breaks off here, so the rest can't be read: "
        yield Record(number + 1, 1, problem=problem + cause.strip().partition("\n")[0])


def _rewind(file: IO[bytes]) -> None:
    file.seek(0)
    if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        file.seek(0)


def _layout(file: IO[bytes]) -> str | None:
    """Where ijson finds the conversations of a JSON document, or `None` for JSON Lines."""
    _rewind(file)
    start = file.read(_PEEK).strip()
    if start == b"[]" or (start.startswith(b"[") and _is_array_of_conversations(file)):
        return "item"
    indented = start.partition(b"\n")[0].strip() in (b"{", b"[")
    return "" if indented else None


def _is_array_of_conversations(file: IO[bytes]) -> bool:
    """An array may also be one conversation, as a list of its messages."""
    _rewind(file)
    try:
        first = next(ijson.items(file, "item", buf_size=_PEEK), None)
    except (ijson.JSONError, ValueError):
        return False
    if isinstance(first, dict):
        return "messages" in first or first.keys().isdisjoint(("role", "type"))
    return isinstance(first, list)


def _record(number: int, progress: float | None, line: Line) -> Record:
    try:
        return Record(number, progress, read_conversation(line))
    except UsageError as error:
        return Record(number, progress, problem=str(error))
