"""The store gives the same answers on SQLite and on PostgreSQL."""

import asyncio
import contextlib
import json
import os
import random
import re
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import psycopg
import pytest
from msgspec.structs import replace
from support import PROJECT, cli, eventually
from support.services import Postgres, Relay

import sandroom
from sandroom import Room, StoreError
from sandroom.api.audit import Audit
from sandroom.api.operations.logs import ListClosedRooms, ListEvents, ListUsage
from sandroom.api.settings import Settings
from sandroom.rooms.run_store import RunStore
from sandroom.sdk.transport.embedded import embedded
from sandroom.server.middleware.paging import Paging, page_of
from sandroom.storage.blob_store import BlobStore
from sandroom.storage.bucket import Bucket
from sandroom.storage.catalog import Catalog
from sandroom.storage.shared_catalog import SharedBlobs, SharedRecordStore
from sandroom.store import search, slices, spent_calls, usage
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


def events(settings, tenant="t", **filters):
    steps = search.events(open_store(settings), tenant, ListEvents(**filters))
    return [event for found in steps for event in found]


def types(settings, tenant="t"):
    return [event.type for event in events(settings, tenant)]


def rooms_used(settings):
    rows = usage.report(open_store(settings), None, ListUsage())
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
    assert [event.detail["number"] for event in events(settings)] == list(range(3000))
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
    assert events(settings, "u", room="s", type="exec", limit=5)[0].detail == {"command": "\0"}
    (older,) = events(settings, room="r", type="network", limit=2, first=1)
    assert older.detail["action"] == "b"
    assert events(settings, room="\0") == events(settings, type="net") == []
    store.catch_up(ended_run=run)
    assert store.end_event("t", "r") == "room.lost" and store.end_event("u", "r") is None
    assert store.reconcile("t", "a", "refunded").reconciled
    (done,) = store.actions(tenant="t", reconciled=True)
    assert re.fullmatch(r"100% \? . é", done.target) and done.note == "refunded"
    assert [each.outcome for each in store.actions(reconciled=False)] == ["completed"]


def add_events(settings, rows):
    """Each row is a time, a tenant, a room, a type and a detail."""
    with open_store(settings).transaction() as sql:
        sql.executemany(
            "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)",
            [
                (at, position, *rest, json.dumps(detail, ensure_ascii=False))
                for position, (at, *rest, detail) in enumerate(rows)
            ],
        )


def in_pages(read, op, size):
    """Lists the items that a server's pages would have, with `read` for the handler."""

    async def call(op):
        return read(op)

    async def follow():
        items, cursor, nothing_kept = [], None, SimpleNamespace(take=lambda *_: None)
        while True:
            page = await page_of(call, op, Paging(cursor, size), None, nothing_kept)
            items += msgspec.to_builtins(page["items"])
            if not (cursor := page["next"]):
                return items

    return asyncio.run(follow())


def test_a_search_finds_what_reading_every_event_would(settings, monkeypatch):
    monkeypatch.setattr(slices, "MOST_ROWS", 16)
    rng, store = random.Random(20), open_store(settings)
    kinds = ["exec"] * 5 + ["exec.done", "network.denied", "networks", "function.denied"]
    words = ["100%", "100", "a_b", "axb", "it's", '"q"', "c:\\n", "\n", "Über", "ПРИВЕТ", "?", "\0"]
    rows = [
        (
            1798000000 + rng.randrange(60) / 7,  # so that many are equal
            rng.choice("ttu"),
            rng.choice(["rm-1", "rm-2"]),
            rng.choice(kinds),
            {"command": rng.sample(words, 2), "number": number},
        )
        for number in range(300)
    ]
    add_events(settings, rows)
    rows.sort(key=lambda row: row[0])

    def read(op):
        return [event for found in search.events(store, "t", op) for event in found]

    for text in ["", *words, "üBER", "привет", "100% a_b", "command", "%", "_", "' OR 1=1 --"]:
        room, kind = rng.choice([None, "rm-1"]), rng.choice([None, "network,function.denied"])
        since, until = rng.choice(rows[:50])[0], rng.choice(rows[-50:])[0]
        expected = [
            detail["number"]
            for at, tenant, its_room, its_kind, detail in rows
            if (tenant == "t" and room in (None, its_room) and since <= at < until)
            and (not kind or its_kind.endswith(".denied"))
            and text.lower() in f"{' '.join(detail['command'])}|{detail['number']}".lower()
        ]
        op = ListEvents(room=room, type=kind, text=text, since=since, until=until)
        for asked, wanted in (
            (op, expected),
            (replace(op, newest_first=True), expected[::-1]),
            (replace(op, limit=25), expected[-25:]),
        ):
            assert [e["detail"]["number"] for e in in_pages(read, asked, 19)] == wanted, asked


