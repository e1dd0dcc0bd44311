"""A process for each contender, so that none pays for another's heap or threads."""

import asyncio
import contextlib
import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.speed.server import ANSWER
from benchmarks.speed.shop import question

_contender = {}


class Worker(ProcessPoolExecutor):
    """A new process that runs this module's functions.

    Args:
        preloaded: It starts with Toolrail imported, though never used.
    """

    def __init__(self, *, preloaded=False):
        multiprocessing.set_forkserver_preload(["toolrail.blocking", "psycopg"])
        super().__init__(1, multiprocessing.get_context("forkserver" if preloaded else "spawn"))

    def do(self, work, *args):
        return self.submit(work, *args).result()


@contextlib.contextmanager
def _timed():
    spent, cpu, wall = Counter(), time.process_time(), time.perf_counter()
    yield spent
    spent.update(cpu=time.process_time() - cpu, wall=time.perf_counter() - wall)


def _check(answer):
    if answer != ANSWER:
        raise RuntimeError(f"The turn ended with {answer!r}, not with the server's answer.")


def start(contender, url, db):
    """Make this process's contender."""
    _contender["turn"] = contender(url, db)


def talk(first, count):
    """Run some turns, and give the `cpu` of all threads and the `wall` time, in seconds."""
    with _timed() as spent:
        for number in range(first, first + count):
            _check(_contender["turn"](question(number)))
    return spent + Counter(turns=count)


def reopen(contender, url, db, number):
    """Time the making of a contender together with its first turn."""
    with _timed() as spent:
        start(contender, url, db)
        talk(number, 1)
    return spent


def resident_bytes():
    """This process's resident memory."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmRSS"))


def crowd(contender, url, db, threads, turns):
    """Time many conversations at once, after one turn to warm up. A failed turn is counted."""

    async def converse(turn, thread, ended):
        for number in range(turns):
            try:
                # Identical requests would be sent one after another, so each thread has its own.
                _check(await turn(f"I am {thread}. {question(number)}", thread))
            except Exception as error:
                print(f"{thread}: {error!r}")
                ended["errors"] += 1
            else:
                ended["turns"] += 1

    async def main():
        async with contextlib.AsyncExitStack() as cleanup:
            turn, ended = await contender(url, db, cleanup), Counter()
            _check(await turn(question(0), "warm-up"))
            with _timed() as spent:
                await asyncio.gather(*(converse(turn, f"t{n}", ended) for n in range(threads)))
        return spent + ended

    return asyncio.run(main())
