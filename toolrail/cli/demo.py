"""`demo`: a trip booked through the real engine, with or without a model."""

import dataclasses
import datetime
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from toolrail.cli import options
from toolrail.cli.exits import ExitCode
from toolrail.cli.progress import follow, summary, user_line
from toolrail.cli.terminal import Terminal, plain, table
from toolrail.errors import UsageError

if TYPE_CHECKING:
    from toolrail.demo.inventory import Inventory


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
    """Book a flight and a hotel. With no model set, replies are scripted."""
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
    from toolrail.demo.script import request_for, scripted_model
    from toolrail.demo.trip import trip_flow

    day = datetime.date.today() + datetime.timedelta(days=30)
    inventory = Inventory(day)
    terminal.out.print(user_line(request_for(day)))
    terminal.out.print()
    with tempfile.TemporaryDirectory(prefix="toolrail-demo-") as folder:
        db = db or str(Path(folder, "demo.db"))
        with Agent(trip_flow(inventory), model=live or scripted_model(day), db=db) as agent:
            reply = follow(agent.stream(request_for(day)), terminal.out)
    terminal.out.print(summary(reply), soft_wrap=True)
    _print_orders(inventory, terminal.out)
    if not live:
        _print_next_steps(terminal.out)
    orders = [order.model_dump(mode="json") for order in inventory.orders.values()]
    terminal.json({**dataclasses.asdict(reply), "scripted": not live, "orders": orders})
    return ExitCode.of(reply.status)


def _print_orders(inventory: "Inventory", console: Console) -> None:
    orders = table("Order", "Flight", "Hotel", "Total")
    for order in inventory.orders.values():
        orders.add_row(
            Text(order.order_id, "cyan"),
            f"{order.flight_no} to {order.destination}, {order.date}",
            f"{order.hotel}, {order.nights} nights" if order.hotel else "none",
            f"{order.total_eur} EUR",
        )
    console.print(Text("\nWhat the inventory now holds", "bold"))
    console.print(orders if inventory.orders else "No orders.")


def _print_next_steps(console: Console) -> None:
    console.print(Text("\nTo use a real model, name it", "bold"))
    for line in (
        "OPENAI_API_KEY=... toolrail demo --model openai:gpt-4o-mini",
        "toolrail demo --model ollama:qwen3",
        "toolrail demo --model NAME --base-url http://localhost:8000/v1",
    ):
        console.print(Text(f"  {line}", "cyan"), soft_wrap=True)
