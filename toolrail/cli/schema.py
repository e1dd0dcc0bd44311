"""`db status` and `db upgrade`: the revision of the stored schema."""

from contextlib import closing

import typer

from toolrail.cli import options
from toolrail.cli.exits import ExitCode
from toolrail.cli.terminal import Terminal, plain


def status(
    cli: typer.Context,
    *,
    db: options.Database = options.DEFAULT_DB,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """Say whether the schema is up to date, and exit with 1 if not. Changes nothing."""
    from toolrail.store.database import Database
    from toolrail.store.schema import is_behind
    from toolrail.store.tables import REVISION

    terminal = Terminal.of(cli)
    with closing(Database(db, create=False, upgrade=False)) as database:
        stored = database.revision()
    behind = is_behind(stored, database.name)
    has = f"schema {stored}" if stored else "no Toolrail tables"
    verdict = (
        f". `toolrail db upgrade` brings it to {REVISION}" if behind else ", and is up to date"
    )
    line = plain(f"{database.name} has {has}{verdict}.", "yellow" if behind else "green")
    terminal.out.print(line, soft_wrap=True)
    terminal.json({"db": database.name, "revision": stored, "latest": REVISION})
    return ExitCode.ERROR if behind else ExitCode.DONE


def upgrade(
    cli: typer.Context,
    *,
    db: options.Database = options.DEFAULT_DB,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> int:
    """Create Toolrail's tables, or bring them up to date."""
    from toolrail.store.database import Database

    terminal = Terminal.of(cli)
    with closing(Database(db, upgrade=False)) as database:
        previous = database.revision()
    with closing(Database(db)) as database:
        stored = database.revision()
    if previous == stored:
        outcome = f"already has schema {stored}"
    else:
        outcome = f"went from schema {previous} to {stored}" if previous else f"got schema {stored}"
    terminal.out.print(plain(f"{database.name} {outcome}.", "green"), soft_wrap=True)
    terminal.json({"db": database.name, "revision": stored, "previous": previous})
    return ExitCode.DONE
