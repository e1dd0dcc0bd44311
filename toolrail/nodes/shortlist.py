"""Narrows a large offer to the tools that matter to the turn, and lets the model find others."""

from collections import defaultdict
from typing import Any

from toolrail.flows.locks import lock, towards
from toolrail.flows.offer import Offer
from toolrail.nodes.run import Run
from toolrail.nodes.sizes import clipped
from toolrail.tools import tool

_MESSAGES = 4
_FADING = 0.4
"""How much less each earlier message counts. "Yes, do that" says nothing by itself."""
_CHARACTERS = 4000
_FOUND = 5


@tool(read_only=True)
def find_tools(query: str) -> None:
    """Find more tools, when none of those on offer fits. You can then call what it finds.

    Args:
        query: What the tool should do, in the language that these tools are described in.
    """


def shortlist(run: Run, terms: Offer) -> None:
    """Cut an offer down to the flow's `max_tools`."""
    most = run.flow.max_tools
    if len(terms.tools) + len(terms.locked) <= most:
        return
    scores = _scores(run)
    ranked = sorted(run.rules.tools, key=lambda name: -scores[name])
    terms.locked = {name: terms.locked[name] for name in ranked if name in terms.locked}
    # A locked tool that fits the request gives its place to the steps that unlock it.
    duty = terms.agenda.duty
    wanted = [*(run.rules.obligations[duty.edge].tools if duty else ()), *_in_use(run), *ranked]
    chosen: set[str] = set()
    for name in wanted:
        steps = towards(run.rules, run.ledger, (name,)) if name in terms.locked else [name]
        chosen.update([step for step in steps if step in terms.tools][: most - len(chosen)])
        if len(chosen) == most:
            break
    terms.hidden = len(terms.tools) - len(chosen)
    terms.tools = {name: bound for name, bound in terms.tools.items() if name in chosen}


def _scores(run: Run) -> dict[str, float]:
    """From the turn's message and those before it, so the list holds still within a turn."""
    said = [
        logged.message["content"]
        for logged in reversed(run.session.window)
        if logged.seq <= run.turn.message
        if logged.message["role"] in ("user", "assistant") and logged.message["content"]
    ]
    total: dict[str, float] = defaultdict(float)
    for age, text in enumerate(said[:_MESSAGES]):
        scores = run.rules.relevance.scores(text[:_CHARACTERS] + " " + text[-_CHARACTERS:])
        best = max(scores.values(), default=1.0)
        for name, score in scores.items():
            # A long earlier message must not outweigh a short new one.
            total[name] += score / best * _FADING**age
    return total


def _in_use(run: Run) -> list[str]:
    """What this turn has found or called, the latest first, for at most half of the places."""
    finder = run.rules.spare_name(find_tools.name)
    names: list[str | None] = []
    for entry in map(run.ledger.get, reversed(run.turn.calls)):
        if entry.tool == finder:
            names += [run.rules.resolve(found["name"]) for found in entry.result or ()]
        else:
            names.append(run.rules.resolve(entry.tool))
    return list(dict.fromkeys(filter(None, names)))[: (run.flow.max_tools + 1) // 2]


def find(run: Run, query: str) -> list[dict[str, Any]]:
    """Answer a call of `find_tools`."""
    rules = run.rules
    scores = rules.relevance.scores(query[:_CHARACTERS])
    found = []
    for name in sorted(scores, key=lambda name: -scores[name])[:_FOUND]:
        about = {"name": rules.wire[name], "does": clipped(rules.tools[name].description, 200)}
        locked = lock(rules, run.ledger, name)
        found.append(about | {"locked": locked.reason} if locked else about)
    return found
