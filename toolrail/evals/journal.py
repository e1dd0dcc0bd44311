"""The replies of an evaluation so far, kept on disk so that it can go on after an interruption."""

import contextlib
import dataclasses
import json
from pathlib import Path

from toolrail.errors import UsageError
from toolrail.models.exchange import Completion, RawCall, Usage


class Journal:
    """Replies by key, one to a line of a file that is made with the first."""

    def __init__(self, path: Path, *, fresh: bool) -> None:
        self.path = path
        if fresh:
            self.discard()
        self.replies: dict[str, tuple[Completion, float]] = {}
        with contextlib.suppress(FileNotFoundError):
            for line in path.read_bytes().splitlines():
                # A line that was cut short is asked again.
                with contextlib.suppress(ValueError, TypeError):
                    self._take(line)

    def _take(self, line: bytes) -> None:
        key, seconds, reply = json.loads(line)
        calls = tuple(RawCall(**call) for call in reply["calls"])
        parts = {"calls": calls, "usage": Usage(**reply["usage"])}
        self.replies[key] = Completion(**reply | parts), seconds

    def add(self, key: str, reply: Completion, seconds: float) -> None:
        """Keep a reply."""
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([key, seconds, dataclasses.asdict(reply)]))
        except OSError as error:
            raise UsageError(
                f"Can't write {self.path.absolute()}: {error.strerror}. "
                "Run the command in a folder that you can write to."
            ) from error

    def discard(self) -> None:
        """Remove the file, so that the next run asks afresh."""
        self.path.unlink(missing_ok=True)
