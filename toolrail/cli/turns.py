"""`run` and `chat`: sending messages to a flow."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from toolrail.cli import options
from toolrail.cli.asking import Desk, read, readable_stdin
from toolrail.cli.exits import ExitCode, report
from toolrail.cli.loading import load_flow
from toolrail.cli.progress import follow, user_line
from toolrail.cli.terminal import Terminal, plain
from toolrail.cli.waiting import Commands, offer, sign_off
from toolrail.errors import ToolrailError

if TYPE_CHECKING:
    from toolrail import Agent


def run(
    cli: typer.Context,
    flow: options.FlowName,
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="The message, or - to read standard input.")
    ],
    *,
    model: options.ModelOptions,
    thread: options.Thread = None,
    message_id: Annotated[
        str | None, typer.Option(help="Sent again, it gets the first reply and runs nothing.")
    ] = None,
    if_busy: Annotated[
        Literal["wait", "refuse"], typer.Option(help="When the thread is in another turn.")
    ] = "wait",
    context: options.CallerContext = None,
    db: options.Database = options.DEFAULT_DB,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """Send one message, and show each call as it happens."""
    terminal = Terminal.of(cli)
    caller = options.parse_context(context)
    if text == "-":
        with readable_stdin():
            text = sys.stdin.read().strip()
    with open_agent(flow, model, db) as agent:
        events = agent.stream(
            text, thread=thread, context=caller, message_id=message_id, if_busy=if_busy
        )
        reply = follow(events, terminal.out)
    sign_off(reply, Commands(flow, db, model), terminal.out)
    terminal.json(dataclasses.asdict(reply))
    return ExitCode.of(reply.status)


def chat(
    cli: typer.Context,
    flow: options.FlowName,
    *,
    model: options.ModelOptions,
    thread: options.Thread = None,
    by: options.By = None,
    context: options.CallerContext = None,
    db: options.Database = options.DEFAULT_DB,
    verbose: options.Verbose = False,
) -> int:
    """Talk to a flow, one line a message, and decide its approvals in place."""
    from uuid import uuid4

    terminal = Terminal.of(cli)
    caller = options.parse_context(context)
    # Chosen here, so that the thread is known even if its first turn fails.
    thread = thread or uuid4().hex[:12]
    code = ExitCode.DONE
    with open_agent(flow, model, db) as agent:
        terminal.out.print(plain(f"Thread {thread}. Leave with /exit or Ctrl-D.", "dim"))
        desk = Desk(agent, thread, terminal, by=options.decider(by), context=caller)
        # Piped lines were written before the call was seen, so they never decide one.
        typed = sys.stdin.isatty()
        if typed:
            with contextlib.suppress(ImportError):
                importlib.import_module("readline")  # It gives `input` editing and history.
            code = desk.ask() or code
        for text in _messages(terminal, typed=typed):
            try:
                if text != "/pending":
                    reply = follow(agent.stream(text, thread=thread, context=caller), terminal.out)
                    code = ExitCode.of(reply.status)
                elif not desk.waiting():
                    terminal.out.print(plain("Nothing is waiting.", "dim"))
                if typed and (decided := desk.ask(again=text == "/pending")) is not None:
                    code = decided
            except ToolrailError as error:
                code = report(error, terminal)
        for call in desk.waiting():
            offer(call, Commands(flow, db, model), terminal.out)
    terminal.out.print(plain(f"To go on later, add: --thread {thread}", "dim"), soft_wrap=True)
    return code


def open_agent(flow: str, model: options.ModelOptions, db: str) -> "Agent":
    """Make the agent that a command line describes."""
    # The engine loads first, so that a user's email.py or queue.py can't stand in for its imports.
    from toolrail import Agent

    return Agent(load_flow(flow), model=model.build(), db=db, **model.for_agent())


def _messages(terminal: Terminal, *, typed: bool) -> Iterator[str]:
    while True:
        terminal.out.print()
        try:
            text = read("> " if typed else "")
        except EOFError:
            return
        if text == "/exit":
            return
        if text:
            if not typed:
                terminal.out.print(user_line(text))
            yield text
