"""Compares a batch's results with the answers in tickets.csv: python score_tickets.py."""

import csv
import json
from collections import Counter
from pathlib import Path

HERE = Path(__file__).parent
FIELDS = ("customer", "order", "topic")


def answers():
    with (HERE / "tickets.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["id"]: row for row in csv.DictReader(file)}


def score(results):
    """Count the rows that have a result, and those that are right, whatever their case."""
    wanted, counts = answers(), Counter()
    for line in results.read_bytes().splitlines():
        result = json.loads(line)
        counts["rows"] += 1
        if found := result["output"]:
            given = {name: "" if found[name] is None else str(found[name]) for name in FIELDS}
            right = [n for n in FIELDS if given[n].lower() == wanted[result["id"]][n].lower()]
            counts.update(["valid", *right])
            counts["all fields"] += len(right) == len(FIELDS)
    return dict(counts)


if __name__ == "__main__":
    print(score(HERE / "tickets.results.jsonl"))
