"""Streaming clients that keep losing their connection, and the time to open a long thread.

python -m benchmarks.streams
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import httpx2

from toolrail import Agent, AsyncAgent, Before, Flow, tool
from toolrail.cli.serve import run_server
from toolrail.models.exchange import Completion
from toolrail.testing import call

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import postgres

WORDS = 40
SECONDS_A_WORD = 0.1
DROP = 0.03
"""The chance that a client hangs up after an event."""

OPENING = ("", "/turns", "/marks", "/memory")
"""What the console reads to open a thread."""


@tool(read_only=True)
def quote(item: str) -> dict:
    """Price an item."""
    return {"quote_id": f"Q-{item}"}


def order(quote_id: str) -> str:
    """Order what was quoted."""
    return "ordered"


SHOP = Flow(
    "shop",
    tools=[quote, order],
    edges=[Before(quote, order, bind={"quote_id": "quote_id"}, consume=True)],
)


class Talker:
    """Quotes, orders, and then streams words. Each word holds its place and when it was written."""

    max_tokens = None

    async def complete(self, request, on_text=None):
        last = request.messages[-1]
        if request.purpose == "summary":
            return Completion(text="Orders were placed.")
        if last["role"] == "user":
            return Completion(calls=(call(quote, item=last["content"]),))
        if "quote_id" in last["content"]:
            return Completion(calls=(call(order, **json.loads(last["content"])),))
        words = []
        for place in range(WORDS):
            await asyncio.sleep(SECONDS_A_WORD if on_text else 0)
            words.append(f"{place}@{time.time():.3f} ")
            if on_text:
                on_text(words[-1])
        return Completion(text="".join(words))

    async def aclose(self):
        pass


@contextlib.contextmanager
def server(db):
    command = [sys.executable, "-m", "benchmarks.streams", "--serve", db]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip() + "v1/threads"
        finally:
            process.terminate()


class Client:
    """Talks in one thread. Each message and each connection goes to any server."""

    def __init__(self, http, urls, number):
        self.http, self.urls, self.thread = http, urls, f"c{number}"
        self.random = random.Random(number)
        self.ids, self.delays, self.counts = [], [], Counter()
        self.text = ""

    def url(self, path=""):
        return f"{self.random.choice(self.urls)}/{self.thread}{path}"

    async def send(self):
        body = {"text": f"item {self.counts['turns']}"}
        (await self.http.post(self.url("/messages?wait=false"), json=body)).raise_for_status()

    async def talk(self, turns):
        await self.send()
        while self.counts["turns"] < turns:
            self.counts["connections"] += 1
            await self.listen(turns)
        last = (await self.http.get(self.url())).json()["last_event"]
        self.counts["events"] = len(self.ids)
        self.counts["lost"] = len(set(range(1, last + 1)) - set(self.ids))
        self.counts["repeated"] = len(self.ids) - len(set(self.ids))
        self.counts["out of order"] = sum(b < a for a, b in itertools.pairwise(self.ids))

    async def listen(self, turns):
        headers = {"last-event-id": str(self.ids[-1] if self.ids else 0)}
        async with (
            self.http.stream("GET", self.url("/events"), headers=headers) as response,
            contextlib.aclosing(response.raise_for_status().aiter_lines()) as lines,
        ):
            async for line in lines:
                name, _, value = line.partition(": ")
                if name == "id":
                    number = int(value)
                elif name == "data":
                    self.ids.append(number)
                    if self.take(json.loads(value)) and self.counts["turns"] < turns:
                        await self.send()
                    if self.counts["turns"] == turns or self.random.random() < DROP:
                        return

    def take(self, event):
        """Count an event, and say whether it ends a turn."""
        if event["type"] == "text":
            self.text += event["text"]
            self.delays += [time.time() - float(w.split("@")[1]) for w in event["text"].split()]
        elif event["type"] in ("start", "retract"):
            self.counts["starts"] += event["type"] == "start"
            self.text = ""
        if event["type"] not in ("reply", "error"):
            return False
        whole = [word.split("@")[0] for word in self.text.split()] == list(map(str, range(WORDS)))
        self.counts["wrong texts"] += not (
            whole and self.text == event.get("reply", {}).get("text")
        )
        self.counts["turns"] += 1
        self.text = ""
        return True


async def crowd(urls, clients, turns):
    async def one(number):
        async with httpx2.AsyncClient(timeout=120, verify=False, trust_env=False) as http:
            client = Client(http, urls, number)
            await client.talk(turns)
            return client

    started = time.monotonic()
    done = await asyncio.gather(*map(one, range(clients)))
    counts = Counter()
    for client in done:
        counts.update(client.counts)
    cuts = statistics.quantiles([delay for client in done for delay in client.delays], n=20)
    print(f"  {clients} clients, {time.monotonic() - started:.1f} s:", end=" ")
    print(", ".join(f"{count:,} {name}" for name, count in counts.items()))
    print(f"  from model to client: median {cuts[9] * 1000:.0f} ms, p95 {cuts[18] * 1000:.0f} ms")
    return sum(counts[name] for name in ("lost", "repeated", "out of order", "wrong texts"))


def opening(db, url, lengths):
    with Agent(SHOP, Talker(), db=db) as agent:
        for length in lengths:
            for turn in range(length):
                agent.run(f"item {turn}", thread=f"t{length}")
    times = {(length, path): [] for path in OPENING for length in lengths}
    with httpx2.Client(timeout=60, trust_env=False) as http:
        for _ in range(50):
            for (length, path), taken in times.items():
                started = time.perf_counter()
                http.get(f"{url}/t{length}{path}").raise_for_status()
                taken.append((time.perf_counter() - started) * 1000)
    for length in lengths:
        parts = {path or "thread": statistics.median(times[length, path]) for path in OPENING}
        shown = ", ".join(f"{name} {ms:.1f}" for name, ms in parts.items())
        print(f"  opening {length:,} turns: {sum(parts.values()):.1f} ms ({shown})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--turns", type=int, default=3, help="for each client")
    parser.add_argument("--lengths", type=int, nargs="*", default=[100, 3000], help="of threads")
    parser.add_argument("--only", choices=["sqlite", "postgres"])
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        agents = [AsyncAgent(SHOP, Talker(), db=args.serve)]
        return run_server(agents, "127.0.0.1", 0, partial(print, flush=True), keys={}, rate=10**9)
    faults = 0
    for kind in [args.only] if args.only else ["sqlite", "postgres"]:
        with contextlib.ExitStack() as stack:
            db = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "streams.db"))
            if kind == "postgres":
                db = stack.enter_context(postgres.Postgres()).new_database()
            urls = [stack.enter_context(server(db)) for _ in range(1 if kind == "sqlite" else 2)]
            print(f"{kind}, {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
            faults += asyncio.run(crowd(urls, args.clients, args.turns))
            opening(db, urls[0], args.lengths)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
