"""How outcomes open and end duties, mark calls undone, and free what a call had used up."""

import itertools
import logging

from toolrail.flows.calls import COUNTED, OPEN, Entry, Status
from toolrail.flows.edges import Force
from toolrail.flows.history import History
from toolrail.flows.ledger import Duty, Ledger
from toolrail.flows.locks import FAILURES_IN_A_ROW, keeps_failing
from toolrail.flows.rulebook import ENDS, STARTS, Obligation, Rulebook

logger = logging.getLogger("toolrail")


def begin_turn(rules: Rulebook, ledger: Ledger) -> None:
    """Start the next turn, and open the duties that come with it."""
    standing = ledger.standing
    standing.turn += 1
    standing.closed_by = None
    fresh_start(ledger)
    for owed in reversed(rules.triggered_by(STARTS, "next", "finish")):
        if owed.every_turn:
            standing.duties[:] = [
                d for d in standing.duties if d.edge != owed.key or is_suspended(rules, ledger, d)
            ]
            _open(ledger, owed)
        elif owed.key not in standing.opened:
            standing.opened.append(owed.key)
            # A thread may be older than the edge, and have met it already.
            if not any(any(ledger.of(tool)) for tool in rules.tools if owed.met_by(tool)):
                _open(ledger, owed)


def fresh_start(ledger: Ledger) -> None:
    """Forget what held the turn up, since a person has acted."""
    standing = ledger.standing
    standing.blocked, standing.pushing, standing.broken = {}, False, None


def is_suspended(rules: Rulebook, ledger: Ledger, duty: Duty) -> bool:
    """Whether the duty's call has been made, and its outcome is still to come."""
    if duty.kind == "finish":
        return any(rules.obligations[duty.edge].met_by(entry.tool) for entry in ledger.open())
    return any(entry.duty == duty.id for entry in ledger.open())


def active(rules: Rulebook, ledger: Ledger, kind: str) -> list[Duty]:
    """The duties of a kind that call for action, the most urgent first."""
    duties = [
        duty
        for duty in reversed(ledger.standing.duties)
        if duty.kind == kind and not is_suspended(rules, ledger, duty)
    ]
    if kind == "undo":
        return sorted(duties, key=lambda duty: -(duty.source or 0))
    # A named tool also meets a force onto `ANY`, so it goes first.
    return sorted(duties, key=lambda duty: rules.obligations[duty.edge].met_by(""))


def claim(ledger: Ledger, entry: Entry) -> None:
    """Mark the results that a call consumes as spent."""
    for seq in entry.uses:
        ledger.touch(ledger.get(seq)).spent_on.append(entry.tool)


def release(ledger: Ledger, entry: Entry) -> None:
    """Give back the results that a call had consumed."""
    for seq in entry.uses:
        source = ledger.touch(ledger.get(seq))
        if entry.tool in source.spent_on:
            source.spent_on.remove(entry.tool)
    entry.uses = []


def settle(
    rules: Rulebook, ledger: Ledger, entry: Entry, status: Status, *, final: bool = False
) -> None:
    """Give a call its outcome, with all that follows from it.

    Args:
        rules: The flow's rules.
        ledger: The thread's calls.
        entry: The call, with its result or reason already set.
        status: The outcome.
        final: A failure that trying again won't mend.
    """
    entry.status = status
    ledger.touch(entry)
    if status == "unknown":
        return
    entry.context = None
    if status == "succeeded":
        _succeeded(rules, ledger, entry)
        return
    release(ledger, entry)
    if status != "refused":
        _failed(rules, ledger, entry, final or status != "failed")


def abandon(rules: Rulebook, ledger: Ledger, duty: Duty) -> None:
    """Give a duty up, which is a failure for good of the step that it asked for."""
    ledger.standing.duties.remove(duty)
    for tool in rules.obligations[duty.edge].tools:
        if duty.kind != "undo" and tool in rules.tools:
            parents = [duty.source] if duty.source else _likely_parents(rules, ledger, tool, set())
            _start_undos(rules, ledger, tool, parents, ledger.standing.turn)


def _open(ledger: Ledger, owed: Obligation, source: Entry | None = None) -> Duty:
    standing = ledger.standing
    standing.last_duty += 1
    seq = source.seq if source else None
    duty = Duty(id=standing.last_duty, kind=owed.kind, edge=owed.key, source=seq)
    standing.duties.append(duty)
    return duty


def _served(rules: Rulebook, ledger: Ledger, entry: Entry) -> list[Duty]:
    """The duties that a call answers: its own, and one of each other edge that it meets."""
    served: dict[str, Duty] = {}
    duties = ledger.standing.duties
    line = {e.seq for e in _ancestors(ledger, entry.parents)} if duties else set()
    for duty in sorted(duties, key=lambda duty: duty.source not in line):
        owed = rules.obligations[duty.edge]
        unassigned = duty.kind == "finish" or (duty.kind == "next" and owed.met_by(""))
        if duty.id == entry.duty:
            served[duty.edge] = duty
        elif unassigned and owed.met_by(entry.tool):
            served.setdefault(duty.edge, duty)
    return list(served.values())


