"""Sends turns while workers are killed and frozen and Postgres restarts, and counts the damage."""

import contextlib
import itertools
import json
import random
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx2
from cluster_faults import FAULTS, count_faults
from cluster_parts import Cluster, Member, until
from cluster_shop import ORDER, charges

from toolrail.store.archive import Archive

_SENDERS = 8
_RESENT = 0.05
_FOLLOWED = 4
_RUNNING = "SELECT id FROM procrastinate_jobs WHERE status = 'doing'"


class Chaos:
    """One run. Faults are spread over it by the number of turns that have been answered."""

    def __init__(self, cluster: Cluster, *, turns: int, threads: int, faults: int, seed: int):
        self.cluster, self.seed, self.random = cluster, seed, random.Random(seed)
        self.threads = [f"c{number}" for number in range(threads)]
        self.each = turns // threads
        self.total = self.each * threads
        self.plan = [("kill", "freeze")[number % 2] for number in range(faults)]
        self.plan.insert(faults // 2, "restart")
        self.sent, self.recoveries, self.caught = defaultdict(list), defaultdict(list), Counter()
        self.frozen, self.over = [], False

    def run(self) -> dict:
        started = time.monotonic()
        self.cluster.answered.clear()
        with ThreadPoolExecutor(_SENDERS + _FOLLOWED + 2 * len(self.plan)) as self.pool:
            try:
                work = [self.pool.submit(self._send, n) for n in range(_SENDERS)]
                streams = [self.pool.submit(self._follow, t) for t in self.threads[:_FOLLOWED]]
                for number, fault in enumerate(self.plan, 1):
                    self._reach(self.total * 0.8 * number / len(self.plan), work)
                    work += getattr(self, f"_{fault}")()
                for future in work:
                    future.result()
                until(self.cluster.is_idle, "the queue to empty", 600)
                bad_streams = sum(not stream.result() for stream in streams)
            finally:
                self.over = True
        return self._report(bad_streams) | {"seconds": round(time.monotonic() - started, 1)}

    def _reach(self, answered: float, work: list) -> None:
        def reached():
            for future in work:
                if future.done():
                    future.result()
            return len(self.cluster.answered) >= answered

        until(reached, f"{answered:.0f} answers", 600)

    def _send(self, sender: int) -> None:
        """Send two at a time to a thread, through different servers and without waiting."""
        cluster, chance = self.cluster, random.Random(f"{self.seed}/{sender}")

        def has_room():
            backlog = sum(map(len, list(self.sent.values()))) - len(cluster.answered)
            return self.over or backlog < max(self.total // 5, 32)

        for first in range(0, self.each, 2):
            for thread in self.threads[sender::_SENDERS]:
                until(has_room, "the backlog to shrink")
                for number in () if self.over else range(first, min(first + 2, self.each)):
                    cluster.send(thread, number, server=number)
                    self.sent[thread].append(f"order-{thread}-{number}")
                    if chance.random() < _RESENT:
                        cluster.send(thread, chance.randint(0, number), server=number + 1)

    def _follow(self, thread: str) -> bool:
        """Whether a client that changes server at each reply hears every event once."""
        ids, replies, servers = [], [], itertools.cycle(self.cluster.servers)
        until(lambda: self.over or self.sent.get(thread), "a thread to follow")
        deadline = time.monotonic() + 900
        while len(replies) < self.each and not self.over and time.monotonic() < deadline:
            url = f"{next(servers).url}/v1/threads/{thread}/events"
            options = {"headers": {"Last-Event-ID": str(ids[-1] if ids else 0)}, "timeout": 5}
            with (
                contextlib.suppress(httpx2.TransportError),
                self.cluster.http.stream("GET", url, **options) as stream,
            ):
                for fields in _events(stream.iter_lines()):
                    ids.append(int(fields["id"]))
                    if (event := json.loads(fields["data"]))["type"] in ("reply", "error"):
                        replies += ORDER.findall(event.get("reply", {}).get("text", "")) or [None]
                        break
        return ids == list(range(1, len(ids) + 1)) and replies == self.sent[thread]

    def _victim(self) -> tuple[Member, list[int], float]:
        """Stop a worker at a moment when it is running turns."""

        def stopped():
            awake = [worker for worker in self.cluster.workers if worker not in self.frozen]
            if len(awake) < 2:
                return None
            worker, at = self.random.choice(awake), time.monotonic()
            worker.signal(signal.SIGSTOP)
            if held := self.cluster.sql(f"{_RUNNING} AND worker_id = %s", worker.id):
                return worker, [row[0] for row in held], at
            worker.signal(signal.SIGCONT)
            return None

        return until(stopped, "a busy worker")

    def _kill(self) -> list:
        worker, held, at = self._victim()
        self.cluster.kill(worker)
        timing = self.pool.submit(self._time, "kill", held, at)
        self.cluster.add_worker()
        return [timing]

    def _freeze(self) -> list:
        worker, held, at = self._victim()
        self.frozen.append(worker)

        def thaw():
            """Wake it once its turns have been taken over, while some may still be running."""
            kept = f"{_RUNNING} AND worker_id = %s"
            try:
                until(lambda: self.over or not self.cluster.sql(kept, worker.id), "a takeover")
                time.sleep(self.random.uniform(0, 0.5))
            finally:
                worker.signal(signal.SIGCONT)
                self.frozen.remove(worker)

        return [self.pool.submit(thaw), self.pool.submit(self._time, "freeze", held, at)]

    def _restart(self) -> list:
        held = until(lambda: self.cluster.sql(_RUNNING), "a running turn")
        at = time.monotonic()
        self.cluster.postgres.restart("immediate")
        self.recoveries["postgres_down"].append(time.monotonic() - at)
        return [self.pool.submit(self._time, "restart", [row[0] for row in held], at)]

    def _time(self, fault: str, held: list[int], at: float) -> None:
        """From a fault until every turn that it caught has been answered."""
        left = "SELECT 1 FROM procrastinate_jobs WHERE id = ANY(%s) AND status <> 'failed'"
        until(lambda: self.over or not self.cluster.sql(left, held), f"recovery from a {fault}")
        self.recoveries[fault].append(time.monotonic() - at)
        self.caught[fault] += len(held)

    def _report(self, bad_streams: int) -> dict:
        cluster, found = self.cluster, Counter(bad_streams=bad_streams)
        for member in (*cluster.servers, *cluster.workers):
            member.check()
        gateway = cluster.folder / "gateway"
        with Archive(cluster.db) as archive:
            for thread in self.threads:
                charged = [order for _, order in charges(gateway, thread)]
                found.update(count_faults(self.sent[thread], archive.messages(thread), charged))
        return {
            "turns": sum(map(len, self.sent.values())),
            "threads": len(self.threads),
            "faults": {fault: found[fault] for fault in FAULTS},
            "invalid_requests": len(cluster.model.invalid),
            "set_aside": cluster.sql("SELECT count(*) FROM procrastinate_jobs")[0][0],
            "turns_caught": dict(self.caught),
            "charges_in_doubt": sum(p.read_text().count("void ") for p in gateway.iterdir()),
            "recovery_seconds": {k: [round(s, 1) for s in v] for k, v in self.recoveries.items()},
        }


def _events(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            if "data" in fields:
                yield fields
            fields = {}
