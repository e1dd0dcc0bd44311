"""The flow that the cluster runs, its payment gateway, and the model that drives it.

The gateway is a file for each thread, outside Postgres, to which every request is appended. It
does not merge requests that share a key, so a call that runs twice charges twice.
"""

import os
import re
import time
from pathlib import Path

from toolrail import Flow, ToolContext, ToolError, tool

ORDER = re.compile(r"order-\w+-\d+")
_GATEWAY_SECONDS = 0.02


def _append(thread: str, *words: str) -> None:
    with Path(os.environ["GATEWAY"], thread).open("a") as file:
        file.write(" ".join(words) + "\n")


def charges(folder: Path, thread: str) -> list[tuple[str, str]]:
    """The key and order of each charge that went through. One whose key was voided did not."""
    path, voided, found = folder / thread, set(), []
    for line in path.read_text().splitlines() if path.exists() else ():
        kind, key, order = line.split()
        if kind == "void":
            voided.add(key)
        elif key not in voided:
            found.append((key, order))
    return found


def _look_up(call, history) -> dict:
    """Void the key first, as a frozen worker may yet wake and send its request."""
    _append(call.thread, "void", call.idempotency_key, call.args["order"])
    if call.idempotency_key not in dict(charges(Path(os.environ["GATEWAY"]), call.thread)):
        raise ToolError("The gateway has no such charge.")
    return {"charged": call.args["order"]}


@tool(reconcile=_look_up)
def charge(order: str, ctx: ToolContext) -> dict:
    """Charge the customer for an order."""
    time.sleep(_GATEWAY_SECONDS)
    _append(ctx.thread, "charge", ctx.idempotency_key, order)
    time.sleep(_GATEWAY_SECONDS)
    return {"charged": order}


shop = Flow("shop", instructions="Charge each order once.", tools=[charge])


def next_step(messages: list[dict]) -> tuple[str, bool]:
    """The latest order, and whether the conversation shows it as charged."""
    texts = [message.get("content") or "" for message in messages]
    order = ORDER.search(next(t for t in reversed(texts) if t.startswith("Please pay")))[0]
    return order, any(re.search(rf'"charged": ?"{order}"', text) for text in texts)
