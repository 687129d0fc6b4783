"""Statements, transactions, streams and deadlines, on each engine."""

# ruff: noqa: F811
import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually
from support.databases import ENDLESS, db, failure, mark, numbers, one, postgres  # noqa: F401

import sandroom
from sandroom import AsyncDatabase, Database, InvalidRequestError, Limits, RoomClosedError

pytestmark = pytest.mark.family("database")


def test_statements_scripts_and_parameters(db):
    result = db.execute(
        """CREATE TABLE t (id int PRIMARY KEY, name text); -- it's a; comment
        INSERT INTO t VALUES (1, 'a;b'), (2, 'a%'); /* ; */"""
    )
    assert (result.columns, result.rows, result.rowcount) == ([], [], 2)
    hostile = "'); DROP TABLE t; -- \\ 語"
    insert = f"INSERT INTO t VALUES ({mark(db)}, {mark(db, 2)})"
    assert db.execute(insert, (3, hostile)).rowcount == 1
    result = db.query(f"SELECT id, name, id FROM t WHERE name LIKE 'a%' OR id = {mark(db)}", [3])
    assert result.columns == ["id", "name", "id"] and not result.truncated
    assert sorted(result.rows) == [(1, "a;b", 1), (2, "a%", 2), (3, hostile, 3)]
    assert db.query("SELECT id FROM t WHERE id > 9").columns == ["id"]
    assert db.execute("WITH x AS (SELECT 1) UPDATE t SET name = 'z' WHERE id < 3").rowcount == 2
    assert db.query("DELETE FROM t WHERE id = 3 RETURNING name").rows == [(hostile,)]
    assert db.query("SELECT 1; SELECT '語;' ; ; -- the; end").rows == [("語;",)]
    assert db.query("SELECT id FROM t ORDER BY -id -- the end").rows == [(2,), (1,)]
    for sql in ("", "-- nothing", "CREATE TABLE u (a int)", "ALTER TABLE u ADD b int"):
        assert db.execute(sql).columns == [], sql
    if db.engine != "postgres":
        assert one(db, "SELECT $a + $b", {"a": 1, "b": 2}) == 3


def test_errors_have_the_same_sqlstate_on_every_engine(db):
    db.execute("CREATE TABLE t (a int PRIMARY KEY, b int NOT NULL CHECK (b > 0))")
    db.execute("INSERT INTO t VALUES (1, 1)")
    for sql, sqlstate in {
        "SELEC 1": "42601",
        "SELECT * FROM missing": "42P01",
        "SELECT missing FROM t": "42703",
        "SELECT missing(1)": "42883",
        "CREATE TABLE t (a int)": "42P07",
        "INSERT INTO t VALUES (1, 1)": "23505",
        "INSERT INTO t VALUES (2, NULL)": "23502",
        "INSERT INTO t VALUES (2, 0)": "23514",
        'SELECT * FROM "\x1b[2J"': "42P01",
    }.items():
        error = failure(db.query, sql)
        assert error.sqlstate == sqlstate and sqlstate in str(error), error
        assert "\x1b" not in str(error)
    assert failure(db.query, f"SELECT {mark(db)}; SELECT 2", [1]).sqlstate == "42601"
    failure(db.query, f"SELECT {mark(db)}", [1, 2] if db.engine != "postgres" else {"a": 1})
    assert one(db, "SELECT count(*) FROM t") == 1


def test_bad_requests():
    with pytest.raises(InvalidRequestError, match="Did you mean 'postgres'"):
        Database("postgre")
    with pytest.raises(sandroom.UnsupportedError, match="isolate"):
        Database("sqlite", wall="isolate")
    with Database("SQLite") as db:
        for arguments in (["SELECT 1\0"], [None], ["SELECT ?", "a"], ["SELECT ?", [object()]]):
            with pytest.raises(InvalidRequestError):
                db.query(*arguments)
        for options in ({"max_rows": 0}, {"timeout": "soon"}):
            with pytest.raises(InvalidRequestError):
                db.query("SELECT 1", **options)
        with pytest.raises(InvalidRequestError, match="Unicode"):
            db.query("SELECT ?", ["\ud800"])
        assert one(db, "SELECT 1") == 1
    db.close()
    assert db.state == "closed"
    with pytest.raises(RoomClosedError):
        db.query("SELECT 1")


