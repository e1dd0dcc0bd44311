"""A user's own format for calls written as text."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from toolrail.errors import UsageError
from toolrail.models.exchange import RawCall


@dataclass(frozen=True, slots=True, kw_only=True)
class Parser:
    """Reads calls that a model writes between two markers.

    Attributes:
        opening: The text that starts the markup. A stream is held back from there on.
        closing: The text that ends it. Without one, it ends at the next opening or with the reply.
        read: Takes the text between the markers and each offered tool's JSON Schema by name, and
            returns the calls. With none, the markup stays text. If it raises, the model is asked
            to write the call again.

    Raises:
        UsageError: A marker is blank, or `read` can't be called.
    """

    opening: str
    closing: str | None = None
    read: Callable[[str, Mapping[str, Any]], Iterable[RawCall]]

    def __post_init__(self) -> None:
        markers = [self.opening] if self.closing is None else [self.opening, self.closing]
        if not all(isinstance(marker, str) and marker.strip() for marker in markers):
            raise UsageError('A parser\'s markers must be text that is not blank, as in "<call>".')
        if not callable(self.read):
            raise UsageError("A parser's read must be a function of the text and the schemas.")
