"""`check`: a flow's mistakes and weak spots, found without a model or a database."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from toolrail.cli import options
from toolrail.cli.exits import ExitCode
from toolrail.cli.loading import load_flow
from toolrail.cli.terminal import Hanging, Terminal, counted, excerpt, plain, table

if TYPE_CHECKING:
    from toolrail.flows.flow import Flow


def check(
    cli: typer.Context,
    flow: options.FlowName,
    *,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning.")] = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """List a flow's rules, its mistakes, and what in it confuses models."""
    terminal = Terminal.of(cli)
    loaded = load_flow(flow)
    warnings = loaded.warnings()
    _describe(loaded, terminal.out)
    for warning in warnings:
        terminal.out.print(Hanging(Text("!", "bold yellow"), plain(warning, "yellow")))
    verdict = f"No mistakes, {counted(len(warnings), 'warning')}."
    terminal.out.print(Text(verdict, "yellow" if warnings else "green"))
    terminal.json(
        {
            "flow": loaded.name,
            "tools": [
                {
                    "name": name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                    "safe": tool.safe,
                }
                for name, tool in loaded.tools.items()
            ],
            "edges": [str(edge) for edge in loaded.edges],
            "guards": [str(guard) for guard in loaded.guards],
            "warnings": warnings,
        }
    )
    return ExitCode.ERROR if strict and warnings else ExitCode.DONE


def _describe(flow: "Flow", console: Console) -> None:
    console.print(plain(f"Flow {flow.name}", "bold"), end="\n\n")
    tools = table("Tool", "Kind", "Description")
    for name, tool in flow.tools.items():
        kind = Text("safe", "green") if tool.safe else Text("side effect", "yellow")
        tools.add_row(plain(name, "cyan"), kind, excerpt(tool.description, 120))
    console.print(tools)
    for heading, rules in (("Edges", flow.edges), ("Guards", flow.guards)):
        if rules:
            console.print(Text(f"\n{heading}", "bold dim"))
        for rule in rules:
            console.print(Padding.indent(plain(str(rule)), 2))
    console.print()
