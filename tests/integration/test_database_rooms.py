"""The room around a database: its wall, limits, forks and owner. These need no other client."""

# ruff: noqa: F811
import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
from support import eventually
from support.databases import db, failure, numbers, one, postgres  # noqa: F401

import sandroom
from sandroom import Database, Limits, NotFoundError, SandroomWarning
from sandroom.api.operations import databases as ops
from sandroom.api.operations.rooms import CreateRoom
from sandroom.api.specs import RoomSpec
from sandroom.sdk.transport.embedded import embedded
from sandroom.service.handler import Caller

pytestmark = pytest.mark.family("database")


def dispatch(tenant, op):
    """Both ways through JSON, as for a remote caller."""
    op = msgspec.json.decode(msgspec.json.encode(op), type=type(op))
    call = embedded().dispatcher.dispatch(Caller(tenant), op)
    result = asyncio.run_coroutine_threadsafe(call, embedded()._loop).result()
    return msgspec.json.decode(msgspec.json.encode(result))


def test_sql_reaches_no_file_of_the_host(db, tmp_path):
    read, write = {
        "postgres": ("SELECT pg_read_file('{}')", "COPY (SELECT 1) TO PROGRAM 'cat > {}'"),
        "sqlite": ("ATTACH 'file:{}?mode=ro' AS a", "VACUUM INTO '{}'"),
        "duckdb": ("FROM read_csv('{}')", "COPY (SELECT 1) TO '{}'"),
    }[db.engine]
    for statement in (write, read):  # the control: both work on the room's own files
        db.execute(statement.format("/tmp/own"))
    canary = Path("/var/tmp", f"canary-{db.id}")  # a folder that a room has too, open to all
    canary.touch(0o666)
    try:
        failure(db.execute, read.format(canary))
        db.execute(write.format(canary))
        assert canary.read_bytes() == b""
    finally:
        canary.unlink()


def test_sql_reaches_no_port_of_the_host(postgres, servers):
    def dial(port):
        program = f"import socket; socket.create_connection((''127.0.0.1'', {port}))"
        return postgres.execute(f"""COPY (SELECT WHERE false) TO PROGRAM 'python -c "{program}"'""")

    dial(5432)
    failure(dial, servers.start().server_port)


def test_a_driver_that_lies_is_stopped_and_started_again():
    with Database("duckdb") as db:
        db.execute("CREATE TABLE t AS SELECT 7 AS a")
        driver = (
            embedded().wiring.registry.find("local", db.id).opened.room.instance.connection._streams
        )
        (stream,) = driver.values()
        embedded()._loop.call_soon_threadsafe(stream.on_output, 0, b'{"id": 99, "result": 1}\n')
        assert one(db, "SELECT a FROM t") == 7
        assert "malformed" in db.events(type="database.restarted")[0].detail["reason"]


@pytest.mark.parametrize("engine", ["postgres", "sqlite"])
def test_memory_and_disk_limits(engine, enforced):
    limits = Limits(memory="96MiB" if enforced.memory else None, disk="32MiB")
    with Database(engine, limits=limits) as db:
        db.execute("CREATE TABLE t AS SELECT 7 AS a")
        big = "repeat('x', 900000000)" if engine == "postgres" else "randomblob(900000000)"
        error = failure(db.query, f"SELECT length({big})")
        assert (error.sqlstate, error.stopped_by) == ("53200", "memory")
        assert one(db, "SELECT a FROM t") == 7
        fill = f"CREATE TABLE filled AS SELECT '{'x' * 1000}' AS s FROM ({numbers(60000)}) n"
        assert failure(db.execute, fill).sqlstate == "53100"
        assert one(db, "SELECT a FROM t") == 7


def test_a_database_that_cannot_start_says_why_and_leaves_no_room():
    before = embedded().wiring.registry.rooms("local")
    error = failure(Database, "postgres", limits=Limits(disk="64KiB"))
    assert "No space left" in error.message and "limits.disk" in error.hint
    assert not [room for room in embedded().wiring.registry.rooms("local") if room not in before]


def test_forks_are_apart_and_never_stale(db):
    db.execute("CREATE TABLE t (a int); INSERT INTO t VALUES (1)")
    (pending := db.transaction()).execute("INSERT INTO t VALUES (100)")
    with db.fork() as first:
        first.execute("INSERT INTO t VALUES (2)")
        pending.rollback()
        with first.fork() as second:
            first.close()
            assert one(second, "SELECT sum(a) FROM t") == 3
    for expected in (2, 3):
        db.execute("UPDATE t SET a = a + 1")
        with db.fork() as fork:
            assert one(fork, "SELECT a FROM t") == expected
    with db.fork() as fork, db.fork() as twin:
        origins = [embedded().wiring.registry.find("local", f.id).origin for f in (fork, twin)]
        assert origins[0].id == origins[1].id  # one capture
        db.close()
        assert one(twin, "SELECT a FROM t") == 3


def test_a_fork_is_consistent_while_writes_go_on(db):
    db.execute("CREATE TABLE t (id int, n int); INSERT INTO t VALUES (1, 0), (2, 0)")
    committed, stop = [0], threading.Event()

    def transfer():
        while not stop.is_set():
            with db.transaction() as tx:
                tx.execute("UPDATE t SET n = n + 1 WHERE id = 1")
                tx.execute("UPDATE t SET n = n - 1 WHERE id = 2")
            committed[0] += 1

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(transfer)
        try:
            for _ in range(3):
                before = eventually(lambda: committed[0])
                with db.fork() as fork:
                    ((total, moved),) = fork.query("SELECT sum(n), max(n) FROM t").rows
                assert total == 0 and moved >= before
        finally:
            stop.set()
        writing.result()


