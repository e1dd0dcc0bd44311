"""One customer's visit, with a scripted model and a shop that is thrown away afterwards."""

import contextlib
import tempfile

import desk_store
from desk import desk

from toolrail import Agent
from toolrail.testing import ScriptedModel, call

ANNA = {"customer": {"id": "anna"}}
SCRIPT = [
    call("classify", topic="refund"),
    "Which order would you like to return?",
    call("refund", order_id="K1"),
    "The jacket is refunded: 180 EUR.",
    call("hand_back"),
    call("classify", topic="exchange"),
    call("sizes_in_stock", order_id="K2"),
    call("exchange", order_id="K2", size="M"),
    "Socks in size M are on their way.",
]


def show(event):
    if event.type == "result":
        made = event.call
        print(f"    [{made.flow or 'desk'}] {made.tool} {made.args}: {made.status}")
    elif event.type == "reply" and event.reply.text:
        print("Desk:", event.reply.text)


def main():
    with ScriptedModel(SCRIPT) as model, Agent(desk, model, on_event=show) as agent:
        for text in ("I'd like my money back.", "The jacket.", "And can I have the socks in M?"):
            print("Anna:", text)
            for waiting in agent.run(text, thread="anna", context=ANNA).pending:
                print("A supervisor approves.")
                agent.approve(waiting.id, by="supervisor")
    print("The ledger:", *desk_store.ledger(), sep="\n    ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
