"""Postgres, a model, servers and workers on loopback, each server and worker a real command."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import cluster_shop
import httpx2
import loopback
import postgres
import psycopg

# Forked with their imports done, so that replacing a worker costs the others no CPU.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["__main__", "toolrail.cli.app", "toolrail.worker", "toolrail.server", "procrastinate"]
)
PATIENCE = 120


def until(condition, what: str, seconds: float = PATIENCE):
    """Wait for something that is true, and give it."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.05)
    return found


def _command(args: list[str], folder: Path, log: Path) -> None:
    from toolrail.cli.app import execute

    os.chdir(folder)
    for name in [name for name in os.environ if name.startswith("TOOLRAIL_")]:
        del os.environ[name]
    os.environ["GATEWAY"] = str(folder / "gateway")
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    sys.exit(execute(args, sys.stdout))


@dataclass
class Member:
    """A server with its URL, or a worker with its id in the queue."""

    process: multiprocessing.Process
    log: Path
    url: str = ""
    id: int | None = None

    def signal(self, number: int) -> None:
        os.kill(self.process.pid, number)

    def check(self) -> None:
        if self.process.exitcode is not None:
            raise RuntimeError(f"A process ended by itself:\n{self.log.read_text()[-3000:]}")


class Cluster(contextlib.ExitStack):
    """Everything that runs, for the length of a `with` block.

    Attributes:
        delay: The seconds that the model takes.
        first_asked: When the model first heard of each order, by the monotonic clock.
        answered: The orders that it has given its last answer to.
    """

    def __init__(self, *, lease: float) -> None:
        super().__init__()
        self.lease, self.delay = lease, 0.0
        self.servers, self.workers = [], []
        self.first_asked, self.answered = {}, set()
        self._numbers, self._local = itertools.count(), threading.local()

    def __enter__(self):
        try:
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            (self.folder / "gateway").mkdir()
            self.postgres = self.enter_context(postgres.Postgres())
            self.db = self.postgres.new_database()
            self.model = self.enter_context(loopback.Server(self._answer))
            self.http = self.enter_context(httpx2.Client(timeout=60, trust_env=False))
        except BaseException:
            self.close()
            raise
        return self

    def _answer(self, body: dict):
        order, paid = cluster_shop.next_step(body["messages"])
        self.first_asked.setdefault(order, time.monotonic())
        time.sleep(self.delay)
        if not paid:
            return loopback.calls(("charge", {"order": order}))
        self.answered.add(order)
        return loopback.text(f"Paid {order}. Thank you: the receipt is on its way by email.")

    def _start(self, command: str, *options: object) -> Member:
        log = self.folder / f"{command}-{next(self._numbers)}.log"
        log.touch()
        model = ["--model", "generic:shop", "--base-url", self.model.url]
        args = [command, cluster_shop.__file__, "--db", self.db, *model, *map(str, options)]
        process = _PROCESSES.Process(target=_command, args=(args, self.folder, log))
        process.start()
        self.callback(process.join)
        self.callback(process.kill)
        return Member(process, log)

    def add_server(self) -> None:
        port = postgres.free_port()
        server = self._start("serve", "--queue", "--port", port, "--rate", 1_000_000)
        server.url = f"http://127.0.0.1:{port}"

        def answers():
            server.check()
            with contextlib.suppress(httpx2.TransportError):
                return self.http.get(f"{server.url}/healthz").is_success

        until(answers, "a server to start")
        self.servers.append(server)

    def add_worker(self) -> None:
        worker = self._start("worker", "--concurrency", 8, "--lease", self.lease)

        def registered():
            worker.check()
            lines = worker.log.read_text().split("\n")[:-1]
            return next((json.loads(x)["worker"] for x in lines if '"worker started"' in x), None)

        worker.id = until(registered, "a worker to start")
        self.workers.append(worker)

    def kill(self, worker: Member) -> None:
        worker.signal(signal.SIGKILL)
        worker.process.join()
        self.workers.remove(worker)

    def send(self, thread: str, number: int, *, server: int, wait: bool = False) -> dict:
        """Send a message until a server accepts it, as a careful client does."""
        order = f"order-{thread}-{number}"
        url = f"{self.servers[server % len(self.servers)].url}/v1/threads/{thread}/messages"
        request = {"json": {"text": f"Please pay {order}."}, "headers": {"Idempotency-Key": order}}

        def accepted():
            with contextlib.suppress(httpx2.TransportError):
                answer = self.http.post(url, params={"wait": wait}, **request)
                return None if answer.is_server_error else answer.raise_for_status().json()

        return until(accepted, f"a server to accept {order}")

    def sql(self, query: str, *values: object) -> list[tuple]:
        """Run a statement on the calling thread's own connection, once Postgres is there."""

        def rows():
            with contextlib.suppress(psycopg.OperationalError):
                line = getattr(self._local, "line", None)
                if line is None or line.closed:
                    line = self._local.line = psycopg.connect(self.db, autocommit=True)
                    self.callback(line.close)
                cursor = line.execute(query, values or None)
                return [cursor.fetchall() if cursor.description else []]

        return until(rows, "Postgres")[0]

    def is_idle(self) -> bool:
        return not self.sql("SELECT 1 FROM procrastinate_jobs WHERE status <> 'failed' LIMIT 1")
