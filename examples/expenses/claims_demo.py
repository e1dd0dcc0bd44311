"""One claim from start to end, with a scripted model and books that are thrown away afterwards."""

import contextlib
import tempfile

import expense_books as books
import manager
from claims import claims

from toolrail import Agent
from toolrail.testing import ScriptedModel, call

MESSAGE = "For the trade fair: a taxi for 32.50, dinner for 55 and a hotel night for 140."
RECEIPTS = [("taxi", 32.5), ("meal", 55), ("hotel", 140)]
LINES = [{"category": category, "eur": eur} for category, eur in RECEIPTS]
FILING = call("open_claim", purpose="Trade fair", lines=LINES)


def show(event):
    if event.type == "result":
        print(f"    {event.call.tool}: {event.call.status} {event.call.result or ''}")


def main():
    print("Employee:", MESSAGE)
    with ScriptedModel(FILING) as model, Agent(claims, model, on_event=show) as agent:
        print("Status:", agent.run(MESSAGE, context={"employee": "E7"}).status)

    print("Days later, with a new agent, the manager accepts claim 1:")
    manager.main([])
    outcome = call("final_result", claim_id=1, status="paid", paid_eur=212.5)
    with ScriptedModel(outcome) as model, Agent(claims, model, on_event=show) as agent:
        print(repr(manager.decide(agent, 1).output))
    print("The books:", books.statement())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