def test_transactions(db):
    db.execute("CREATE TABLE t (a int PRIMARY KEY)")
    with db.transaction() as tx:
        tx.execute("INSERT INTO t VALUES (1)")
        assert (one(tx, "SELECT count(*) FROM t"), one(db, "SELECT count(*) FROM t")) == (1, 0)
    assert failure(tx.execute, "INSERT INTO t VALUES (2)").sqlstate == "25P01"
    with pytest.raises(KeyError), db.transaction() as tx:
        tx.execute("INSERT INTO t VALUES (2)")
        raise KeyError
    (tx := db.transaction()).execute("INSERT INTO t VALUES (2)")
    tx.close()
    with db.connect() as connection:
        connection.execute("CREATE TEMP TABLE own (a int)")
        failure(db.query, "SELECT * FROM own")
        with connection.transaction() as tx:
            tx.execute("INSERT INTO own VALUES (1)")
            assert failure(connection.transaction).sqlstate == "25001"
        connection.transaction().execute("INSERT INTO t VALUES (2)")
    assert failure(connection.query, "SELECT 1").sqlstate == "08003"
    with db.transaction() as tx:
        tx.execute("INSERT INTO t VALUES (2); COMMIT")
        assert failure(tx.execute, "INSERT INTO t VALUES (3)").sqlstate == "25P01"
    assert db.query("SELECT a FROM t ORDER BY a").rows == [(1,), (2,)]


def test_a_commit_that_rolled_back_is_an_error(db):
    db.execute("CREATE TABLE t (a int PRIMARY KEY)")
    breaking = f"INSERT {'OR ROLLBACK' * (db.engine == 'sqlite')} INTO t VALUES (1)"
    (tx := db.transaction()).execute("INSERT INTO t VALUES (1)")
    failure(tx.execute, breaking)
    assert failure(tx.execute, "INSERT INTO t VALUES (2)").sqlstate in ("25P01", "25P02")
    assert failure(tx.commit).sqlstate == "40000"
    db.execute("BEGIN; INSERT INTO t VALUES (1)")
    failure(db.execute, breaking)
    assert failure(db.execute, "/* now */ commit").sqlstate in ("40000", "25P01")
    assert one(db, "SELECT count(*) FROM t") == 0


