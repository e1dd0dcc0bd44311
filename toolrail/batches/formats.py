"""Reads the records of a JSON Lines or CSV file, each with the line on which it starts."""

import csv
import itertools
import json
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from toolrail.errors import UsageError
from toolrail.tools.jsondata import quote

LONGEST_LINE = 8_000_000
_HEADER_WITHIN = 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")
_SAVE_AGAIN = 'Save the file as UTF-8, which a spreadsheet calls "CSV UTF-8".'

Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True, slots=True)
class Record:
    """The values of a row by their `folded` names, or the reason why it has none."""

    line: int
    values: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def folded(name: str) -> str:
    """A column's name, whatever its case and the spaces around it."""
    return name.strip().casefold()


def numbered(file: TextIO) -> Lines:
    """The lines of a file that was opened with `errors="surrogateescape"`."""
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
        if number == 1 and "\0" in line:
            raise UsageError(f"It is UTF-16, or not text at all. {_SAVE_AGAIN}")
        if len(line) > LONGEST_LINE:
            raise UsageError(f"Line {number} is over the limit of {LONGEST_LINE:,} characters.")
        # Files that were joined have a byte order mark on later lines too.
        yield number, line.removeprefix("\ufeff")


def json_records(lines: Lines) -> Iterator[Record]:
    """One object a line."""
    filled = ((number, line) for number, line in lines if line.strip())
    for place, (number, line) in enumerate(filled):
        if place == 0 and (line.strip() == "{" or re.match(r"\s*\[\s*(\{|$)", line)):
            raise UsageError(
                "It is JSON, but not JSON Lines. Put each object on one line of its own, with no "
                "list around them: jq -c '.[]' does that to a list."
            )
        try:
            yield Record(number, {folded(k): v for k, v in json_object(line).items()})
        except UsageError as error:
            yield Record(number, problem=f"The line {error}")


def json_object(text: str) -> dict[str, Any]:
    """Parse an object. The error's message goes on from the name of what was parsed."""
    if _UNDECODED.search(text):
        raise UsageError("is not UTF-8 text. Save the file as UTF-8.")
    try:
        value = json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        raise UsageError(f"is not JSON: {error.msg} (character {error.pos + 1}).") from None
    except (ValueError, RecursionError):
        raise UsageError("is nested too deeply, or has a number that is too long.") from None
    if not isinstance(value, dict):
        raise UsageError(f'must be a JSON object, such as {{"name": "value"}}, not {quote(value)}.')
    return value


def csv_records(
    lines: Lines, needed: Collection[str], optional: Collection[str]
) -> Iterator[Record]:
    """The rows under the header, which is the first line that names the `needed` columns."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    lines = _decoded(lines)
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for _, line in top) and len(top) < _HEADER_WITHIN:
        return
    end, separator, names = _header(top, needed)
    if twice := next((name for name in (*needed, *optional) if names.count(name) > 1), None):
        raise UsageError(f"Two columns are named {quote(twice)}. Rename one.")
    for line, cells in _rows(itertools.chain(top[end:], lines), separator, len(names)):
        if isinstance(cells, str):
            yield Record(line, problem=cells)
        elif any(cell.strip() for cell in cells[len(names) :]):
            problem = f"The row has {len(cells)} cells, and the header has {len(names)}."
            yield Record(line, problem=f"{problem} Put quotes around text with {separator!r}.")
        elif any(cell.strip() for cell in cells) and _names(cells) != names:
            padded = itertools.chain(cells, itertools.repeat(""))
            yield Record(line, dict(zip(names, padded, strict=False)))


def _decoded(lines: Lines) -> Lines:
    # In another encoding some rows may pass for UTF-8 and be misread, so none is used.
    for number, line in lines:
        if _UNDECODED.search(line):
            raise UsageError(f"Line {number} is not UTF-8 text. {_SAVE_AGAIN}")
        yield number, line


def _names(cells: list[str]) -> list[str]:
    return [folded(cell) for cell in cells]


def _header(top: list[tuple[int, str]], needed: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's last line, the separator that makes it one, and its names."""
    declared = _SEPARATOR_LINE.fullmatch(top[0][1])
    seen: list[list[str]] = []
    for start in range(bool(declared), len(top)):
        readings = []
        for separator in declared[1] if declared else _SEPARATORS:
            reader = csv.reader((line for _, line in top[start:]), delimiter=separator)
            readings.append((_names(next(reader)), separator, start + reader.line_num))
        readings.sort(key=lambda reading: -len(reading[0]))
        for names, separator, end in readings:
            if set(needed) <= set(names):
                # With one column nothing shows the separator, and any of them may be unquoted text.
                return end, separator if len(names) > 1 else _NO_SEPARATOR, names
        seen.append([name for name in readings[0][0] if name])
    # A title has one cell.
    likely = next((names for names in seen if len(names) > 1), next(filter(None, seen), []))
    raise UsageError(
        f"It has no column {quote(next((n for n in needed if n not in likely), ''))}. Its header "
        f"seems to be {quote(likely, 300)}. To make the message of other columns, pass "
        "--template '{column}'."
    )


def _rows(lines: Lines, separator: str, width: int) -> Iterator[tuple[int, list[str] | str]]:
    """The cells of each row, or what is wrong with it."""
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    doubtful_until = 0

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=separator, strict=True), None)
        except csv.Error:
            first, last = taken[0][0], taken[-1][0]
            problem = 'A quote is not closed, or one inside a cell is not doubled ("").'
            # The lines that an open quote swallowed are rows if they have every cell.
            if width > 1:
                again.extendleft(reversed(taken[1:]))
                doubtful_until = max(doubtful_until, last)
            elif last > first:
                problem += f" The lines up to {last} are left out with it."
            yield first, problem
            continue
        if cells is None:
            return
        if taken[0][0] <= doubtful_until and 0 < len(cells) < width:
            yield taken[0][0], "The line seems to be part of the cell that is broken above it."
        else:
            yield taken[0][0], cells
