"""The compact node: builds the model's request, and keeps it within the context window."""

from toolrail.flows.agenda import Agenda
from toolrail.flows.offer import Offer
from toolrail.nodes import budget, prompt, summary, window
from toolrail.nodes.facts import gather_facts
from toolrail.nodes.run import Run
from toolrail.nodes.sizes import size

_KEPT = 0.3
"""The part of the room that stays in use after a fold. Rare, large steps keep caches warm."""


async def compact(run: Run) -> None:
    """Fold old messages if the request would not fit, then cut what is still too long."""
    if run.offer is None:
        raise RuntimeError("The compact node ran with no offer.")
    frame = prompt.frame(run, run.offer)
    overfull = window.total(run.session.window) > frame.room
    if overfull or summary.is_due(run):
        await _fold(run, run.offer, overfull)
        frame = prompt.frame(run, run.offer)
    _prepare(run, run.offer, frame)


async def fold_if_full(run: Run) -> None:
    """Keep the messages in view bounded while a sub-flow answers, and no request is built here."""
    if window.total(run.session.window) > budget.room(run):
        await _fold(run, Offer(agenda=Agenda()), True)


def pass_if_idle(run: Run) -> None:
    """Build the request and route straight to the model, if there is nothing to fold."""
    if run.offer is not None and not run.overflowed and not summary.is_due(run):
        frame = prompt.frame(run, run.offer)
        if window.total(run.session.window) <= frame.room:
            _prepare(run, run.offer, frame)


def _prepare(run: Run, terms: Offer, frame: prompt.Frame) -> None:
    shown = run.session.window
    if window.total(shown) > frame.room:
        shown = window.fitted(shown, frame.room, run.rules.spare_name(prompt.RECALL))
    run.request = prompt.request(run, terms, frame, shown)
    run.sent = frame.fixed + size(frame.memory), window.total(shown)
    run.route = "model"


async def _fold(run: Run, terms: Offer, overfull: bool) -> None:
    run.progress.shortened = True
    shares = budget.shares(run, prompt.frame(run, terms).fixed)
    room = shares.spare - shares.summary - (shares.facts if run.rules.has_facts else 0)
    room = min(room, budget.window_cap(run) or room)
    count = window.fold_point(run.session.window, int(room * _KEPT), room) if overfull else 0
    await summary.fold(run, count, shares.summary)
    await run.step(lambda: gather_facts(run))
