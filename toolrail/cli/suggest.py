"""`suggest`: edges proposed from recorded conversations."""

from typing import TYPE_CHECKING, Annotated

import typer

from toolrail.cli import options
from toolrail.cli.exits import ExitCode
from toolrail.cli.logfiles import LogReport, Logs
from toolrail.cli.terminal import Terminal, counted, plain

if TYPE_CHECKING:
    from toolrail.evals.suggest import Suggestion


def suggest(
    cli: typer.Context,
    logs: Logs,
    *,
    min_support: Annotated[
        int, typer.Option(help="The fewest conversations that an edge must rest on.", min=1)
    ] = 3,
    min_share: Annotated[
        float, typer.Option(help="How often an edge must hold: 1 is always.", min=0.5, max=1)
    ] = 1.0,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """Propose edges that recorded conversations keep to, as Python to paste."""
    from toolrail.evals.suggest import Miner

    terminal = Terminal.of(cli)
    miner = Miner(support=min_support, share=min_share)
    with LogReport(terminal) as report:
        for _, conversation in report.read(logs):
            miner.take(conversation)
        edges = miner.suggestions()
        terminal.out.print(plain(_python(edges, miner.conversations)), soft_wrap=True)
        listed = [
            {"edge": e.code, "held": e.held, "cases": e.cases, "conversations": e.conversations}
            for e in edges
        ]
        report.finish({"edges": listed, "conversations": miner.conversations})
    return ExitCode.ERROR if report.errors else ExitCode.DONE


def _python(edges: list["Suggestion"], conversations: int) -> str:
    read = counted(conversations, "conversation")
    if not edges:
        return f"# No edge holds in {read}. Try a lower --min-support or --min-share.\nedges = []"
    lines = [
        f"# From {read}. Logs show habits: keep only the edges that are rules.",
        f"from toolrail import {', '.join(sorted({edge.kind for edge in edges}))}",
        "",
        "edges = [",
    ]
    for edge in edges:
        cases = counted(edge.cases, "value" if edge.option else "call")
        support = f"{edge.held:,} of {cases}, in {counted(edge.conversations, 'conversation')}"
        lines += [f"    # {support}", f"    {edge.code},"]
    return "\n".join([*lines, "]"])
