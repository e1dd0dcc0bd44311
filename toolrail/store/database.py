"""A connection pool with transactions, retries and errors that people can read."""

import asyncio
import contextlib
import contextvars
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from toolrail.errors import StorageError, UsageError
from toolrail.store import dialects, schema

T = TypeVar("T")
Work = Callable[[sa.Connection], T]

LEASE_SECONDS = 10.0
_LONGEST_LEASE = 86_400
_WORKERS = 16


class Database:
    """Toolrail's tables in one database. It may be used from any thread.

    Args:
        db: A SQLAlchemy URL or a file's path. `:memory:` is a file that goes at `close`.
        create: Make a SQLite file that does not exist.
        upgrade: Bring the schema up to date. Without it, only `revision` may be used.
        lease: How long a thread stays claimed after its holder falls silent.
    """

    def __init__(
        self,
        db: str | os.PathLike[str],
        *,
        create: bool = True,
        upgrade: bool = True,
        lease: float = LEASE_SECONDS,
    ) -> None:
        if not 0 < lease <= _LONGEST_LEASE:
            raise UsageError(f"lease= must be over 0 seconds and at most a day, not {lease!r}.")
        url = dialects.parse(db)
        self.lease = lease
        self.name = url.set(query={}).render_as_string(hide_password=True)
        self._cleanup = contextlib.ExitStack()
        self._writing: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self.dialect: dialects.Sqlite | dialects.Postgres = dialects.Postgres()
        if url.get_backend_name() == "sqlite":
            url = self._file(url, create)
            # Queueing here is fairer and faster than SQLite's own sleep and retry.
            self.dialect, self._writing = dialects.Sqlite(), threading.Lock()
        self._engine = self.dialect.engine(
            url,
            lease,
            isolation_level="AUTOCOMMIT",
            pool_size=_WORKERS,
            max_overflow=-1,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        self._cleanup.callback(self._engine.dispose)
        self._pool = self._cleanup.enter_context(ThreadPoolExecutor(_WORKERS, "toolrail-db"))
        # A server that has never answered is a wrong address, not a lost connection.
        self._patience = 0.0
        try:
            if upgrade:
                self._upgrade()
        except BaseException:
            self.close()
            raise
        self._patience = dialects.BUSY_SECONDS if upgrade else 0.0

    def _file(self, url: sa.URL, create: bool) -> sa.URL:
        if not url.database:
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="toolrail-"))
            url = url.set(database=str(Path(folder, "threads.db")))
        elif not create and not Path(url.database).exists():
            raise StorageError(
                f"There is no database at {url.database}. Name the one that the agent uses."
            )
        self.name = str(url.database)
        return url

    def revision(self) -> str | None:
        """The revision of the stored schema, or `None` if Toolrail's tables are not there."""
        return self.read(schema.revision)

    def _upgrade(self) -> None:
        def migrate(connection: sa.Connection) -> None:
            self.dialect.lock_schema(connection)
            if schema.is_behind(schema.revision(connection), self.name):
                schema.migrate(connection)

        behind = schema.is_behind(self.revision(), self.name)
        self.read(self.dialect.tune)
        if behind:
            self.write(migrate)

    def read(self, work: Work[T]) -> T:
        """Run queries, again if the connection is lost."""
        deadline, pause = None, 0.02
        while True:
            try:
                with self._engine.connect() as connection:
                    return work(connection)
            except sa.exc.DBAPIError as error:
                deadline = deadline or time.monotonic() + self._patience
                if not self.dialect.is_passing(error) or time.monotonic() >= deadline:
                    raise self._explained(error) from error
            time.sleep(pause)
            pause = min(pause * 2, 1.0)

    def write(self, work: Work[T]) -> T:
        """Run statements in one transaction.

        A lost connection runs `work` again, possibly after its first commit went through.
        """

        def transaction(connection: sa.Connection) -> T:
            connection.exec_driver_sql(self.dialect.begin)
            result = work(connection)
            connection.commit()
            return result

        with self._writing:
            return self.read(transaction)

    async def offload(self, work: Callable[[], T]) -> T:
        """Run blocking work off the event loop. A cancellation waits for it, and is then raised."""
        future = asyncio.get_running_loop().run_in_executor(
            self._pool, contextvars.copy_context().run, work
        )
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            while not future.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
            future.exception()
            raise

    def _explained(self, error: sa.exc.DBAPIError) -> StorageError:
        cause = str(error.orig).strip().partition("\n")[0]
        if isinstance(self.dialect, dialects.Postgres):
            advice = "Check that the server is up, and the URL's name, user and password."
        elif "not a database" in cause or "malformed" in cause:
            advice = "Name a SQLite file that is whole, or a new path."
        elif "locked" in cause:
            advice = "Another program is holding it; try again when that has finished."
        else:
            advice = "Check that its folder exists, can be written and has room."
        return StorageError(f"The database {self.name} can't be used: {cause}. {advice}")

    def close(self) -> None:
        """Wait for work in hand, and close the connections."""
        self._cleanup.close()
