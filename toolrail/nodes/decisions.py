"""What people, deadlines and withdrawals settle, outside the model's own calls."""

from collections.abc import Mapping
from typing import Any

from toolrail.errors import AlreadyDecidedError, ToolrailError, UsageError
from toolrail.flows import duties
from toolrail.flows.calls import Entry, canonical
from toolrail.nodes.contexts import storable
from toolrail.nodes.run import Run, now
from toolrail.nodes.transcript import note_outcome
from toolrail.nodes.turns import reopen
from toolrail.store.records import Proposal
from toolrail.tools import ArgumentError, judge, to_json

Objection = ToolrailError | None
"""Why a decision can't be taken. It is returned, so that the thread's own due work still runs."""


def approve(run: Run, entry: Entry, args: Mapping[str, Any] | None, by: str | None) -> Objection:
    """Record an approval. The guard node judges the call again, and it then runs."""
    edited = entry.args | to_json(dict(args or {}))
    if args and (tool := run.rules.tools.get(entry.tool)):
        try:
            edited = tool.validate(edited)
        except ArgumentError as error:
            return UsageError(f"Call {entry.id} was not approved, as the edit is wrong. {error}")
    if entry.decision == "approved" and canonical(edited) == canonical(entry.args):
        return None
    if entry.status != "pending" or entry.decision:
        return _objection(entry, "approved")
    if canonical(edited) != canonical(entry.args):
        run.ledger.standing.notes.append(
            f"A person changed the arguments of {entry.tool} (call {entry.id}) to "
            f"{canonical(edited)}."
        )
    entry.args, entry.decision = edited, "approved"
    _decided(run, entry, by)
    run.progress.batch.append(Proposal(id=entry.id, tool=entry.tool, kind="approved"))
    return None


def reject(run: Run, entry: Entry, reason: str | None, by: str | None) -> Objection:
    """Record a rejection, which is a failure for good."""
    if entry.decision == "rejected":
        return None
    if entry.status != "pending" or entry.decision:
        return _objection(entry, "rejected")
    entry.decision, entry.reason = "rejected", reason or "A person rejected the call."
    _decided(run, entry, by)
    duties.settle(run.rules, run.ledger, entry, "rejected")
    _tell(run, entry, "was rejected by a person")
    return None


def resolve(run: Run, entry: Entry, happened: bool, result: Any, by: str | None) -> Objection:
    """Record what became of a call whose outcome was unknown, or that an undo was done by hand."""
    if entry.decision == ("happened" if happened else "did not happen"):
        return None
    undos = [duty.id for duty in run.ledger.standing.duties if duty.kind == "undo"]
    by_hand = happened and entry.needs_person and entry.duty in undos
    if entry.status != "unknown" and not by_hand:
        return _objection(entry, "resolved")
    if happened:
        tool = run.rules.tools.get(entry.tool)
        result = judge(tool, result).result if tool and result is not None else to_json(result)
        if lacking := _unbindable(run, entry, result):
            return UsageError(
                f"Call {entry.id} was not resolved: the next step takes {lacking} from the result "
                f"of {entry.tool}. Give the result that the call really had."
            )
    entry.decision = "happened" if happened else "did not happen"
    _decided(run, entry, by)
    conclude(run, entry, happened, result, "was checked by a person")
    return None


def _unbindable(run: Run, entry: Entry, result: Any) -> str:
    """The paths that a forced next step would miss, which would make it fail for good."""
    trial = Entry(id=entry.id, tool=entry.tool, status="succeeded", result=result)
    forces = run.rules.triggered_by(entry.tool, "next")
    certain = (owed.link for owed in forces if getattr(owed.edge, "when", None) is None)
    lacking = [link for link in certain if link and link.choices(trial) is None]
    return ", ".join(path for link in lacking for path in link.bind.values())


def conclude(run: Run, entry: Entry, happened: bool, result: Any, how: str) -> None:
    """Settle an unknown outcome. A late success counts as this turn's, so it isn't repeated."""
    entry.ended_at = now()
    if happened:
        entry.result, entry.reason = result, None
        entry.move_to(run.turn.number)
    else:
        entry.result, entry.reason = None, "The call was interrupted, and had no effect."
    duties.settle(run.rules, run.ledger, entry, "succeeded" if happened else "failed")
    _tell(run, entry, how)


def expire(run: Run, entry: Entry) -> None:
    """End an approval that nobody decided in time."""
    entry.reason = "Nobody approved the call in time."
    # An interrupted turn has calls of its own to finish, for its own caller.
    if run.turn.status != "running":
        _act_for(run, entry)
    duties.settle(run.rules, run.ledger, entry, "expired")
    _tell(run, entry, "was not decided in time")


def give_up(run: Run) -> None:
    """Abandon the open duties, with their calls that wait for approval or have yet to start.

    An undo stays owed, and so does a duty whose call may have happened.
    """
    rules, ledger = run.rules, run.ledger
    run.abandoning = False
    for proposal in run.progress.batch:
        if proposal.kind == "model" and proposal.seq is None:
            proposal.problem = ["abandoned", "The turn was abandoned before this call started."]
    for duty in [duty for duty in reversed(ledger.standing.duties) if duty.kind != "undo"]:
        owed = rules.obligations[duty.edge]
        for entry in ledger.open():
            mine = entry.duty == duty.id or (duty.kind == "finish" and owed.met_by(entry.tool))
            if mine and entry.status == "pending" and entry.decision is None:
                entry.reason = "The step was abandoned."
                duties.settle(rules, ledger, entry, "rejected")
                run.report(entry)
        if duty in ledger.standing.duties and not duties.is_suspended(rules, ledger, duty):
            duties.abandon(rules, ledger, duty)
        if duty not in ledger.standing.duties:
            ledger.standing.notes.append(f"A person gave up what {owed.edge} asked for.")


def _decided(run: Run, entry: Entry, by: str | None) -> None:
    entry.decided_by, entry.decided_at, entry.expires_at = by, now(), None
    run.ledger.touch(entry)
    _act_for(run, entry)
    reopen(run)


def _act_for(run: Run, entry: Entry) -> None:
    """What follows is done for whoever made the call, not for the latest speaker."""
    run.restore_context(entry.context, entry.id)
    run.progress.context = storable(run.ledger.context)


def _tell(run: Run, entry: Entry, how: str) -> None:
    run.report(entry)
    if not any(proposal.seq == entry.seq for proposal in run.progress.batch):
        note_outcome(run, entry, how)


def _objection(entry: Entry, wish: str) -> ToolrailError:
    start = f"Call {entry.id} ({entry.tool}) can't be {wish}:"
    if entry.status == "unknown":
        return UsageError(f"{start} its outcome is unknown. Find out, then use resolve.")
    if entry.needs_person:
        return UsageError(f"{start} it waits for an approval. Use approve or reject.")
    who = f" by {entry.decided_by}" if entry.decided_by else ""
    earlier = f" It was already decided{who}: {entry.decision}." if entry.decision else ""
    return AlreadyDecidedError(f"{start} its status is {entry.status}.{earlier}")