def _succeeded(rules: Rulebook, ledger: Ledger, entry: Entry) -> None:
    standing = ledger.standing
    standing.late.pop(entry.tool, None)
    if entry.decision and next(ledger.of(entry.tool, ("succeeded", "undone"))).seq != entry.seq:
        standing.late[entry.tool] = entry.seq
    served = _served(rules, ledger, entry)
    for duty in served:
        standing.duties.remove(duty)
    for undone in _undone_by(rules, ledger, entry, served):
        undone.status = "undone"
        release(ledger, ledger.touch(undone))
        standing.duties[:] = [duty for duty in standing.duties if duty.source != undone.seq]
    for owed in reversed(rules.triggered_by(entry.tool, "next", "finish")):
        if not _applies(owed, ledger, entry):
            continue
        if owed.tools == (ENDS,):
            standing.closed_by = str(owed.edge)
        else:
            _open(ledger, owed, entry)


def _applies(owed: Obligation, ledger: Ledger, entry: Entry) -> bool:
    if not isinstance(owed.edge, Force) or owed.edge.when is None:
        return True
    try:
        return bool(owed.edge.when(entry.view(ledger.thread), History(ledger)))
    except Exception as error:
        # Neither branch is safe to guess, so the turn stops.
        logger.debug("%s raised", owed.edge, exc_info=True)
        ledger.standing.broken = f"when= of {owed.edge} raised {type(error).__name__}: {error}"
        return False


def _undone_by(rules: Rulebook, ledger: Ledger, entry: Entry, served: list[Duty]) -> list[Entry]:
    for duty in served:
        if duty.kind == "undo" and duty.source:
            source = ledger.get(duty.source)
            ledger.standing.notes.append(
                f"{source.tool} (call {source.id}) was undone by {entry.tool}, because "
                f"{duty.cause} failed for good. Its result no longer holds. Tell the user."
            )
            return [source]
    return taken_back(rules, ledger, entry)


def taken_back(rules: Rulebook, ledger: Ledger, entry: Entry) -> list[Entry]:
    """The calls that a success undoes, going by its arguments."""
    for owed in rules.obligations.values():
        if owed.kind == "undo" and owed.met_by(entry.tool) and (link := owed.link):
            demands = [wanted for wanted in link.demands(entry.args) if wanted or not link.bind]
            sources = (next(link.sources(ledger, wanted), None) for wanted in demands)
            if found := [source for source in sources if source]:
                return found
    return []


def _failed(rules: Rulebook, ledger: Ledger, entry: Entry, final: bool) -> None:
    served = _served(rules, ledger, entry)
    for duty in served:
        duty.failures += 1
    if undo := next((duty for duty in served if duty.kind == "undo"), None):
        # A failed undo stays owed, and goes to a person. Only their refusal ends it.
        if entry.status == "rejected":
            ledger.standing.duties.remove(undo)
            ledger.touch(ledger.get(undo.source or 0)).kept = True
        else:
            undo.trouble = entry.reason or entry.status
        return
    repeatable = entry.tool in rules.tools and rules.tools[entry.tool].repeatable
    if (
        final
        or any(duty.failures >= FAILURES_IN_A_ROW for duty in served)
        or (not repeatable and keeps_failing(rules, ledger, entry.tool))
    ):
        for duty in served:
            ledger.standing.duties.remove(duty)
        _start_undos(rules, ledger, entry.tool, entry.parents, entry.first_turn)


def _start_undos(
    rules: Rulebook, ledger: Ledger, failed: str, parents: list[int], turn: int
) -> None:
    for owed in rules.triggered_by(failed, "undo"):
        tool = owed.link.source if owed.link else ""
        if tool in rules.upstream[failed]:
            calls = _ancestors(ledger, parents)
        else:
            calls = _last_of_turn(ledger, tool, turn)
        for call in calls:
            begun = any(d.kind == "undo" and d.source == call.seq for d in ledger.standing.duties)
            if call.tool == tool and call.status == "succeeded" and not (begun or call.kept):
                _open(ledger, owed, call).cause = failed


def _last_of_turn(ledger: Ledger, tool: str, turn: int) -> list[Entry]:
    """The tool's last call in a turn, if it had one."""
    if turn == ledger.standing.turn:
        return [entry for entry in ledger.this_turn() if entry.tool == tool][-1:]
    last = next((entry for entry in ledger.of(tool, COUNTED) if entry.first_turn <= turn), None)
    return [last] if last and turn in (last.first_turn, last.turn) else []


def _ancestors(ledger: Ledger, parents: list[int]) -> list[Entry]:
    """The calls that a call descends from: of each tool, those of the nearest generation.

    Going no further keeps an undo to this round of a flow that loops.
    """
    found: dict[int, Entry] = {}
    tools: set[str] = set()
    while parents:
        generation = [e for e in map(ledger.get, dict.fromkeys(parents)) if e.tool not in tools]
        found |= {entry.seq: entry for entry in generation}
        tools |= {entry.tool for entry in generation}
        parents = [seq for entry in generation for seq in _own_parents(ledger, entry)]
    return list(found.values())


def _own_parents(ledger: Ledger, entry: Entry) -> list[int]:
    """A call's parents, less those that have served another in its place since it was undone."""
    if entry.status != "undone":
        return entry.parents
    live = ledger.of(entry.tool, (*OPEN, "succeeded"))
    later = itertools.takewhile(lambda other: other.seq > entry.seq, live)
    taken = {seq for other in later for seq in other.parents}
    return [seq for seq in entry.parents if seq not in taken]


def _likely_parents(rules: Rulebook, ledger: Ledger, tool: str, seen: set[str]) -> list[int]:
    """What a call that was never made would have descended from."""
    parents: list[int] = []
    seen.add(tool)
    for need in rules.needs[tool]:
        if found := next(need.sources(ledger, {}), None):
            parents.append(found[1].seq)
        else:
            for source in set(need.tools) - seen:
                parents += _likely_parents(rules, ledger, source, seen)
    return parents
