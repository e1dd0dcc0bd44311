"""Builds the model's request from the log and the terms on offer."""

from typing import Any

from toolrail.flows.offer import Offer, definition
from toolrail.flows.rulebook import Rulebook
from toolrail.models.exchange import Message, Request
from toolrail.nodes.run import Run
from toolrail.store.records import Logged
from toolrail.tools import wire_names

WITHDRAW = "user_withdrew"
NOTE = "engine_note"
_MOST_LINES = 20


def request(run: Run, terms: Offer) -> Request:
    """The next request of the turn."""
    rules, progress = run.rules, run.progress
    parts = [run.flow.instructions.strip(), _state(run, terms)]
    system = "\n\n".join(filter(None, parts))
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    for logged in run.session.window:
        messages += on_the_wire(rules, logged)
    if progress.strike and progress.strike[0] == "empty_reply":
        messages += _note(rules, 0, progress.strike[1])
    return Request(messages, tools(run, terms), force=terms.force, attempt=progress.strikes)


def tools(run: Run, terms: Offer) -> list[dict[str, Any]]:
    """The definitions of the tools on offer."""
    rules = run.rules
    offered = [definition(rules.tools[n], rules.wire[n], bound) for n, bound in terms.tools.items()]
    if terms.may_withdraw:
        function = {
            "name": rules.spare_name(WITHDRAW),
            "description": "Call this only if the user has said that they no longer want this.",
            "parameters": {"type": "object", "properties": {}},
        }
        offered.append({"type": "function", "function": function})
    return offered


def demand(run: Run, terms: Offer) -> str:
    """What the duty in hand asks of the model, if anything."""
    plan = terms.agenda
    if plan.stuck:
        return f"A required step can't be done now: {plan.stuck} Tell the user."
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
    sections = {
        "Steps that are not available yet:": list(terms.locked.values()),
        "Calls that wait for a person:": [
            f"{entry.tool} (call {entry.id}) is {entry.status}."
            for entry in reversed(run.ledger.open())
        ],
    }
    blocks = [
        "\n- ".join([title, *lines[:_MOST_LINES]]) for title, lines in sections.items() if lines
    ]
    return "\n\n".join(filter(None, [*blocks, demand(run, terms)]))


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