def test_closed_rooms_keep_their_names_labels_and_doors(settings, run):
    journal, store = Journal(run, list), database(settings)
    for room in ("rm-1", "rm-2", "rm-3"):
        audit = Audit(journal.append, "t", room)
        audit.hide("canary")
        audit.record("room.created", wall="gvisor", allow=["a.example"])
        audit.record_labels({"name": "first"})
        name = "Nächtlich" if room == "rm-1" else "twin"
        audit.record_labels({"name": name, "key": "a canary", "e2b:secret": "canary2"})
    Audit(journal.append, "t", "rm-1").record("room.closed", reason="Done.")
    store.catch_up(ended_run=run)
    add_events(settings, [(time.time(), "t", "rm-1", "room.lost", {})])  # it is listed once

    def closed(tenant="t", **filters):
        steps = search.closed_rooms(open_store(settings), tenant, ListClosedRooms(**filters))
        return [room for found in steps for room in found]

    *lost, first = closed()
    assert {(room.id, room.lost) for room in lost} == {("rm-2", True), ("rm-3", True)}
    assert (first.wall, first.doors) == ("gvisor", {"allow": ["a.example"]})
    assert (first.reason, first.lost) == ("Done.", False) and first.created <= first.closed
    assert first.labels == {"name": "Nächtlich", "key": "a [redacted]"}
    assert closed(text="NÄCHT") == closed(room="rm-1") == closed(text="m-1") == [first]
    assert closed("u") == closed("u", room="rm-1") == events(settings, "u", room_name="twin") == []
    for filters, rooms in (
        ({"room_name": "twin"}, ["rm-2", "rm-3"]),
        ({"room_name": "Nächtlich"}, ["rm-1"]),
        ({"room_name": "Nächtlich", "room": "rm-2"}, []),
        ({"room_name": "first"}, []),
        ({"text": "TWI"}, ["rm-2", "rm-3"]),
    ):
        assert [e.room for e in events(settings, type="room.created", **filters)] == rooms
    database(settings, days=-1).prune()
    with open_store(settings).transaction() as sql:
        assert sql.execute("SELECT * FROM room_labels").fetchall() == []


def test_a_name_too_long_for_an_index_does_not_stop_the_log(settings, run):
    name = "".join(map(chr, random.Random(1).sample(range(0x20000, 0x2A000), 1000)))
    audit = Audit(Journal(run, list).append, "t", "rm-1")
    audit.record("room.created")
    audit.record_labels({"name": name})
    database(settings).flush(run)
    assert [event.room_name for event in events(settings, room_name=name)] == [name[:256]]


def test_a_page_costs_as_much_in_a_log_ten_times_as_long(tmp_path):
    def instructions(count):
        settings = Settings(home=f"{tmp_path}/{count}")
        rows = [(n, "tu"[n % 2], "rm-1", "exec", {}) for n in range(100, count)]
        rare = [(n, "t", "rm-1", kind, {}) for n in range(20) for kind in ("run", "room.closed")]
        add_events(settings, rare + rows)
        store, spent = open_store(settings), []

        @contextlib.contextmanager
        def counting(**options):
            with store.transaction(**options) as sql:
                sql.set_progress_handler(lambda: spent.append(1), 100)
                yield sql

        counted = SimpleNamespace(transaction=counting)
        for filters in ({}, {"type": "run"}, {"room": "rm-1"}, {"room": "rm-1", "type": "run"}):
            for op in (ListEvents(first=10, **filters), ListEvents(limit=10, **filters)):
                assert sum(map(len, search.events(counted, "t", op))) == 10
        assert sum(map(len, search.closed_rooms(counted, "t", ListClosedRooms(first=10)))) == 10
        return len(spent)

    assert instructions(10_000) <= 1.1 * instructions(1000)


def test_old_events_are_hidden_at_once_and_deleted_a_little_at_a_time(settings, monkeypatch):
    monkeypatch.setattr(slices, "MOST_ROWS", 10)
    old = [(n, "tu"[n % 2], "rm-1", "exec", {}) for n in range(300)]
    add_events(settings, [*old, (time.time(), "t", "rm-1", "run", {})])
    database(settings).prune()
    assert 50 < len(types(settings)) < 150

    async def search_and_wait():
        records = RunStore(settings)
        assert [event.type for event in await records.events("t", ListEvents())] == ["run"]
        await asyncio.to_thread(eventually, lambda: types(settings, "u") == [])
        records.close()

    asyncio.run(search_and_wait())
    assert types(settings) == ["run"]


