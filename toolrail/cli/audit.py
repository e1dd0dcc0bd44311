"""`audit`: a flow's rules tried on recorded conversations."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from toolrail.cli import options
from toolrail.cli.exits import ExitCode
from toolrail.cli.loading import load_flow
from toolrail.cli.logfiles import LogReport, Logs
from toolrail.cli.terminal import Terminal, counted, excerpt, plain, table

if TYPE_CHECKING:
    from toolrail.evals.audit import Audit
    from toolrail.evals.audit_replay import Finding


def audit(
    cli: typer.Context,
    flow: options.FlowName,
    logs: Logs,
    *,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE", help="A rule to leave out, as it prints. May be repeated."),
    ] = None,
    context: options.CallerContext = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """List the recorded calls that a flow would have refused or held. Nothing is run."""
    from toolrail.evals.audit import Audit

    terminal = Terminal.of(cli)
    totals = Audit(load_flow(flow), context=options.parse_context(context), ignore=ignore or ())
    with LogReport(terminal, "violations", "approvals") as report:
        for name, conversation in report.read(logs, totals.flow.name):
            found = totals.take(conversation)
            for one in found:
                item = {"conversation": name, "tool": one.tool, "rule": one.rule}
                report.add("approvals" if one.held else "violations", item | {"reason": one.reason})
            if found and not terminal.as_json:
                heading = excerpt(str(name), None, "bold")
                report.show(Text("\n").join([heading, *map(_described, found)]))
        _summarise(totals, report.errors, terminal.out)
        report.finish(
            {
                "rules": [dataclasses.asdict(total) for total in totals.rules],
                "never_fired": totals.never_fired,
                "conversations": totals.conversations,
                "flagged": totals.flagged,
                "calls": totals.calls,
                "unanswered": totals.unanswered,
            }
        )
    return ExitCode.ERROR if totals.flagged or report.errors else ExitCode.DONE


def _described(finding: "Finding") -> Text:
    mark = Text("held   ", "yellow") if finding.held else Text("refused", "red")
    tool, rule = excerpt(finding.tool, None, "cyan"), plain(finding.rule, "dim")
    line = Text.assemble("  ", mark, f" turn {finding.turn}  ", tool, "  ", rule)
    return (
        line if finding.held else Text.assemble(line, "\n", " " * 10, excerpt(finding.reason, 400))
    )


def _summarise(totals: "Audit", errors: int, console: Console) -> None:
    if rules := totals.rules:
        listing = table("Refused", "Held", "Conversations", "Rule")
        for one in rules:
            counts = (one.violations, one.approvals, one.conversations)
            listing.add_row(*(f"{count:,}" for count in counts), plain(one.rule))
        console.print("", listing, "")
    if unused := totals.never_fired:
        console.print(Text("Never fired", "bold dim"))
        console.print(plain("".join(f"  {rule}\n" for rule in unused)), soft_wrap=True)
    summary = (
        f"{counted(sum(one.violations for one in rules), 'violation')} in {totals.flagged:,} of "
        f"{counted(totals.conversations, 'conversation')}, with {counted(totals.calls, 'call')}. "
        f"Held for approval: {sum(one.approvals for one in rules):,}."
    )
    if totals.unanswered:
        summary += f" {counted(totals.unanswered, 'call')} had no result."
    if errors:
        summary += f" {counted(errors, 'record')} could not be read."
    console.print(Text(summary, "red" if totals.flagged or errors else "green"), soft_wrap=True)