def test_a_deferred_constraint_fails_the_commit(postgres):
    postgres.execute("CREATE TABLE t (a int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    assert failure(postgres.execute, "INSERT INTO t VALUES (1), (1)").sqlstate == "23505"
    (tx := postgres.transaction()).execute("INSERT INTO t VALUES (1), (1)")
    assert failure(tx.commit).sqlstate == "23505"


def test_the_row_cap_is_flagged_and_a_stream_goes_past_it(db):
    result = db.query(numbers(5), max_rows=5)
    assert (result.rowcount, result.truncated) == (5, False)
    result = db.query(numbers(6), max_rows=5)
    assert (result.rows[-1], result.rowcount, result.truncated) == ((5,), 5, True)
    huge = "SELECT * FROM range(1000000000000)" if db.engine == "duckdb" else numbers(10**9)
    assert len(db.query(huge).rows) == 10_000

    db.execute("CREATE TABLE t (n int)")
    source = "SELECT range + 1 FROM range(12000)" if db.engine == "duckdb" else numbers(12000)
    result = db.query(f"INSERT INTO t {source} RETURNING n", max_rows=2)
    assert (len(result.rows), result.rowcount, result.truncated) == (2, 12000, True)
    assert db.execute("SELECT * FROM t").rowcount == 12000
    seen = []
    for (n,) in db.stream(f"SELECT n FROM t WHERE n > {mark(db)} ORDER BY n", [0]):
        seen.append(n if n % 5000 else one(db, f"SELECT {n}"))
    assert seen == list(range(1, 12001))

    with db.transaction() as tx:
        next(rows := tx.stream("SELECT * FROM t"))
        tx.execute("DELETE FROM t")
        assert failure(list, rows).sqlstate == "24000"
    assert list(db.stream("SELECT * FROM t")) == []
    assert failure(list, db.stream("SELECT * FROM missing")).sqlstate == "42P01"


def test_connections_are_capped_and_given_back():
    with Database("sqlite") as db:
        for _ in range(40):
            next(db.stream(numbers(3000)))
            db.transaction().commit()
        held = [eventually(db.connect) for _ in range(30)]
        held += [db.transaction(), db.transaction()]
        assert failure(db.connect).sqlstate == "53300"
        held.pop().close()
        assert one(db.connect(), "SELECT 1") == 1


@pytest.mark.parametrize("engine", ["postgres", "sqlite"])
def test_a_page_fits_in_the_output_limit(engine):
    with Database(engine, limits=Limits(output="8KiB")) as db:
        wide = f"SELECT '{'x' * 1000}' FROM ({numbers(50)}) n"
        result = db.query(wide)
        assert (len(result.rows), result.truncated) == (8, True)
        assert len(list(db.stream(wide))) == 50
        too_wide = f"SELECT '{'x' * 200_000}'"
        assert db.query(too_wide).truncated
        assert failure(list, db.stream(too_wide)).sqlstate == "54000"


def test_timeout_and_cancel_keep_the_connection(db):
    db.execute("CREATE TEMP TABLE kept (a int)")
    error = failure(db.query, ENDLESS[db.engine], timeout=0.1)
    assert (error.sqlstate, error.stopped_by) == ("57014", "timeout")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(failure, db.query, ENDLESS[db.engine])
        eventually(lambda: db.cancel() or running.done())
    assert (running.result().sqlstate, running.result().stopped_by) == ("57014", None)
    assert db.query("SELECT * FROM kept").rows == []


def test_a_statement_that_ignores_the_cancel_still_stops(postgres):
    postgres.execute("CREATE TABLE t AS SELECT 7 AS a")
    stubborn = """DO $$ BEGIN LOOP BEGIN PERFORM pg_sleep(600);
        EXCEPTION WHEN query_canceled THEN NULL; END; END LOOP; END $$"""
    assert failure(postgres.execute, stubborn, timeout=0.1).stopped_by == "timeout"
    assert one(postgres, "SELECT a FROM t") == 7
    assert not postgres.events(type="database.restarted")

    frozen = f"COPY t TO PROGRAM 'kill -STOP {one(postgres, 'SELECT pg_backend_pid()')}; sleep 600'"
    (tx := postgres.transaction()).execute("INSERT INTO t VALUES (8)")
    assert failure(postgres.execute, frozen, timeout=0.2).stopped_by == "timeout"
    assert failure(tx.commit).sqlstate == "08006"
    assert one(postgres, "SELECT a FROM t") == 7
    assert len(postgres.events(type="database.restarted")) == 1


def test_a_lost_transaction_is_never_silently_continued(postgres):
    postgres.execute("CREATE TABLE t (a int)")
    postgres.execute("BEGIN; INSERT INTO t VALUES (1)")
    pid = one(postgres, "SELECT pg_backend_pid()")
    with postgres.connect() as other:
        other.query("SELECT pg_terminate_backend($1)", [pid])
        eventually(lambda: not other.query(f"SELECT FROM pg_stat_activity WHERE pid = {pid}").rows)
    assert failure(postgres.execute, "INSERT INTO t VALUES (2)").sqlstate == "08006"
    assert one(postgres, "SELECT count(*) FROM t") == 0


def test_copy_needs_no_client(postgres):
    postgres.execute("CREATE TABLE t AS SELECT 1 AS a, 'x' AS b")
    assert postgres.query("COPY t TO STDOUT (FORMAT csv)").rows == [("1,x",)]
    for sql in ("COPY t FROM STDIN", "SELECT 1; COPY t FROM STDIN"):
        assert "seed()" in failure(postgres.query, sql).message
    assert one(postgres, "SELECT count(*) FROM t") == 1


def test_threads_share_a_database(db):
    db.execute("CREATE TABLE t (a int)")
    together = threading.Barrier(4)

    def work(number):
        together.wait()
        for _ in range(5):
            with db.transaction() as tx:
                tx.execute(f"INSERT INTO t VALUES ({mark(db)})", [number])
            assert one(db, f"SELECT {number}") == number

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert one(db, "SELECT sum(a) FROM t") == 30


def test_async():
    async def main():
        async with AsyncDatabase("postgres") as db:
            await db.execute("CREATE TABLE t (a int)")
            async with db.transaction() as tx:
                await tx.execute("INSERT INTO t SELECT generate_series(1, 3000)")
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.2), db.transaction() as tx:
                    await tx.execute("DELETE FROM t")
                    await tx.query(ENDLESS["postgres"])
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(db.query(ENDLESS["postgres"]), 0.1)
            connection = await db.connect()
            await connection.execute("BEGIN; LOCK t NOWAIT; END")
            async with await db.fork() as fork, sandroom.AsyncRoom(databases={"A": fork}) as room:
                assert sum([a async for (a,) in fork.stream("SELECT a FROM t")]) == 4501500
                assert (await room.exec("echo $A")).stdout.startswith("postgresql://")
            running = asyncio.create_task(db.query(ENDLESS["postgres"]))
            await connection.query("SELECT 1")
        with pytest.raises(RoomClosedError):
            await running

    asyncio.run(main())
