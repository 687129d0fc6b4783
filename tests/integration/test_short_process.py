"""What a process that runs one command does without, and what it must not lose by that."""

import os
import shutil
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import FORMATS, must, run

from sandroom.api.settings import Settings
from sandroom.linux import locks
from sandroom.rooms.run_store import RunStore
from sandroom.store import runs

# Each of these would cost every start 0.3 ms or more.
HEAVY = """
    cryptography dataclasses email h11 http httpx2 json packaging platformdirs random rattler
    sqlite3 starlette tarfile tempfile tomllib uvicorn wasmtime websockets yaml zipfile zstandard
    sandroom.api.checkpoints sandroom.api.operations.contexts sandroom.api.operations.table
    sandroom.api.wire sandroom.cli.running.javascript sandroom.guards sandroom.network
    sandroom.rooms.doors sandroom.rooms.features.cells sandroom.rooms.keeping
    sandroom.rooms.snapshots sandroom.sdk.transport.remote sandroom.server sandroom.sharing
    sandroom.sdk.transport.transfer sandroom.api.operations.logs sandroom.api.operations.snapshots
    sandroom.storage.blob_store sandroom.store.database sandroom.walls.jail sandroom.workloads
"""
PROGRAMS = {
    "command": "from sandroom import cli; sys.argv[1:] = ['exec', '--', 'true']; cli.main()",
    "script": "import sandroom; assert sandroom.Room().exec(['true']).ok",
}


@pytest.fixture
def in_new_home(enforced, new_home):
    """The home's tools and root are ready, since another room has used them."""
    return lambda *arguments, **options: must(sys.executable, *arguments, **options)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_plain_room_imports_nothing_heavy(in_new_home, program):
    # What these import differs between versions: asyncio needs dataclasses from Python 3.14 on.
    report = "import asyncio, atexit, click, msgspec, sys; before = set(sys.modules)\n"
    report += "atexit.register(lambda: print(*set(sys.modules) - before))\n"
    loaded = in_new_home("-c", report + PROGRAMS[program]).split()
    assert "sandroom.walls.container.driver" in loaded
    assert [name for name in HEAVY.split() if name in loaded] == []


def test_a_file_that_a_host_function_leaves_open_is_flushed(in_new_home, tmp_path):
    module = """
        notes = open("notes", "w")
        def note():
            notes.write("plum")
    """
    (tmp_path / "noting.py").write_text(textwrap.dedent(module))
    (tmp_path / "policy.toml").write_text('[functions.note]\ncall = "noting:note"')
    in_new_home("-m", "sandroom", "exec", "--policy", "policy.toml", "host", "note", cwd=tmp_path)
    assert (tmp_path / "notes").read_text() == "plum"


def test_a_quick_exit_waits_for_threads_runs_handlers_and_flushes(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    program = """
        import atexit, threading
        from sandroom.cli import own_process
        atexit.register(print, "handler")
        threading.Thread(target=lambda: threading.main_thread().join() or print("thread")).start()
        own_process.run_and_exit(lambda: 7)
    """
    done = run(sys.executable, "-c", textwrap.dedent(program))
    assert (done.returncode, done.stdout, done.stderr) == (7, "thread\nhandler\n", "")


def test_a_quick_exit_passes_over_a_closed_stream():
    program = "import sys; from sandroom.cli import own_process as p; "
    done = run(sys.executable, "-c", program + "p.run_and_exit(lambda: sys.stdout.close() or 7)")
    assert (done.returncode, done.stderr) == (7, "")


class Home:
    def __init__(self, folder):
        self.settings, self.runs = Settings(home=str(folder)), folder / "runs"
        self.database = folder / "store/sandroom.db"

    def start(self, action):
        """Returns the store of a process that has begun an action."""
        store = RunStore(self.settings)
        store.sweep_once()
        detail = {"action": action, "kind": "request", "target": "", "outcome": "pending"}
        store.journal.append("local", "rm-1", "network.request", detail)
        return store

    def stored_events(self):
        """Reads the database as it is, without any journal."""
        with (store := RunStore(self.settings)).sql.transaction() as sql:
            (count,) = sql.execute("SELECT COUNT(*) FROM events").fetchone()
        store.run.finish()
        store.run.release()
        return count

    def outcomes(self):
        store = RunStore(self.settings)
        found = store.read(lambda database: database.actions())
        store.close()
        return {action.id: action.outcome for action in found}


def test_the_next_reader_takes_in_what_finished_runs_left(tmp_path):
    home = Home(tmp_path)
    first = home.start("a")
    (first.run.folder / "scratch/deep").mkdir(parents=True)
    first.close()
    assert sorted(os.listdir(first.run.folder)) == ["finished-v1", "journal-v1-000000000.jsonl"]
    second = home.start("b")
    assert not home.database.exists()
    assert home.outcomes() == {"a": "unknown", "b": "pending"}
    second.journal.append("local", "rm-1", "exec", {})
    second.close()
    assert home.outcomes() == {"a": "unknown", "b": "unknown"}
    assert home.stored_events() == 3 and not os.listdir(home.runs)


def test_a_finished_run_of_format_1_is_taken_in(tmp_path):
    home = Home(tmp_path)
    shutil.copytree(FORMATS / "run-v1", home.runs / "0123456789ab")
    assert runs.finished_runs(home.runs) and not any(runs.dead_runs(home.runs))
    assert home.outcomes() == {"rm-1-1": "unknown"} and not os.listdir(home.runs)


def test_readers_at_the_same_time_all_see_the_runs_as_ended_and_store_them_once(tmp_path):
    home = Home(tmp_path)
    for action in "abcd":
        (last := home.start(action)).close()
    assert home.stored_events() == 0
    with locks.opened(last.run.folder) as held, ThreadPoolExecutor() as threads:
        locks.lock(held)  # as its process does, until just after it has finished
        seen = list(threads.map(lambda _: home.outcomes(), range(4)))
    assert seen == [dict.fromkeys("abcd", "unknown")] * 4
    assert home.stored_events() == 4


def test_a_run_that_finishes_during_a_sweep_is_not_taken_for_dead(tmp_path, monkeypatch):
    """A sweeper with another store would remove it, and store nothing."""
    home = Home(tmp_path)
    store = home.start("a")
    finishing = SimpleNamespace(**vars(locks) | {"try_lock": lambda fd: store.close() or True})
    monkeypatch.setattr(runs, "locks", finishing)
    assert not any(runs.dead_runs(home.runs)) and runs.is_finished(store.run.folder)


def test_journals_do_not_pile_up_when_nobody_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "MOST_WAITING", 2)
    home = Home(tmp_path)
    for action in "abc":
        home.start(action).close()
    assert home.stored_events() == 3 and not os.listdir(home.runs)


def test_an_old_journal_is_taken_in_by_the_next_exit(tmp_path):
    home = Home(tmp_path)
    (old := home.start("a")).close()
    os.utime(old.run.folder, (0, 0))
    home.start("b").close()
    assert home.stored_events() == 2 and not os.listdir(home.runs)
