"""Writes calls, their results and the engine's notes to the log, always in a valid order."""

from typing import Any

from toolrail.flows.calls import Entry
from toolrail.models.exchange import Message
from toolrail.nodes.run import Run
from toolrail.store.records import Proposal
from toolrail.tools import render


def call_message(proposal: Proposal, extra: dict[str, Any] | None = None) -> Message:
    """One item of `tool_calls`. Its arguments are valid JSON, whatever the model wrote."""
    function = {"name": proposal.tool, "arguments": render(proposal.args)}
    call = {"id": proposal.id, "type": "function", "function": function}
    return call | {"extra": extra} if extra else call


def outcome_text(entry: Entry) -> str:
    """What the model is told about a call."""
    if entry.status in ("succeeded", "undone") or entry.result is not None:
        return render(entry.result)
    if entry.status == "pending":
        advice = "It has not run. You will be told the outcome; do not call it again."
        return render({"status": "pending", "id": entry.id, "note": f"{entry.reason} {advice}"})
    error = entry.reason or entry.status
    if entry.status == "unknown":
        error += " It may or may not have taken effect. A person will check; do not try again."
    return render({"error": error, "status": entry.status})


def note_outcome(run: Run, entry: Entry, how: str) -> None:
    """Tell the model how a call ended that it last saw waiting."""
    run.ledger.standing.notes.append(
        f"{entry.tool} (call {entry.id}) {how}. Its status is now {entry.status}: "
        f"{outcome_text(entry)}"
    )


def close_batch(run: Run) -> None:
    """Log the results of the calls in hand: the model's in call order, then the engine's."""
    batch, session = run.progress.batch, run.session
    for proposal in sorted(batch, key=lambda proposal: proposal.kind != "model"):
        entry = run.ledger.get(proposal.seq or 0)
        if proposal.kind == "approved":
            note_outcome(run, entry, "was approved")
            continue
        if proposal.kind == "engine":
            calls = [call_message(proposal)]
            session.append({"role": "assistant", "content": None, "tool_calls": calls})
        whole = entry.status in ("succeeded", "undone")
        result = {"role": "tool", "tool_call_id": proposal.id, "content": outcome_text(entry)}
        session.append(result, entry.seq if whole else None)
    batch.clear()
    notes = run.ledger.standing.notes
    for note in notes:
        session.append({"role": "system", "content": note})
        run.say(note)
    notes.clear()
