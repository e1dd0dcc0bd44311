"""Conversations as another agent would have logged them."""

import json
from pathlib import Path


def user(text="Go on."):
    return [{"role": "user", "content": text}]


def answer(text="Done."):
    return [{"role": "assistant", "content": text}]


def did(tool, result="ok", /, **args):
    """One call and its result, or no result for `None`. Every call has the same id."""
    function = {"name": tool, "arguments": json.dumps(args)}
    call = {"id": "call_1", "type": "function", "function": function}
    text = result if isinstance(result, str) else json.dumps(result)
    returned = {"role": "tool", "tool_call_id": "call_1", "content": text}
    asked = {"role": "assistant", "content": None, "tool_calls": [call]}
    return [asked] if result is None else [asked, returned]


def together(*calls):
    """Calls of one reply."""
    asked = [call for first, _ in calls for call in first["tool_calls"]]
    return [{"role": "assistant", "content": None, "tool_calls": asked}, *(r for _, r in calls)]


def record(*steps, **fields):
    return {**fields, "messages": [message for step in steps for message in step]}


def save(*records, name="log.jsonl"):
    Path(name).write_text("".join(json.dumps(one) + "\n" for one in records))
    return name
