"""Opens and closes duties. A step for each item has one duty a lane, which walks the items."""

import dataclasses

from toolrail.flows.calls import Entry
from toolrail.flows.ledger import Duty, Ledger
from toolrail.flows.rulebook import Obligation, Rulebook

MAX_ITEMS = 1000


def open_duty(ledger: Ledger, owed: Obligation, source: Entry | None = None) -> Duty:
    """Put a duty on top of the open ones."""
    standing = ledger.standing
    standing.last_duty += 1
    seq = source.seq if source else None
    duty = Duty(id=standing.last_duty, kind=owed.kind, edge=owed.key, source=seq)
    standing.duties.append(duty)
    return duty


def open_lanes(ledger: Ledger, owed: Obligation, source: Entry) -> None:
    """Open the first items of a result, the very first on top."""
    count = owed.link.count(source) if owed.link else 0
    if count > MAX_ITEMS:
        ledger.standing.broken = (
            f"{source.tool} returned {count:,} items, and {owed.edge} takes at most "
            f"{MAX_ITEMS:,}. Have it return fewer at a time."
        )
        return
    for item in reversed(range(min(count, owed.lanes))):
        duty = open_duty(ledger, owed, source)
        duty.item, duty.stride = item, owed.lanes


def close(rules: Rulebook, ledger: Ledger, duty: Duty) -> None:
    """End a duty. If its lane has another item, that one takes its place."""
    standing, link = ledger.standing, rules.obligations[duty.edge].link
    place = standing.duties.index(duty)
    del standing.duties[place]
    if link and duty.source and duty.stride and duty.item is not None:
        item = duty.item + duty.stride
        if item < link.count(ledger.get(duty.source)):
            standing.last_duty += 1
            following = {"id": standing.last_duty, "item": item, "failures": 0, "lacks": []}
            standing.duties.insert(place, dataclasses.replace(duty, **following))  # type: ignore[arg-type]


def stop(ledger: Ledger, source: int | None) -> list[Duty]:
    """Start no more items of a result, nor the step after them. Gives the lanes still at work."""
    working = {entry.duty for entry in ledger.open()}
    duties = ledger.standing.duties
    duties[:] = [d for d in duties if d.kind != "next" or d.source != source or d.id in working]
    left = [duty for duty in duties if duty.source == source and duty.item is not None]
    for duty in left:
        duty.stride = 0
    return left


def awaits_items(ledger: Ledger, duty: Duty) -> bool:
    """Whether a force is the step after a result's items, and some of those are unfinished."""
    if duty.kind != "next" or duty.item is not None or duty.source is None:
        return False
    return any(d.item is not None and d.source == duty.source for d in ledger.standing.duties)
