"""`run` and `chat`: sending messages to a flow."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from toolrail.cli import options
from toolrail.cli.exits import ExitCode, report
from toolrail.cli.loading import load_flow
from toolrail.cli.progress import follow, summary, user_line
from toolrail.cli.terminal import Terminal, plain
from toolrail.errors import ToolrailError, UsageError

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
    context: options.CallerContext = None,
    db: options.Database = options.DEFAULT_DB,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """Send one message, and show each call as it happens."""
    terminal = Terminal.of(cli)
    caller = options.parse_context(context)
    if text == "-":
        with _readable_stdin():
            text = sys.stdin.read().strip()
    with open_agent(flow, model, db) as agent:
        events = agent.stream(text, thread=thread, context=caller, message_id=message_id)
        reply = follow(events, terminal.out)
    terminal.out.print(summary(reply), soft_wrap=True)
    terminal.json(dataclasses.asdict(reply))
    return ExitCode.of(reply.status)


def chat(
    cli: typer.Context,
    flow: options.FlowName,
    *,
    model: options.ModelOptions,
    thread: options.Thread = None,
    context: options.CallerContext = None,
    db: options.Database = options.DEFAULT_DB,
    verbose: options.Verbose = False,
) -> int:
    """Talk to a flow, one line a message."""
    from uuid import uuid4

    terminal = Terminal.of(cli)
    caller = options.parse_context(context)
    # Chosen here, so that the thread is known even if its first turn fails.
    thread = thread or uuid4().hex[:12]
    code = ExitCode.DONE
    with open_agent(flow, model, db) as agent:
        terminal.out.print(plain(f"Thread {thread}. Leave with /exit or Ctrl-D.", "dim"))
        for text in _messages(terminal):
            try:
                reply = follow(agent.stream(text, thread=thread, context=caller), terminal.out)
                code = ExitCode.of(reply.status)
            except ToolrailError as error:
                code = report(error, terminal)
    terminal.out.print(plain(f"To go on later, add: --thread {thread}", "dim"), soft_wrap=True)
    return code


def open_agent(flow: str, model: options.ModelOptions, db: str) -> "Agent":
    """Make the agent that a command line describes."""
    # The engine loads first, so that a user's email.py or queue.py can't stand in for its imports.
    from toolrail import Agent

    return Agent(load_flow(flow), model=model.build(), db=db)


def _messages(terminal: Terminal) -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It gives `input` editing and history.
    while True:
        terminal.out.print()
        try:
            with _readable_stdin():
                text = input("> " if typed else "").strip()
        except EOFError:
            return
        if text == "/exit":
            return
        if text:
            if not typed:
                terminal.out.print(user_line(text))
            yield text


@contextlib.contextmanager
def _readable_stdin() -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UsageError(f"Standard input is not {error.encoding} text. Convert it.") from error
