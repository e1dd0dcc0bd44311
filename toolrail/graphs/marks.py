"""Reads a stored thread into marks for its flow's picture. It takes no lease and writes nothing."""

import itertools
import json
from collections import Counter
from typing import Any

import sqlalchemy as sa

from toolrail.errors import UsageError
from toolrail.flows import duties, reindex
from toolrail.flows.calls import Entry
from toolrail.flows.flow import Flow, rules_of
from toolrail.flows.ledger import Duty, Ledger, Standing
from toolrail.flows.rulebook import Rulebook
from toolrail.pictures.states import STATES, Marks, marks
from toolrail.store.archive import Archive
from toolrail.store.leases import no_thread
from toolrail.store.reading import Reader
from toolrail.store.records import State, Turn
from toolrail.store.tables import calls, threads, turns

_thread = sa.bindparam("thread", type_=sa.BigInteger)
_ROW = sa.select(threads.c.flow, threads.c.state).where(threads.c.pk == _thread)
_TURN = sa.select(turns.c.data).where(
    turns.c.thread == _thread, turns.c.number == sa.bindparam("number")
)
_LATEST = (
    sa.select(sa.func.max(calls.c.seq).label("seq"), sa.func.count().label("calls"))
    .where(calls.c.thread == _thread, calls.c.seq <= sa.bindparam("upto"))
    .group_by(calls.c.tool, calls.c.status)
)


def marks_of(
    archive: Archive, flow: Flow, thread: str, *, turn: int | None = None
) -> dict[str, Any]:
    """Where a thread stands with each tool: now, or at the end of a turn. This blocks.

    Raises:
        NotFoundError: There is no such thread.
        UsageError: It belongs to another flow, or has no such turn.
    """
    reader = archive.reader(thread)
    for row in reader.rows(_ROW):
        if row.flow not in ("", flow.name):
            raise UsageError(
                f"Thread {thread!r} belongs to the flow {row.flow!r}, not {flow.name!r}. "
                "Draw it on its own flow."
            )
        state = State.load(row.state)
        last = state.turn.number
        if turn is not None and not 1 <= turn <= last:
            raise UsageError(f"Thread {thread!r} has the turns 1 to {last}, and no turn {turn}.")
        tools = _marks(reader, rules_of(flow), state, turn or last)
        return {"thread": thread, "turn": turn or last, "tools": tools}
    raise no_thread(thread, archive.database)


def _marks(reader: Reader, rules: Rulebook, state: State, number: int) -> Marks:
    ledger, turn = Ledger("", state.standing, shelf=reader), state.turn
    ledger.context = state.progress.context
    ledger.hold(reader.at(sorted({*state.progress.open, *turn.calls})))
    if state.progress.signature != rules.signature:
        reindex.refile(rules, ledger)
    if number != turn.number:
        turn = Turn(number=number, **json.loads(reader.rows(_TURN, number=number)[0].data))
        _rewind(reader, rules, ledger, turn)
    reindex.drop_stale_duties(rules, ledger)

    counts = {row.seq: row.calls for row in reader.rows(_LATEST, upto=ledger.standing.calls)}
    latest: dict[str, Entry] = {}
    refusals: Counter[str] = Counter()
    for stored in reader.at(sorted(counts)):
        if stored.status in STATES:
            latest[stored.tool] = ledger.changed.get(stored.seq, stored)
        if stored.status == "refused":
            refusals[stored.tool] = counts[stored.seq]
    # What a finished turn leaves locked is what the next message will find locked.
    if turn.status in ("done", "stopped"):
        duties.begin_turn(rules, ledger)
    return marks(rules, ledger, latest, refusals)


def _rewind(reader: Reader, rules: Rulebook, ledger: Ledger, turn: Turn) -> None:
    """Take back, in memory, what has happened since the end of a turn."""
    made = ledger.standing.calls
    since = list(itertools.takewhile(lambda e: e.first_turn > turn.number, reader.every_call()))
    ledger.hold(entry for entry in since if entry.seq not in ledger.changed)
    for entry in (ledger.get(stored.seq) for stored in since):
        _restore_undone(rules, ledger, entry)
        duties.release(ledger, entry)
        # An imported call counts for nothing, under every rule.
        ledger.touch(entry).status, made = "imported", entry.seq - 1
    for entry in map(ledger.get, turn.pending):
        _restore_undone(rules, ledger, entry)
        _spend_again(rules, ledger, entry)
        in_doubt = entry.status == "unknown" or entry.decision in ("happened", "did not happen")
        ledger.touch(entry).status, entry.reason = "unknown" if in_doubt else "pending", None
    for seq in turn.calls:
        ledger.get(seq)
    owed = [Duty(**fields) for fields in turn.duties]
    ledger.standing = Standing(turn=turn.number, calls=made, duties=owed, opened=turn.opened)


def _restore_undone(rules: Rulebook, ledger: Ledger, undo: Entry) -> None:
    for owed in rules.obligations.values() if undo.status == "succeeded" else ():
        if owed.kind == "undo" and owed.met_by(undo.tool) and (link := owed.link):
            for wanted in link.demands(undo.args):
                earlier = (e for e in ledger.of(link.source, ("undone",)) if e.seq < undo.seq)
                if source := next((e for e in earlier if link.gives(e, wanted)), None):
                    source = ledger.touch(ledger.get(source.seq))
                    source.status, source.reason = "succeeded", None
                    _spend_again(rules, ledger, source)


def _spend_again(rules: Rulebook, ledger: Ledger, entry: Entry) -> None:
    """A call that was undone or turned down gave back the results that it had used up."""
    if not entry.uses:
        needs = rules.needs.get(entry.tool, ())
        spent = {link.source for need in needs for link in need.links if link.consume}
        entry.uses = [seq for seq in entry.parents if ledger.get(seq).tool in spent]
        duties.claim(ledger, entry)
