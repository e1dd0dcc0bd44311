"""Runs coroutines for blocking callers, on an event loop of its own."""

import asyncio
import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterator
from typing import Any, TypeVar

from toolrail.errors import UsageError

T = TypeVar("T")


class Portal:
    """An event loop in a background thread, so it also works where a loop is already running."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="toolrail", daemon=True)
        self._thread.start()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for a coroutine. Ctrl-C cancels it, and waits until it has tidied up."""
        with self._running(work) as outcome:
            return outcome.result()

    def iterate(self, source: AsyncGenerator[T, None]) -> Iterator[T]:
        """An async generator's items. Closing the iterator cancels the generator."""
        items: queue.SimpleQueue[tuple[T] | None] = queue.SimpleQueue()

        async def drain() -> None:
            async with contextlib.aclosing(source):
                async for item in source:
                    items.put((item,))

        with self._running(drain()) as outcome:
            outcome.add_done_callback(lambda _: items.put(None))
            while boxed := items.get():
                yield boxed[0]
            outcome.result()

    @contextlib.contextmanager
    def _running(self, work: Coroutine[Any, Any, T]) -> Iterator[concurrent.futures.Future[T]]:
        if self._loop.is_closed() or threading.current_thread() is self._thread:
            work.close()
            raise UsageError(
                "The agent is closed."
                if self._loop.is_closed()
                else "An async tool can't wait for its own blocking Agent. Use an AsyncAgent."
            )
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        tasks: list[asyncio.Task[T]] = []

        def settle(task: asyncio.Task[T]) -> None:
            try:
                outcome.set_result(task.result())
            except BaseException as error:
                outcome.set_exception(error)

        def start() -> None:
            tasks.append(self._loop.create_task(work))
            tasks[0].add_done_callback(settle)

        def cancel() -> None:
            tasks[0].cancel()

        try:
            self._loop.call_soon_threadsafe(start)
            yield outcome
        finally:
            if not outcome.done() and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(cancel)
                concurrent.futures.wait([outcome])

    def close(self) -> None:
        """Stop the loop."""
        if not self._loop.is_closed():
            self.call(self._loop.shutdown_asyncgens())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
