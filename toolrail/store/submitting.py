"""Puts a caller's message in the queue, and waits for a worker's answer."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa

from toolrail.errors import UsageError
from toolrail.store import jobs, operations, queue_schema
from toolrail.store.database import Database
from toolrail.store.operations import Operation
from toolrail.store.tables import threads

_LONGEST_PAUSE = 0.25


@dataclass(frozen=True, slots=True)
class Receipt:
    """A message that is in the queue. Its two ids are all that `reply_to` needs, anywhere."""

    thread: str
    message_id: str


class Submitter:
    """Queues the messages of one flow."""

    def __init__(self, database: Database, flow: str) -> None:
        self._database, self._flow = database, flow
        self._ready = False

    def submit(self, thread: str, text: str, message_id: str, context: Any) -> Receipt:
        """Store a message and its job in one transaction. This blocks."""
        if not self._ready:
            queue_schema.upgrade(self._database)
            self._ready = True
        asked = operations.request(self._flow, thread, "send", {"text": text}, context, message_id)
        operations.accept(self._database, asked, enqueue=self._enqueue)
        return Receipt(thread, message_id)

    def _enqueue(self, connection: sa.Connection, operation: Operation) -> None:
        flow = connection.scalar(sa.select(threads.c.flow).filter_by(pk=operation.pk))
        if flow != self._flow:
            raise UsageError(
                f"Thread {operation.thread!r} belongs to the flow {flow!r}, not {self._flow!r}. "
                "Submit it with that flow's agent, or start another thread."
            )
        jobs.enqueue(connection, operation)

    async def outcome(self, receipt: Receipt, timeout: float | None) -> Operation:
        """A message's operation, once it has ended."""
        name = operations.request(
            self._flow, receipt.thread, "send", {}, None, receipt.message_id
        ).id
        get = partial(operations.get, self._database, receipt.thread, name)
        started, pause = time.monotonic(), 0.02
        while not (found := await self._database.offload(get)).finished:
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimeoutError(
                    f"Message {receipt.message_id!r} of thread {receipt.thread!r} is still "
                    f"{found.status} after {timeout:g} s, and stays in the queue. "
                    f"Check that a worker serves the flow {found.flow!r}: see `toolrail jobs`."
                )
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, _LONGEST_PAUSE)
        return found
