"""Tool names as providers accept them."""

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Sequence

_LONGEST = 64
_DIGEST = 8


def is_valid_name(name: str) -> bool:
    """Say whether every provider accepts the name as it is."""
    return re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) is not None


def suggest_name(name: str) -> str:
    """Return the nearest valid name."""
    letters = (c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return re.sub(r"[^A-Za-z0-9_-]+", "_", "".join(letters)).strip("_")[:_LONGEST] or "tool"


def wire_names(names: Sequence[str]) -> dict[str, str]:
    """Map each name to a unique valid one, whatever their order. Valid names are kept."""
    wire = {name: name for name in names if is_valid_name(name)}
    taken = set(wire)
    rivals: dict[str, list[str]] = {}
    for name in sorted(set(names) - taken):
        rivals.setdefault(suggest_name(name), []).append(name)
    for stem, group in rivals.items():
        for name in group:
            # A name that lost letters gets a digest, so it stays put when a sibling is added.
            plain = len(group) == 1 and name.isascii() and len(name) <= _LONGEST
            wire[name] = stem if plain and stem not in taken else _digested(name, stem, taken)
            taken.add(wire[name])
    return {name: wire[name] for name in names}


def _digested(name: str, stem: str, taken: set[str]) -> str:
    digests = (hashlib.sha256(f"{n}{name!a}".encode()).hexdigest() for n in itertools.count())
    options = (f"{stem[: _LONGEST - _DIGEST - 1]}_{digest[:_DIGEST]}" for digest in digests)
    return next(option for option in options if option not in taken)
