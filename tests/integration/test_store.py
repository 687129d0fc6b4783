"""The store gives the same answers on SQLite and on PostgreSQL."""

import contextlib
import json
import os
import re
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from msgspec.structs import replace
from support import PROJECT, cli, eventually
from support.services import Postgres, Relay

import sandroom
from sandroom import Room, StoreError
from sandroom.api.settings import Settings
from sandroom.rooms.run_store import RunStore
from sandroom.sdk.transport.embedded import embedded
from sandroom.storage.blob_store import BlobStore
from sandroom.storage.bucket import Bucket
from sandroom.storage.catalog import Catalog
from sandroom.storage.shared_catalog import SharedBlobs, SharedRecordStore
from sandroom.store import usage
from sandroom.store.access import Access
from sandroom.store.backends import open_store
from sandroom.store.database import AuditDatabase, end_run
from sandroom.store.journal import USAGE, Journal
from sandroom.store.nodes import NodeRegistry
from sandroom.store.signing import find_signer
from sandroom.store.spent_calls import SpentInStore

SAMPLES = PROJECT / "tests/formats"
ONE_ROOM = {"container": [1, 0.5, 0.25, 1e15, 2**40, 0]}


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def settings(request, tmp_path):
    if request.param == "sqlite":
        return Settings(home=str(tmp_path))
    english = "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'"  # sorts a before B
    return Settings(home=str(tmp_path), store=request.getfixturevalue("postgres").database(english))


@pytest.fixture
def shared(postgres, tmp_path):
    return Settings(home=str(tmp_path), store=postgres.database())


@pytest.fixture
def run(settings):
    return settings.folder("runs/a")


def database(settings, days=30):
    return AuditDatabase(open_store(settings), settings.folder("runs"), days)


def action(name, outcome="pending", target=""):
    return {"action": name, "kind": "request", "target": target, "outcome": outcome}


def types(store, tenant="t"):
    return [event.type for event in store.events(tenant, None, None, None)]


def rooms_used(settings):
    rows = usage.report(open_store(settings), None, 0, float("inf"), "total")
    return {row.tenant: row.rooms for row in rows}


def side_by_side(count, work):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(work, range(count)))


