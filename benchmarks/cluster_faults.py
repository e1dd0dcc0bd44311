"""What counts as a fault in the cluster benchmark."""

import itertools
from collections import Counter

from cluster_shop import ORDER

FAULTS = ("lost", "doubled", "repeated_effects", "missing_effects", "out_of_order", "bad_streams")


def count_faults(sent: list[str], messages: list[dict], charged: list[str]) -> Counter:
    """Compare a thread's accepted orders with its transcript and with the gateway's record."""

    def orders(role: str) -> list[str]:
        texts = (m["content"] or "" for m in messages if m["role"] == role)
        return [found[0] for text in texts if (found := ORDER.search(text))]

    asked, answered, place = orders("user"), orders("assistant"), {o: n for n, o in enumerate(sent)}
    early = {
        first
        for sequence in (asked, answered, charged)
        for first, second in itertools.pairwise(sequence)
        if place[first] > place[second]
    }
    return Counter(
        lost=sum(order not in asked or order not in answered for order in sent),
        doubled=len(asked) - len(set(asked)),
        repeated_effects=len(charged) - len(set(charged)),
        missing_effects=len(set(sent) - set(charged)),
        out_of_order=len(early),
    )