def test_what_a_postgres_fork_keeps(postgres):
    postgres.execute("CREATE TABLE t (id serial); INSERT INTO t DEFAULT VALUES")
    postgres.fork().close()
    postgres.execute("INSERT INTO t DEFAULT VALUES")
    with postgres.fork() as fork:
        assert one(fork, "INSERT INTO t DEFAULT VALUES RETURNING id") == 3
    postgres.execute("SET synchronous_commit = off")
    postgres.execute("INSERT INTO t DEFAULT VALUES; CREATE UNLOGGED TABLE scratch AS SELECT 1")
    with pytest.warns(SandroomWarning, match="scratch"), postgres.fork() as fork:
        assert one(fork, "INSERT INTO t DEFAULT VALUES RETURNING id") == 4
        assert one(fork, "SELECT count(*) FROM t") == 4


def test_a_database_sleeps_but_not_during_a_query():
    with Database("postgres", limits=Limits(idle=0.15)) as db:
        db.execute("CREATE TEMP TABLE t AS SELECT 7 AS a")
        db.query("SELECT pg_sleep(0.4)")
        log = [event.type for event in db.events()]
        done = len(log) - log[::-1].index("database.query.done") - 1
        assert log[done - 1] == "database.query"
        eventually(lambda: db.state == "sleeping")
        with db.fork() as fork:
            assert one(fork, "SELECT 1") == 1
        eventually(lambda: db.state == "sleeping")
        assert one(db, "SELECT a FROM t") == 7
    assert db.usage().cpu_seconds > 0


def test_the_log_has_the_sql_but_no_parameter_or_password(postgres):
    password = postgres.dsn.split(":")[2].partition("@")[0]
    failure(postgres.query, "SELECT $1::int", ["private"])
    postgres.execute("CREATE ROLE app PASSWORD 'it''s private'")
    postgres.query(f"SELECT '{password}'")
    events = postgres.events()
    assert [e.detail["sql"] for e in events if e.type == "database.query"] == [
        "SELECT $1::int",
        "CREATE ROLE app PASSWORD [redacted]",
        "SELECT '[redacted]'",
    ]
    assert "22P02" in repr(events) and "private" not in repr(events)
    assert password not in repr(events)


def test_all_belongs_to_a_tenant(room):
    mine, theirs = (dispatch(t, ops.CreateDatabase(engine="sqlite"))["id"] for t in ("a", "b"))
    params = [{"bigint": "1234567890123456789"}, {"bytes": "AA=="}, 1.0]
    page = dispatch("a", ops.QueryDatabase(database=mine, sql="SELECT ?, ?, ?", params=params))
    assert repr(page["rows"]) == repr([params])
    stream = ops.QueryDatabase(database=mine, sql=numbers(3), max_rows=2, stream=True)
    cursor = dispatch("a", stream)["cursor"]
    connection = dispatch("a", ops.BeginTransaction(database=mine))
    upload = dispatch("a", ops.UploadSeed(database=mine, data=b"SELECT 1"))
    assert [found["id"] for found in dispatch("b", ops.ListDatabases())] == [theirs]
    for op in [
        *(kind(database=mine) for kind in (ops.GetDatabase, ops.ForkDatabase, ops.CloseDatabase)),
        *(ops.ExposeDatabase(database=mine), ops.CancelSql(database=mine), stream),
        ops.FetchRows(database=theirs, cursor=cursor),
        ops.CommitTransaction(database=theirs, connection=connection),
        ops.SeedDatabase(database=theirs, upload=upload, format="sql"),
        ops.SeedDatabase(database=theirs, upload="../../etc/passwd", format="sql"),
        CreateRoom(spec=RoomSpec(databases={"URL": mine})),
    ]:
        with pytest.raises(NotFoundError):
            dispatch("b", op)
    with pytest.raises(NotFoundError, match="no database"):
        dispatch("local", ops.GetDatabase(database=room.id))
    for bad in ({"a": 1}, {"bigint": "1.5"}, {"interval": "P"}, {"bytes": "!"}):
        with pytest.raises(sandroom.InvalidRequestError, match="malformed"):
            dispatch("a", ops.QueryDatabase(database=mine, sql="SELECT ?", params=[bad]))
    last = dispatch("a", ops.FetchRows(database=mine, cursor=cursor))
    assert (last["rows"], last["cursor"]) == ([[3]], None)
    for tenant, name in (("a", mine), ("b", theirs)):
        dispatch(tenant, ops.CloseDatabase(database=name))
        assert dispatch(tenant, ops.ListDatabases()) == []


def test_postgres_from_conda_forge(restart):
    restart(postgres="conda-forge", offline=1)
    with pytest.raises(sandroom.UnsupportedError, match="SANDROOM_OFFLINE"):
        Database("postgres")
    restart(postgres="/nowhere", offline=0)
    with pytest.raises(sandroom.UnsupportedError, match="SANDROOM_POSTGRES=/nowhere"):
        Database("postgres")
    restart(postgres="conda-forge")
    with Database("postgres") as db:
        assert db.version.startswith("18.")
        db.execute("CREATE EXTENSION pgcrypto; CREATE TABLE t AS SELECT 7 AS a")
        with db.fork() as fork:
            fork.execute("SET TimeZone = 'Asia/Kolkata'")
            assert one(fork, "SELECT now() FROM t").isoformat().endswith("+05:30")