def test_each_event_is_stored_once_across_journal_files_and_readers(settings, run):
    journal, readers = Journal(run, list), [database(settings) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        reads = []
        for number in range(3000):
            journal.append("t", "r", "exec", {"number": number, "command": "x" * 1000})
            if number % 700 == 0:
                reads += [threads.submit(reader.catch_up) for reader in readers[1:]]
                reads.append(threads.submit(readers[0].flush, run))
        assert not any(read.exception() for read in reads)
    readers[0].catch_up()
    events = readers[0].events("t", None, None, None)
    assert [event.detail["number"] for event in events] == list(range(3000))
    assert len(os.listdir(run)) == 1


def test_the_log_and_the_ledger_answer_questions(settings, run):
    journal, store = Journal(run, list), database(settings)
    journal.append("t", "r", "room.created", {})
    journal.append("t", "r", "network.request", action("a", target="100% ? \0 é"))
    journal.append("t", "r", "network.request", action("b"))
    journal.append("t", "r", "network.request.done", action("b", "completed"))
    journal.append("u", "s", "exec", {"command": "\0"})
    store.flush(run)
    assert [event.room for event in store.open_rooms()] == ["r"]
    assert store.events("u", "s", "exec", 5)[0].detail == {"command": "\0"}
    assert [e.detail["action"] for e in store.events("t", "r", "network", 2, first=1)] == ["b"]
    assert store.events("t", "\0", "net", None) == []
    store.catch_up(ended_run=run)
    assert store.end_event("t", "r") == "room.lost" and store.end_event("u", "r") is None
    assert store.reconcile("t", "a", "refunded").reconciled
    (done,) = store.actions(tenant="t", reconciled=True)
    assert re.fullmatch(r"100% \? . é", done.target) and done.note == "refunded"
    assert [each.outcome for each in store.actions(reconciled=False)] == ["completed"]


def test_retention_spares_unknown_outcomes(settings, run):
    journal = Journal(run, list)
    for name in ("completed", "pending"):
        journal.append("t", "r", "network.request", action(name, name))
    time.sleep(0.05)
    store = database(settings, days=0.01 / 86400)
    store.catch_up(ended_run=run)
    assert types(store) == [] and [each.outcome for each in store.actions()] == ["unknown"]


def test_a_call_is_spent_once_for_its_tenant_and_for_ever(settings, run):
    store = open_store(settings)
    with store.transaction() as sql:
        sql.execute((SAMPLES / "spent-calls-v1.sql").read_text())
    spent, other = SpentInStore(store, "t"), SpentInStore(store, "u")
    assert sorted(side_by_side(4, lambda _: spent.spend("a"))) == [False, False, False, True]
    database(settings, days=-1e6).catch_up(ended_run=run)  # by which everything is too old
    assert spent.is_spent("a") and not spent.spend("904026e7cab720a37fd4a114cb88baaa")
    assert not other.is_spent("a") and other.spend("a")
    assert database(settings).actions(tenant="t") == []


def test_spending_a_call_waits_for_the_disk(settings, monkeypatch):
    store, seen = open_store(settings), []
    if settings.store:
        monkeypatch.setenv("PGOPTIONS", "-c synchronous_commit=off")
    query = "SHOW synchronous_commit" if settings.store else "PRAGMA synchronous"
    transaction = store.transaction

    @contextlib.contextmanager
    def watched(**options):
        with transaction(**options) as sql:
            seen.append(sql.execute(query).fetchone()[0])
            yield sql

    monkeypatch.setattr(store, "transaction", watched)
    spent = SpentInStore(store, "t")
    assert spent.spend("a") and spent.is_spent("a")
    assert seen == (["on", "off"] if settings.store else [3, 1])  # SQLite's EXTRA and NORMAL


def test_an_approval_has_its_note_in_the_ledger(settings, run):
    note = 'Call a was approved by tk-1 (Zoë): {"to": "100% ?"}'
    detail = action("a", "completed") | {"kind": "approval", "note": note}
    Journal(run, list).append("t", "r", "approval.approved", detail)
    (store := database(settings)).flush(run)
    assert [(each.kind, each.note) for each in store.actions(tenant="t")] == [("approval", note)]


def test_usage_adds_up_in_plain_numbers_and_one_order(settings, run):
    journal = Journal(run, list)
    for tenant in ("a", "B", "a"):
        journal.append(tenant, "", USAGE, ONE_ROOM)
    database(settings).catch_up()
    for period in ("total", "day"):
        rows = usage.report(open_store(settings), None, 0, 1e12, period)
        assert [(r.tenant, r.rooms, r.cpu_seconds, r.network_sent) for r in rows] == [
            ("B", 1, 0.25, 2**40),
            ("a", 2, 0.5, 2**41),
        ]
    with open_store(settings).transaction(writes=False) as sql:
        assert repr(sql.execute("SELECT SUM(rooms) FROM usage").fetchone()) == "(3,)"


def test_tokens_and_tenants(settings):
    access = Access(store := open_store(settings))
    token, _ = access.create_token("a", ["rooms"], 60, "note"), access.create_token("B", [])
    info, _ = access.look_up(token)
    assert (info.tenant, info.revoked, info.note) == ("a", False, "note")
    assert find_signer(store, info.id).tenant == "a" and list(access.tenants()) == ["B", "a"]
    access.revoke(info.id)
    assert access.tokens("a")[0].revoked and not find_signer(store, info.id)
    with pytest.raises(sandroom.NotFoundError):
        access.revoke("tk-none")


def test_many_start_at_once_and_no_change_of_terms_is_lost(settings):
    def raise_the_rate(_):
        access = Access(open_store(settings))
        for _ in range(5):
            last = access.change_policy("t", lambda policy: replace(policy, rate=policy.rate + 1))
        return last.rate

    usual = Access(open_store(Settings(home=f"{settings.home}/other"))).change_policy("t", replace)
    assert max(side_by_side(6, raise_the_rate)) == usual.rate + 30


def test_a_failed_transaction_leaves_nothing(settings):
    store = open_store(settings)
    with pytest.raises(StoreError), store.transaction() as sql:
        sql.executemany("INSERT INTO tenants VALUES (?, '{}')", [["t"], ["t"]])
    assert Access(store).tenants() == {}


def run_script(settings, script):
    if settings.store:
        version = (
            r"DROP TABLE IF EXISTS store_format; CREATE TABLE store_format AS SELECT \1 version"
        )
        with psycopg.connect(settings.store) as connection:
            connection.execute(re.sub(r"PRAGMA user_version = (\d+)", version, script))
    else:
        with contextlib.closing(sqlite3.connect(settings.folder("store") / "sandroom.db")) as sql:
            sql.executescript(script)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_older_formats_still_open_and_a_newer_one_is_refused(settings, run, version):
    run_script(settings, (SAMPLES / f"store-v{version}.sql").read_text())
    (run / "journal-v1-000000000.jsonl").write_bytes((SAMPLES / "journal-v1.jsonl").read_bytes())
    store = database(settings, days=1e6)
    store.catch_up(ended_run=run)
    assert types(store, "local") == ["exec", "room.created", "function.call", "room.lost"]
    assert [(a.outcome, a.note) for a in store.actions()] == [
        ("unknown", "refunded"),
        ("unknown", ""),
    ]
    if version >= 2:
        info, policy = Access(open_store(settings)).look_up("sr_" + "0" * 48)
        assert (info.note, policy.rate, rooms_used(settings)) == ("sample", 7, {"acme": 2})
    run_script(settings, "PRAGMA user_version = 999")
    with pytest.raises(StoreError, match="newer"):
        database(settings).catch_up()


def test_what_a_cluster_stored_in_format_3_still_opens(settings, monkeypatch):
    run_script(settings, (SAMPLES / "store-v3.sql").read_text())
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up")
    blobs = SharedBlobs(
        blob_store := BlobStore(settings), open_store(settings), Bucket("http://127.0.0.1:9/b")
    )
    snapshots = SharedRecordStore(Catalog(blob_store).copies.snapshots, blobs)
    blobs.collect()
    saved = snapshots.get("acme", "sn-0123456789abcdef")
    assert (saved.size, saved.contents.config.env) == (10240, {"MODE": "sample"})
    assert list(snapshots.records("acme")) == [saved]
    with blobs.transaction() as sql:
        assert sql.execute("SELECT digest, state FROM objects").fetchall() == [("1" * 64, "ready")]
    assert NodeRegistry(open_store(settings)).heartbeats() == {"b": 12}


def test_a_journal_may_follow_the_end_of_its_run(settings, run):
    journal, store = Journal(run, list), database(settings)
    journal.append("t", "early", "room.created", {})
    journal.append("t", "early", "network.request", action("a"))
    journal.append("t", "", USAGE, ONE_ROOM)
    store.flush(run)
    journal.append("t", "early", "network.request.done", action("a", "completed"))
    journal.append("t", "late", "room.created", {})
    journal.append("t", "", USAGE, ONE_ROOM)
    for _ in range(2):
        with open_store(settings).transaction() as sql:
            end_run(sql, run.name)
    assert [each.outcome for each in store.actions()] == ["unknown"]
    database(settings).catch_up(ended_run=run)
    assert [event.room for event in store.events("t", None, "room.lost", None)] == ["early", "late"]
    assert [each.outcome for each in store.actions()] == ["completed"]
    assert rooms_used(settings) == {"t": 2} and not store.open_rooms()


def test_nodes_add_to_the_same_usage_and_keep_their_own_offsets(shared):
    def node(number):
        records = RunStore(replace(shared, home=f"{shared.home}/{number}"))
        for _ in range(15):
            for tenant in sorted("abcd", reverse=number % 2):
                records.journal.append(tenant, "", USAGE, ONE_ROOM)
            records.flush()
            records.read(types)
        records.close()

    side_by_side(4, node)
    assert rooms_used(shared) == dict.fromkeys("abcd", 60)
    with open_store(shared).transaction() as sql:
        assert sql.execute("SELECT * FROM journal_offsets").fetchall() == []


def test_silence_is_an_error_and_a_slow_statement_is_not(postgres, shared):
    with contextlib.closing(Relay(postgres.port)) as relay:
        url = shared.store.replace(f":{postgres.port}/", f":{relay.port}/")
        store = open_store(replace(shared, store=url))
        with store.transaction() as sql:
            sql.execute("SELECT pg_sleep(2.3)")
        relay.flowing.clear()
        with pytest.raises(StoreError, match="does not answer"):
            Access(store).tenants()
        relay.flowing.set()
        with pytest.raises(StoreError, match="timeout"), store.transaction() as sql:
            relay.flowing.clear()
            sql.execute("SELECT 1")
        relay.flowing.set()
        assert Access(store).tenants() == {}


def open_transactions_together(store, count):
    together = threading.Barrier(count, timeout=60)

    def hold(_):
        with store.transaction():
            together.wait()

    side_by_side(count, hold)


def test_busy_connections_delay_nobody_and_at_most_four_stay_open(shared):
    store = open_store(shared)
    open_transactions_together(store, 7)
    query = (
        "SELECT count(*) FROM pg_stat_activity "
        "WHERE datname = current_database() AND application_name = 'sandroom'"
    )
    with psycopg.connect(shared.store, autocommit=True) as observer:
        eventually(lambda: 1 <= observer.execute(query).fetchone()[0] <= 4)


def test_a_restart_of_the_server_goes_unnoticed(postgres, shared, caplog):
    access = Access(store := open_store(shared))
    token = access.create_token("t", [])
    open_transactions_together(store, 4)
    postgres.stop()
    postgres.start()
    assert all(access.look_up(token) for _ in range(5))
    assert not caplog.records


def test_the_store_can_first_be_used_at_exit_when_no_thread_can_start(shared):
    program = f"""
import atexit, threading
from sandroom.api.settings import Settings
from sandroom.store import access, backends, postgres

@atexit.register
def at_exit():
    threading.Thread.start = None
    access.Access(backends.open_store(Settings(store={shared.store!r}))).create_token("late", [])
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert list(Access(open_store(shared)).tenants()) == ["late"]


@pytest.mark.parametrize(
    "login", ["sandroom:canary", "u:a@canary", "u:canary/b", "u:canary%zz", "u:canary%ff"]
)
def test_no_error_shows_the_password(postgres, login, caplog):
    for scheme in ("postgresql", "mysql"):
        with pytest.raises(StoreError) as caught:
            url = f"{scheme}://{login}@127.0.0.1:{postgres.port}/postgres"
            Access(open_store(Settings(store=url))).tenants()
        assert "canary" not in str(caught.value) and "SANDROOM_STORE" in caught.value.hint + str(
            caught.value
        )
    assert not caplog.records


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "sandroom.store.postgres", raising=False)
    with pytest.raises(StoreError, match=r"sandroom\[cluster\]"):
        open_store(Settings(store="postgresql://127.0.0.1/none"))


def test_rooms_work_during_an_outage_and_are_on_record_afterwards(postgres, shared, restart):
    restart(store=shared.store, home=shared.home)
    postgres.stop()
    try:
        program = "import sandroom; sandroom.Room().exec('true')"
        subprocess.run([sys.executable, "-c", program], check=True)
        with Room() as room:
            assert room.exec("echo up").stdout == "up\n"
        records = embedded().wiring.store
        with pytest.raises(StoreError, match="refused"):
            records.flush()
    finally:
        postgres.start()
    eventually(lambda: records.flush() or rooms_used(shared) == {"local": 2})
    assert json.loads(cli("logs", room.id, "--json").stdout)[-1]["type"] == "room.closed"
    assert cli("token", "create", "--tenant", "acme").returncode == 0
    assert list(Access(open_store(shared)).tenants()) == ["acme"]
    assert "local" in cli("usage").stdout
