"""`pending`, `approve`, `reject`, `resolve` and `deliver`: the calls that wait."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from toolrail.cli import options
from toolrail.cli.exits import ExitCode
from toolrail.cli.recovery import carry_on
from toolrail.cli.terminal import Terminal, plain
from toolrail.cli.waiting import Commands, offer
from toolrail.errors import UsageError

if TYPE_CHECKING:
    from toolrail import Agent, Reply

CallId = Annotated[str, typer.Argument(metavar="ID", help="A call that `pending` lists.")]


def pending(
    cli: typer.Context,
    thread: Annotated[
        str | None, typer.Argument(metavar="[THREAD]", help="Default: every thread.")
    ] = None,
    *,
    db: options.Database = options.DEFAULT_DB,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """List the approvals, unknown outcomes and awaited results."""
    from toolrail.store.archive import Archive

    terminal = Terminal.of(cli)
    with Archive(db) as archive:
        calls = archive.pending(thread)
        flows = {name: archive.flow_of(name) for name in {call.thread for call in calls}}
    for call in calls:
        terminal.out.print(plain(f"Thread {call.thread}, flow {flows[call.thread]}", "dim"))
        offer(call, Commands("FLOW", db), terminal.out)
        terminal.out.print()
    footer = "For FLOW, name the flow's file, as in trip.py." if calls else "Nothing is waiting."
    terminal.out.print(plain(footer, "dim"))
    terminal.json({"pending": [dataclasses.asdict(call) for call in calls]})
    return ExitCode.DONE


def approve(
    cli: typer.Context,
    flow: options.FlowName,
    call_id: CallId,
    *,
    args: Annotated[str | None, typer.Option(help="Arguments to change, as a JSON object.")] = None,
    by: options.By = None,
    model: options.ModelOptions,
    context: options.CallerContext = None,
    db: options.Database = options.DEFAULT_DB,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """Let a pending call run, and continue its turn."""
    edit, caller = options.parse_object(args, "--args"), options.parse_context(context)
    return _decide(
        cli,
        Commands(flow, db, model),
        call_id,
        lambda agent: agent.approve(call_id, args=edit, by=options.decider(by), context=caller),
    )


def reject(
    cli: typer.Context,
    flow: options.FlowName,
    call_id: CallId,
    *,
    reason: Annotated[str | None, typer.Option(help="Why. The model reads it.")] = None,
    by: options.By = None,
    model: options.ModelOptions,
    context: options.CallerContext = None,
    db: options.Database = options.DEFAULT_DB,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """Turn a pending call down, run the undos that follow, and continue its turn."""
    caller = options.parse_context(context)
    return _decide(
        cli,
        Commands(flow, db, model),
        call_id,
        lambda agent: agent.reject(call_id, reason=reason, by=options.decider(by), context=caller),
    )


def resolve(
    cli: typer.Context,
    flow: options.FlowName,
    call_id: CallId,
    *,
    happened: Annotated[bool, typer.Option("--happened", help="The call took effect.")] = False,
    not_happened: Annotated[bool, typer.Option("--not-happened", help="It had none.")] = False,
    result: Annotated[
        str | None, typer.Option(help="What the tool would have returned, as JSON.")
    ] = None,
    by: options.By = None,
    model: options.ModelOptions,
    context: options.CallerContext = None,
    db: options.Database = options.DEFAULT_DB,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """Say what became of a call whose outcome is unknown, and continue its turn."""
    # Two flags rather than one switch, where the last of both would win unnoticed.
    if happened == not_happened:
        raise UsageError("Say whether the call took effect, with --happened or --not-happened.")
    if not_happened and result is not None:
        raise UsageError("A call that did not happen has no result. Leave out --result.")
    value, caller = options.parse_json(result, "--result"), options.parse_context(context)
    return _decide(
        cli,
        Commands(flow, db, model),
        call_id,
        lambda agent: agent.resolve(
            call_id, happened=happened, result=value, by=options.decider(by), context=caller
        ),
    )


def deliver(
    cli: typer.Context,
    flow: options.FlowName,
    call_id: CallId,
    *,
    result: Annotated[str | None, typer.Option(help="The result, as JSON.")] = None,
    error: Annotated[str | None, typer.Option(help="Why the work failed instead.")] = None,
    by: options.By = None,
    model: options.ModelOptions,
    context: options.CallerContext = None,
    db: options.Database = options.DEFAULT_DB,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """Bring the result that a call waits for, and continue its turn."""
    if (result is None) == (error is None):
        raise UsageError("Give the outcome, with either --result or --error.")
    value, caller = options.parse_json(result, "--result"), options.parse_context(context)
    return _decide(
        cli,
        Commands(flow, db, model),
        call_id,
        lambda agent: agent.deliver(
            call_id, value, error=error, by=options.decider(by), context=caller
        ),
    )


def _decide(
    cli: typer.Context, commands: Commands, call_id: str, decision: Callable[["Agent"], "Reply"]
) -> int:
    from toolrail.store.archive import Archive

    with Archive(commands.db) as archive:
        thread, _ = archive.locate(call_id)
    return carry_on(Terminal.of(cli), commands, thread, decision)
