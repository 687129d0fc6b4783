"""This process's place in SANDROOM_HOME: its journal, the store, and what dead processes left."""

import asyncio
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from sandroom.images.cache import sweep_partial
from sandroom.linux.cgroups import remove_recorded
from sandroom.model.errors import StoreError
from sandroom.model.settings import Settings
from sandroom.store.journal import Journal
from sandroom.store.runs import Run, dead_runs

if TYPE_CHECKING:
    from sandroom.store.database import Database
    from sandroom.store.sql import Sql

T = TypeVar("T")


class Records:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._queries = asyncio.Semaphore(2)  # so that they leave threads for other work
        try:
            self._runs = settings.folder("runs")
            self.run = Run(self._runs)
        except OSError as error:
            raise StoreError(f"{settings.home} cannot be used: {error.strerror}.") from None
        self.journal = Journal(self.run.folder, self._store_in_background)

    @cached_property
    def sql(self) -> "Sql":
        from sandroom.store.sql import open_store

        return open_store(self._settings)

    @cached_property
    def _database(self) -> "Database":
        from sandroom.store.database import Database

        return Database(self.sql, self._runs, self._settings.audit_days)

    def _store_in_background(self) -> None:
        def store() -> None:
            with suppress(StoreError):  # the journal stays, and the next reader hears of it
                self._database.catch_up()

        with suppress(RuntimeError):  # the interpreter is exiting
            asyncio.get_running_loop().run_in_executor(None, store)

    def _clear(self, run_folder: Path) -> None:
        swept = remove_recorded(run_folder)
        with suppress(StoreError):
            self._database.catch_up(ended_run=run_folder)
            if swept:
                shutil.rmtree(run_folder)

    def sweep(self) -> None:
        for folder in dead_runs(self._runs):
            self._clear(folder)
            sweep_partial(Path(self._settings.home))
            self._clear_depot()

    def _clear_depot(self) -> None:
        if Path(self._settings.home, "depot").exists():
            from sandroom.images import depot, garbage

            garbage.collect(depot.Depot(self._settings))

    def read(self, ask: Callable[["Database"], T]) -> T:
        """Blocks."""
        self.sweep()
        self._database.catch_up()
        return ask(self._database)

    async def query(self, ask: Callable[["Database"], T]) -> T:
        async with self._queries:
            return await asyncio.to_thread(self.read, ask)

    def close(self) -> None:
        self.journal.close()
        with suppress(OSError):  # SANDROOM_HOME may be gone
            self._clear(self.run.folder)
        self.run.release()
