"""Token buckets: how much of a key's allowance is in use."""

import threading
import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Draw:
    """An amount from one bucket, which holds a minute's allowance and refills evenly.

    Attributes:
        bucket: A name that holds no secret, so it can be stored.
    """

    bucket: str
    per_minute: float
    amount: float


class Buckets(Protocol):
    """Where buckets are kept. Each method is atomic and doesn't wait for a refill."""

    async def take(self, draws: Sequence[Draw], *, queue: bool) -> float:
        """Draw on several buckets, and return the seconds until they all cover it.

        If that is above zero and `queue` is false, nothing is drawn. A draw larger than its bucket
        is covered by a full one.
        """

    async def adjust(self, draws: Sequence[Draw]) -> None:
        """Draw more without asking, or give back a negative amount."""


shared: ContextVar[Buckets | None] = ContextVar("toolrail_buckets", default=None)
"""The buckets that a worker has in common with the others, for the requests made under it."""


class LocalBuckets:
    """Buckets in memory, for all the threads and event loops of a process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # What is in use can pass the allowance: the excess is the queue, served in order.
        self._used: dict[str, tuple[float, float]] = {}

    async def take(self, draws: Sequence[Draw], *, queue: bool) -> float:
        with self._lock:
            now = time.monotonic()
            shares = (
                (self._in_use(d, now) + min(d.amount, d.per_minute)) / d.per_minute for d in draws
            )
            wait = max((max(shares) - 1) * 60, 0)
            if queue or not wait:
                self._add(draws, now)
        return wait

    async def adjust(self, draws: Sequence[Draw]) -> None:
        with self._lock:
            self._add(draws, time.monotonic())

    def _in_use(self, draw: Draw, now: float) -> float:
        used, since = self._used.get(draw.bucket, (0, now))
        return max(used - (now - since) * draw.per_minute / 60, 0)

    def _add(self, draws: Sequence[Draw], now: float) -> None:
        for draw in draws:
            self._used[draw.bucket] = (max(self._in_use(draw, now) + draw.amount, 0), now)
