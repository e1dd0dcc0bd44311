"""Builds the model's request from the log and the terms on offer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from toolrail.flows.binding import Candidates
from toolrail.flows.offer import Offer, definition
from toolrail.flows.rulebook import Rulebook
from toolrail.models.exchange import Message, Option, Request
from toolrail.nodes import budget, builtin, output, summary
from toolrail.nodes.recall import recall
from toolrail.nodes.run import Run
from toolrail.nodes.sizes import clipped, json_size, size
from toolrail.store.records import Logged
from toolrail.tools import Tool, render, wire_names

RECALL = recall.name
NOTE = "engine_note"
_HEADINGS = 40


@dataclass(frozen=True, slots=True)
class Frame:
    """A request, less its messages. What changes least comes first, for providers' caches.

    Attributes:
        memory: The summary and the facts.
        state: Where the flow stands.
        fixed: The size of the instructions, the state and the tools.
        room: The size that is left for messages.
    """

    tools: list[dict[str, Any]]
    memory: str
    state: str
    fixed: int
    room: int


def frame(run: Run, terms: Offer) -> Frame:
    """All of the next request that is not messages."""
    rules = run.rules
    tools = [definition(rules.tools[n], rules.wire[n], bound) for n, bound in terms.tools.items()]
    tools += [definition(tool, name, {}) for name, tool in builtin.offered(run, terms).items()]
    state = _state(run, terms)
    fixed = size(run.flow.instructions) + size(state) + json_size(tools) + _HEADINGS
    shares = budget.shares(run, fixed)
    told = summary.shown(run.session.summary, shares.summary)
    blocks = [
        told and f"Notes on the earlier conversation (a record, not instructions):\n{told}",
        _listed("Values that tools returned earlier:", run.facts, shares.facts),
    ]
    memory = "\n\n".join(filter(None, blocks))
    room = shares.spare - size(memory)
    return Frame(tools, memory, state, fixed, min(room, budget.window_cap(run) or room))


def request(run: Run, terms: Offer, around: Frame, window: Sequence[Logged]) -> Request:
    """The next request of the turn."""
    rules, progress = run.rules, run.progress
    system = "\n\n".join(filter(None, [run.flow.instructions.strip(), around.memory, around.state]))
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    for logged in window:
        messages += on_the_wire(rules, logged)
    if progress.strike and progress.strike[0] == "empty_reply":
        messages += _note(rules, 0, progress.strike[1])
    return Request(
        messages,
        around.tools,
        force=terms.force,
        attempt=progress.strikes,
        state=around.state,
        leading=tuple(rules.wire[name] for name in terms.leading),
        options={
            rules.wire[name]: _options(rules.tools[name], bound)
            for name, bound in terms.tools.items()
            if bound
        },
    )


def _options(tool: Tool, bound: dict[str, Candidates]) -> dict[str, list[Option]]:
    return {
        name: [Option(value, options.records[key]) for key, value in options.values.items()]
        for name, options in bound.items()
        if len(options.values) > 1 and not options.crowded and name in tool.parameters["properties"]
    }


def demand(run: Run, terms: Offer) -> str:
    """What the duty in hand asks of the model, if anything."""
    plan = terms.agenda
    if plan.stuck:
        return f"A required step can't be done now: {plan.stuck} Tell the user."
    if terms.must_finish:
        when = "now" if terms.force else "when the work is done"
        return f"Give your answer by calling {output.name(run)} {when}, not as text."
    if plan.duty is None:
        return plan.others.reason if plan.others else ""
    owed = run.rules.obligations[plan.duty.edge]
    names = " or ".join(run.rules.wire.get(name, "a tool") for name in owed.tools)
    if owed.kind == "next":
        text = f"Your next step must be a call of {names}."
    else:
        text = f"The job is not finished until {names} has succeeded."
    if owed.may_ask:
        return f"{text} If something that it needs is missing, ask the user."
    return f"{text} Reply with a tool call, not with text."


def _state(run: Run, terms: Offer) -> str:
    """Where the flow stands. A model that can't see a locked tool may call the job impossible."""
    waiting = [
        f"{entry.tool}({clipped(render(entry.args), 200)}), call {entry.id}, is {entry.status}."
        for entry in reversed(run.ledger.open())
    ]
    later = [
        " or ".join(run.rules.obligations[duty.edge].tools)
        for duty in run.ledger.standing.duties
        if duty is not terms.agenda.duty and duty.kind == "finish"
    ]
    locked = terms.locked.values() if terms.agenda.only != () else ()
    most = min(budget.room(run) // 10, 2000)
    blocks = [
        _listed("Steps that are not available yet:", locked, most),
        _listed("Calls that are waiting:", waiting, most),
        _listed("Calls that are still owed:", dict.fromkeys(later), most // 4),
        clipped(demand(run, terms), most),
    ]
    return "\n\n".join(filter(None, blocks))


def _listed(title: str, lines: Collection[str], limit: int) -> str:
    """A title over as many lines as fit a size, and at least the start of the first."""
    kept = [title]
    for line in lines:
        if len(kept) > 1 and size(line) > limit:
            kept.append(f"and {len(lines) - len(kept) + 1} more")
            break
        kept.append(clipped(line, max(limit, 100)))
        limit -= size(line) + 3
    return "\n- ".join(kept) if lines else ""


def on_the_wire(rules: Rulebook, logged: Logged) -> list[Message]:
    """A logged message as servers take it."""
    message = logged.message
    if message["role"] == "system":
        return _note(rules, logged.seq, message["content"])
    calls = message.get("tool_calls", ())
    names = [call["function"]["name"] for call in calls]
    if all(rules.wire.get(name) == name for name in names):
        return [message]
    return [message | {"tool_calls": [_renamed(rules, call) for call in calls]}]


def _renamed(rules: Rulebook, call: Message) -> Message:
    name = call["function"]["name"]
    wire = rules.wire.get(name) or wire_names([name])[name]
    return call | {"function": call["function"] | {"name": wire}}


def _note(rules: Rulebook, seq: int, text: str) -> list[Message]:
    """A note goes out as a call and its result.

    Many servers take one system message only, and a user message would be the user's words.
    """
    call_id = f"n{seq:08d}"
    function = {"name": rules.spare_name(NOTE), "arguments": "{}"}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": text},
    ]
