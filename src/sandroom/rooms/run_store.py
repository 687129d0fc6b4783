"""This process's place in SANDROOM_HOME: its journal, the store, and what dead processes left."""

import asyncio
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import StoreError
from sandroom.api.settings import Settings
from sandroom.api.threads import finish_in_thread
from sandroom.linux.cgroups import remove_recorded
from sandroom.storage import space
from sandroom.storage.cache import sweep_partial
from sandroom.store.journal import FULL_DISK, Journal
from sandroom.store.runs import Run, are_overdue, dead_runs, finished_runs

if TYPE_CHECKING:
    from sandroom.api.operations.logs import ListClosedRooms, ListEvents
    from sandroom.api.results import ClosedRoom, Event
    from sandroom.store.database import AuditDatabase
    from sandroom.store.sql import Sql

T = TypeVar("T")
Query = TypeVar("Query", "ListEvents", "ListClosedRooms")
_QUERY_THREADS = 3  # so that they leave threads and connections for other work
_SEARCHES = 2  # under way for each tenant, since each holds what it has found so far


class RunStore:
    """Owns this process's run folder and journal, and answers queries from the store."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._threads = asyncio.Semaphore(_QUERY_THREADS)
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._searches = defaultdict[str, asyncio.Semaphore](partial(asyncio.Semaphore, _SEARCHES))
        self._pruning_timer: asyncio.TimerHandle | None = None
        self.on_first_sweep: Callable[[], None] = lambda: None
        self._has_swept = False
        self._sweep_is_pending = False  # the store was down when a dead run was found
        self._runs = Path(settings.home, "runs")
        self.run = Run(self._runs)
        self._start_run()  # it may wait, since removing things needs no run
        make_space = partial(space.drop_ballast, settings.home)
        self.journal = Journal(self.run.folder, self._store_in_background, make_space)

    def _start_run(self) -> bool:
        """Makes this process's folder, if it has none. Returns False if the disk is full."""
        for _ in range(2):
            try:
                self._settings.folder("runs")
                self.run.start()
            except OSError as error:
                if error.errno not in FULL_DISK:
                    cause = f"{self._settings.home} cannot be used: {error.strerror}."
                    raise StoreError(cause) from None
                space.drop_ballast(self._settings.home)
            else:
                return True
        return False

    @cached_property
    def sql(self) -> "Sql":
        from sandroom.store.backends import open_store

        return open_store(self._settings)

    @cached_property
    def _database(self) -> "AuditDatabase":
        from sandroom.store.database import AuditDatabase

        return AuditDatabase(self.sql, self._runs, self._settings.audit_days)

    def _in_background(self, what: str, work: Callable[[], None]) -> None:
        def attempt() -> None:
            with logging_failure(what):  # the journal stays, for the next attempt
                work()

        with suppress(RuntimeError):  # the interpreter is exiting
            running = asyncio.get_running_loop().run_in_executor(None, attempt)
            running.add_done_callback(lambda _: self._keep_pruning())

    def _keep_pruning(self) -> None:
        """Has a pass over old events go on after a pause, even if nothing else uses the store."""
        is_open = "_database" in vars(self)
        if is_open and self._database.is_pruning and not self._pruning_timer:
            loop = asyncio.get_running_loop()
            self._pruning_timer = loop.call_later(self._database.PRUNE_PAUSE, self._prune)

    def _prune(self) -> None:
        self._pruning_timer = None
        self._in_background("Deleting old events", self._database.prune)

    def _store_in_background(self) -> None:
        self._in_background("Storing the audit journal", lambda: self._database.catch_up())

    def flush(self) -> None:
        """Blocks until the store has this process's journal, or raises StoreError."""
        self._database.flush(self.run.folder)
        if self._sweep_is_pending:
            self._sweep()

    def _clear(self, run_folder: Path, *, asks_store: bool = True) -> bool:
        """Cleans up after an ended run. Returns False if its journal has to wait for the store."""
        swept = is_stored = False
        with logging_failure(f"Removing the cgroups listed in {run_folder}"):
            swept = remove_recorded(run_folder)
        if asks_store:
            with logging_failure(f"Storing the audit journal in {run_folder}"):
                self._database.catch_up(ended_run=run_folder)
                is_stored = True
        if swept and is_stored:
            # A finished run looks dead for a moment, while another process removes it.
            with logging_failure(f"Removing {run_folder}"), suppress(FileNotFoundError):
                shutil.rmtree(run_folder)
        return is_stored

    def _sweep(self) -> None:
        store_works, has_found = True, False
        for folder in dead_runs(self._runs):
            store_works = self._clear(folder, asks_store=store_works)
            has_found = True
        if has_found:  # these read the whole home, so they run once however many processes died
            with logging_failure("Removing half-built caches"):
                sweep_partial(Path(self._settings.home))
            with logging_failure("Removing unused layers"):
                self._clear_blob_store()
        self._sweep_is_pending = not store_works

    def _has_space(self) -> bool:
        return not space.is_full(self._settings.home) and (self._has_swept or self._start_run())

    def sweep_once(self) -> None:
        """Cleans up after dead processes. The event loop never waits for a remote store.

        Call it before starting a room or a build. It raises if the disk is full.
        """
        if not self._has_space():
            space.drop_ballast(self._settings.home)
            if not self._settings.store:
                self._sweep()
            if not self._has_space():
                raise StoreError(space.FULL, space.FREE_SPACE)
        if self._has_swept:
            return
        self._has_swept = True
        self.on_first_sweep()
        if self._settings.store:
            self._in_background("Cleaning up after ended processes", self._sweep)
        else:
            self._sweep()

    def _clear_blob_store(self) -> None:
        if Path(self._settings.home, "depot").exists():
            from sandroom.storage import blob_store, garbage, index

            garbage.collect(index.Index(blob_store.BlobStore(self._settings)))

    def read(self, ask: Callable[["AuditDatabase"], T]) -> T:
        """Brings the store up to date with the journals, and runs the query. It blocks."""
        self._sweep()
        self._database.catch_up()
        return ask(self._database)

    async def in_turn(self, tenant: str, work: Callable[[], T]) -> T:
        """Runs blocking work in a thread. A tenant has one of those at a time.

        A caller that gives up keeps its place until the work ends, or it could take every thread.
        """
        async with self._turns[tenant], self._threads:
            return await finish_in_thread(work)

    async def query(self, tenant: str, ask: Callable[["AuditDatabase"], T]) -> T:
        self.journal.write_backlog()
        answer = await self.in_turn(tenant, partial(self.read, ask))
        self._keep_pruning()
        return answer

    async def _search(
        self,
        search: "Callable[[Sql, str, Query], Iterator[list[T]]]",
        tenant: str,
        op: Query,
    ) -> list[T]:
        """Runs a search one step a turn, so that it can be cancelled, and holds nobody up."""
        async with self._searches[tenant]:
            kept_since = await self.query(tenant, lambda database: database.kept_since)
            steps = search(self.sql, tenant, replace(op, since=max(op.since, kept_since)))
            found: list[T] = []
            while (more := await self.in_turn(tenant, lambda: next(steps, None))) is not None:
                found += more
            return found

    async def events(self, tenant: str, op: "ListEvents") -> "list[Event]":
        from sandroom.store import search

        return await self._search(search.events, tenant, op)

    async def closed_rooms(self, tenant: str, op: "ListClosedRooms") -> "list[ClosedRoom]":
        from sandroom.store import search

        return await self._search(search.closed_rooms, tenant, op)

    def _leave_journal(self) -> bool:
        """Finishes the run without opening SQLite, if it can. A later reader takes the journal in.

        That saves a short program a twentieth of its time. A store on another machine gets its
        events now, since its readers cannot reach this folder.
        """
        if self._settings.store or "sql" in vars(self) or are_overdue(finished_runs(self._runs)):
            return False
        with suppress(OSError):  # `_clear` tries again, and reports it
            if remove_recorded(self.run.folder):
                self.run.finish()
                return True
        return False

    def close(self) -> None:
        if self._pruning_timer:
            self._pruning_timer.cancel()
        self.journal.close()
        if self.run.folder.exists() and not self._leave_journal():  # SANDROOM_HOME may be gone
            self._clear(self.run.folder)
            if not self._settings.store and finished_runs(self._runs):
                with logging_failure("Storing the audit journals of finished runs"):
                    self._database.catch_up()
        self.run.release()