def test_a_tenant_has_one_thread_even_if_it_gives_up_and_asks_again(tmp_path):
    records, may_end, started = RunStore(Settings(home=str(tmp_path))), threading.Event(), []

    def slow():
        started.append(1)
        may_end.wait(60)

    async def scenario():
        calls = [asyncio.create_task(records.in_turn("t", slow)) for _ in range(20)]
        await asyncio.to_thread(eventually, lambda: started)
        for call in calls[:5]:
            call.cancel()
            assert await records.events("u", ListEvents()) == []
        assert started == [1]
        may_end.set()
        await asyncio.wait(calls)

    asyncio.run(scenario())
    records.close()


def test_usage_by_local_days_and_in_pages(settings):
    store, midnight = open_store(settings), 1797963300  # in Kathmandu, at UTC+05:45
    times = [midnight - 60, midnight, midnight + 86399, midnight + 86400]
    times += [midnight + 90000 + 60 * minute for minute in range(200)]
    with store.transaction() as sql:
        usage.add(sql, [(tenant, at, ONE_ROOM) for at in times for tenant in "ab"])
    rows = usage.report(store, "a", ListUsage(by="day", origin=midnight))
    assert [(row.time - midnight, row.rooms) for row in rows] == [(-86400, 1), (0, 2), (86400, 201)]
    for by, size in (("total", 1), ("day", 1), ("hour", 1), ("minute", 45)):
        op = ListUsage(by=by, origin=midnight, since=midnight + 1)
        whole = msgspec.to_builtins(usage.report(store, None, op))
        assert in_pages(lambda op: usage.report(store, None, op), op, size) == whole
        assert sum(row["rooms"] for row in whole) == 2 * 202


def test_retention_spares_unknown_outcomes(settings, run):
    journal = Journal(run, list)
    for name in ("completed", "pending"):
        journal.append("t", "r", "network.request", action(name, name))
    time.sleep(0.05)
    store = database(settings, days=0.01 / 86400)
    store.catch_up(ended_run=run)
    assert types(settings) == [] and [each.outcome for each in store.actions()] == ["unknown"]


def test_a_call_is_spent_once_for_its_tenant_and_for_400_days(settings, run, monkeypatch):
    monkeypatch.setattr(spent_calls, "time", clock := SimpleNamespace(time=lambda: 1798698785.5))
    store = open_store(settings)
    with store.transaction() as sql:
        sql.execute((SAMPLES / "spent-calls-v1.sql").read_text())
    spent, other = SpentInStore(store, "t"), SpentInStore(store, "u")
    assert sorted(side_by_side(4, lambda _: spent.spend("a"))) == [False, False, False, True]
    database(settings, days=-1e6).catch_up(ended_run=run)  # by which everything is too old
    assert spent.is_spent("a") and not spent.spend("b8575c51b6512bdc6e0292462a0eb3ce")
    assert not other.is_spent("a") and other.spend("a")
    assert database(settings).actions(tenant="t") == []
    for days in (399, 401):
        clock.time = lambda days=days: 1798698785.5 + days * 86400
        assert other.spend(str(days)) and spent.is_spent("a") == (days < 400)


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
        rows = usage.report(open_store(settings), None, ListUsage(by=period))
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


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_older_formats_still_open_and_a_newer_one_is_refused(settings, run, version):
    run_script(settings, (SAMPLES / f"store-v{version}.sql").read_text())
    (run / "journal-v1-000000000.jsonl").write_bytes((SAMPLES / "journal-v1.jsonl").read_bytes())
    store = database(settings, days=1e6)
    store.catch_up(ended_run=run)
    assert types(settings, "local") == ["exec", "room.created", "function.call", "room.lost"]
    assert [(a.outcome, a.note) for a in store.actions()] == [
        ("unknown", "refunded"),
        ("unknown", ""),
    ]
    if version >= 2:
        info, policy = Access(open_store(settings)).look_up("sr_" + "0" * 48)
        assert (info.note, policy.rate, rooms_used(settings)) == ("sample", 7, {"acme": 2})
    (lost,) = next(search.closed_rooms(open_store(settings), "local", ListClosedRooms()))
    assert lost.lost and lost.created
    assert events(settings, "local", text="TRUE")[0].room_name == (
        "nightly" if version >= 4 else ""
    )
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
    assert [event.room for event in events(settings, type="room.lost")] == ["early", "late"]
    assert [each.outcome for each in store.actions()] == ["completed"]
    assert rooms_used(settings) == {"t": 2} and not store.open_rooms()


def test_nodes_add_to_the_same_usage_and_keep_their_own_offsets(shared):
    def node(number):
        records = RunStore(replace(shared, home=f"{shared.home}/{number}"))
        for _ in range(15):
            for tenant in sorted("abcd", reverse=number % 2):
                records.journal.append(tenant, "", USAGE, ONE_ROOM)
            records.flush()
            records.read(AuditDatabase.open_rooms)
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
