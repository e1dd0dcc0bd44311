"""`demo`: a trip booked through the real engine, with or without a model."""

import contextlib
import dataclasses
import datetime
import functools
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from toolrail.cli import options
from toolrail.cli.asking import choose
from toolrail.cli.exits import ExitCode
from toolrail.cli.progress import follow, summary, user_line, watch
from toolrail.cli.terminal import Terminal, plain, table
from toolrail.cli.waiting import present
from toolrail.errors import UsageError

if TYPE_CHECKING:
    from toolrail import Agent, Call, Reply
    from toolrail.demo.inventory import Inventory

_BUDGET_EUR = 1000


def demo(
    cli: typer.Context,
    *,
    model: options.ModelOptions,
    db: Annotated[
        str | None, typer.Option(help="Keep the thread in this database. Default: a temporary one.")
    ] = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """Book a trip, with an approval and an undo. With no model set, replies are scripted."""
    terminal = Terminal.of(cli)
    if model.base_url and not model.model:
        raise UsageError("A base URL is set but no model. Add --model NAME for that server.")
    live = model.build() if model.model else None
    if live:
        terminal.out.print(plain(f"Live demo on {model.model}.\n", "bold"))
    else:
        terminal.out.print(Text("This demo is scripted, because no model is set.", "bold"))
        terminal.out.print(Text("The script makes two mistakes. The engine is real.\n", "dim"))

    from toolrail import Agent
    from toolrail.demo.inventory import Inventory
    from toolrail.demo.script import requests_for, scripted_model
    from toolrail.demo.trip import trip_flow

    day = datetime.date.today() + datetime.timedelta(days=30)
    inventory = Inventory(day)
    texts = requests_for(day)[: 1 if live else None]
    with tempfile.TemporaryDirectory(prefix="toolrail-demo-") as folder:
        db = db or str(Path(folder, "demo.db"))
        settings = model.for_agent()
        with Agent(
            trip_flow(inventory), model=live or scripted_model(day), db=db, **settings
        ) as agent:
            replies = [_book(agent, text, terminal) for text in texts]
    _print_orders(inventory, terminal.out)
    if not live:
        _print_next_steps(terminal.out)
    orders = [order.model_dump(mode="json") for order in inventory.orders.values()]
    trips = [dataclasses.asdict(reply) for reply in replies]
    terminal.json({**trips[0], "later": trips[1:], "scripted": not live, "orders": orders})
    return max(ExitCode.of(reply.status) for reply in replies)


def _book(agent: "Agent", text: str, terminal: Terminal) -> "Reply":
    console = terminal.out
    console.print(user_line(text))
    console.print()
    reply = follow(agent.stream(text), console)
    # Once only: a model that books again after a rejection can't keep the demo going.
    if reply.reason == "approval":
        call = reply.pending[0]
        present(call, console)
        approved, by = _decide(call, terminal)
        console.print()
        decision = functools.partial(agent.approve if approved else agent.reject, call.id, by=by)
        reply = watch(agent, reply.thread, decision, console)
    console.print(summary(reply), soft_wrap=True, end="\n\n")
    return reply


def _decide(call: "Call", terminal: Terminal) -> tuple[bool, str]:
    """Whether the charge is approved, and by whom."""
    within = call.args.get("amount_eur", 0) <= _BUDGET_EUR
    budget = f"{'within' if within else 'over'} the budget of {_BUDGET_EUR} EUR"
    if sys.stdin.isatty() and terminal.out.file.isatty() and not terminal.as_json:
        terminal.out.print(f"It is {budget}. You decide; rejecting it undoes the bookings.")
        with contextlib.suppress(EOFError):
            answer = choose("approve", "reject", default="approve" if within else "reject")
            return answer == "approve", options.decider(None)
    verb = "approves" if within else "rejects"
    terminal.out.print(f"With nobody to ask, the demo {verb} it: it is {budget}.")
    return within, "the demo"


def _print_orders(inventory: "Inventory", console: Console) -> None:
    orders = table("Order", "Flight", "Hotel", "Charged")
    for order in inventory.orders.values():
        orders.add_row(
            Text(order.order_id, "cyan"),
            f"{order.flight_no} to {order.destination}, "
            + ("cancelled" if order.cancelled else str(order.date)),
            f"{order.hotel}, {order.nights} nights" if order.hotel else "none",
            f"{order.charged_eur} EUR",
        )
    console.print(Text("What the inventory now holds", "bold"))
    console.print(orders if inventory.orders else "No orders.")


def _print_next_steps(console: Console) -> None:
    console.print(Text("\nTo use a real model, name it", "bold"))
    for line in (
        "OPENAI_API_KEY=... toolrail demo --model openai:gpt-4o-mini",
        "toolrail demo --model ollama:qwen3",
        "toolrail demo --model NAME --base-url http://localhost:8000/v1",
    ):
        console.print(Text(f"  {line}", "cyan"), soft_wrap=True)
