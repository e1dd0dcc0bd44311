"""All that differs between SQLite and Postgres."""

import os
import sqlite3
import time
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from toolrail.errors import UsageError, needs_extra

BUSY_SECONDS = 30.0
"""How long a write waits for a busy or absent database before it is an error."""


def parse(db: str | os.PathLike[str]) -> sa.URL:
    """A SQLAlchemy URL or a file's path, as a URL with the driver that Toolrail uses."""
    text = os.fspath(db) if isinstance(db, str | os.PathLike) else ""
    if not text:
        raise UsageError(f"db= must be a file's path or a database URL, not {db!r}.")
    # A mistyped URL must not pass for a path, since errors show a path whole.
    is_url = "://" in text or text.startswith(
        ("sqlite:", "postgres:", "postgresql:", "postgresql+")
    )
    try:
        url = sa.make_url(text) if is_url else sa.URL.create("sqlite", database=text)
    except (sa.exc.ArgumentError, ValueError):
        raise UsageError(
            "The database URL can't be read. Write it as sqlite:///file.db or "
            "postgresql://user:password@host:5432/name."
        ) from None
    backend = url.get_backend_name()
    if backend in ("postgresql", "postgres"):
        if "@" in f"{url.host}{url.database}":
            raise UsageError("The database URL has a stray @. In a password, write it as %40.")
        return url.set(drivername="postgresql+psycopg")
    if backend != "sqlite":
        raise UsageError(f"Toolrail stores threads in SQLite or Postgres, not in {backend}.")
    if url.database in (None, "", ":memory:"):
        return sa.URL.create("sqlite")
    return sa.URL.create("sqlite", database=str(Path(url.database).expanduser().absolute()))


class Sqlite:
    """One file, with one writer at a time."""

    begin = "BEGIN IMMEDIATE"
    now = sa.literal_column("((julianday('now') - 2440587.5) * 86400.0)", sa.Double)
    insert = staticmethod(sqlite.insert)

    def engine(self, url: sa.URL, lease: float, **options: Any) -> sa.Engine:
        """An engine whose commits are on disk when they return."""
        engine = sa.create_engine(url, connect_args={"timeout": BUSY_SECONDS}, **options)

        @sa.event.listens_for(engine, "connect")
        def durable(connection: sqlite3.Connection, _: object) -> None:
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA secure_delete = ON")

        return engine

    def tune(self, connection: sa.Connection) -> None:
        """Let readers work beside the writer. SQLite does not wait for the lock that this takes."""
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            except sa.exc.OperationalError as error:
                if "locked" not in str(error.orig) or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
            else:
                return

    def lock_schema(self, connection: sa.Connection) -> None:
        """Nothing to do: a write transaction already has the file to itself."""

    def is_passing(self, error: sa.exc.DBAPIError) -> bool:
        """Never: a file has no connection to lose, and the driver waits out locks."""
        return False


class Postgres:
    """A server, whose connections can drop."""

    # Whatever the server's default: after waiting for a lock, see what its holder wrote.
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
    now = sa.literal_column("CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS float8)", sa.Double)
    insert = staticmethod(postgresql.insert)

    def engine(self, url: sa.URL, lease: float, **options: Any) -> sa.Engine:
        """An engine whose transactions the server ends if this process freezes inside one."""
        defaults = {"connect_timeout": "10", "client_encoding": "utf8", "keepalives_idle": "15"}
        url = url.set(query=defaults | dict(url.query))
        with needs_extra("postgres", "Postgres"):
            engine = sa.create_engine(url, **options)

        @sa.event.listens_for(engine, "connect")
        def bounded(connection: Any, _: object) -> None:
            connection.execute(f"SET idle_in_transaction_session_timeout = {int(lease * 1000)}")
            connection.commit()

        return engine

    def tune(self, connection: sa.Connection) -> None:
        """Nothing to do."""

    def lock_schema(self, connection: sa.Connection) -> None:
        """Make other processes wait until this transaction has migrated the schema."""
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 60000")
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(int.from_bytes(b"toolrail"))))

    def is_passing(self, error: sa.exc.DBAPIError) -> bool:
        """Whether the connection was lost or refused, or the server asks for another try."""
        state = getattr(error.orig, "sqlstate", None)
        if state is None:
            return error.connection_invalidated or isinstance(error, sa.exc.OperationalError)
        return error.connection_invalidated or state.startswith(("08", "40", "57P", "53300"))
