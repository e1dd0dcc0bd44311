"""A flow whose effects are lines in a file, a model for it, and processes to run it in."""

import contextlib
import multiprocessing
import time
import traceback

import sqlalchemy as sa

from toolrail import Agent, Approve, Flow, tool
from toolrail.store import dialects, tables
from toolrail.testing import ScriptedModel, call

PATIENCE = 90

# Importing the engine takes seconds, so children are forked from one process that has done so.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        "alembic.command",
        "psycopg",
        "pytest",
        "sqlalchemy.dialects.postgresql.psycopg",
        "toolrail.blocking",
        "toolrail.testing",
    ]
)


def flow(folder, during=None):
    """`charge` runs at once, and `refund` needs approval. `during` runs inside either."""

    def record(line):
        with (folder / "effects").open("a") as file:
            print(line, file=file)
        if during:
            during()
        return {"receipt": line}

    @tool
    def charge(order: str) -> dict:
        """Charge for an order."""
        return record(f"charge {order}")

    @tool
    def refund(order: str) -> dict:
        """Refund an order."""
        return record(f"refund {order}")

    return Flow("till", tools=[charge, refund], guards=[Approve(refund)])


def effects(folder):
    path = folder / "effects"
    return path.read_text().splitlines() if path.exists() else []


def model(thinking=None):
    """Obeys "charge X" and "refund X". Like any scripted model, it refuses an invalid history."""

    def answer(request):
        if thinking:
            thinking()
        last = request.messages[-1]
        verb, _, order = last["content"].partition(" ")
        if last["role"] == "user" and verb in ("charge", "refund"):
            return call(verb, order=order.split()[0])
        return "Done."

    return ScriptedModel([answer] * 500)


def agent(db, folder, *, during=None, thinking=None, **options):
    return Agent(flow(folder, during), model(thinking), db=db, **options)


def said(messages):
    return [message["content"] for message in messages if message["role"] == "user"]


def settle(agent, thread, folder):
    """Finish a thread as a person would, by looking up what really happened."""
    agent.resume(thread)
    for doubt in agent.pending(thread):
        assert doubt.status == "unknown"
        agent.resolve(doubt.id, happened=f"charge {doubt.args['order']}" in effects(folder))
    assert agent.run("Still there?", thread=thread).status == "done"
    charged = [f"charge {c.args['order']}" for c in agent.calls(thread) if c.status == "succeeded"]
    assert len(set(effects(folder))) == len(effects(folder))
    assert set(charged) <= set(effects(folder))
    return charged


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "The awaited state never came."
        time.sleep(0.005)


@contextlib.contextmanager
def connected(db):
    """A transaction of the test's own, as another program would open it."""
    engine = sa.create_engine(dialects.parse(db))
    try:
        with engine.begin() as connection:
            yield connection
    finally:
        engine.dispose()


def rows(db):
    """All that Toolrail has stored."""
    with connected(db) as connection:
        return {
            name: connection.execute(sa.select(table).order_by(*table.primary_key)).all()
            for name, table in tables.metadata.tables.items()
        }


def _report(pipe, work, args):
    try:
        pipe.send((True, work(*args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


class Child:
    """`work(*args)` in a process, which does not outlive the `with` block."""

    def __init__(self, work, *args):
        self._pipe, theirs = processes.Pipe(duplex=False)
        self.process = processes.Process(target=_report, args=(theirs, work, args))
        self.process.start()
        theirs.close()

    def result(self):
        assert self._pipe.poll(PATIENCE), "The child never finished."
        returned, value = self._pipe.recv()
        assert returned, value
        return value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()
        self._pipe.close()


def together(count, work, *args):
    """The results of `work(number, barrier, *args)` in `count` processes."""
    barrier = processes.Barrier(count, timeout=PATIENCE)
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(work, n, barrier, *args)) for n in range(count)]
        return [child.result() for child in children]
