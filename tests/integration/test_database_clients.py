"""PostgreSQL's own clients, on the host and in other rooms."""

# ruff: noqa: F811
import select
from urllib.parse import urlsplit

import psycopg
import pytest
import sqlalchemy
from support import eventually, must, need
from support.databases import one, postgres  # noqa: F401

from sandroom import Database, Limits, Room, RoomClosedError, UnsupportedError

pytestmark = pytest.mark.family("database")


def test_psql_and_sqlalchemy(postgres):
    need("psql")
    must("psql", postgres.dsn, "-c", "CREATE TABLE t AS SELECT 7 AS a")
    engine = sqlalchemy.create_engine(postgres.dsn)
    with engine.begin() as connection:
        table = sqlalchemy.Table("t", sqlalchemy.MetaData(), autoload_with=connection)
        connection.execute(table.insert().values(a=8))
    engine.dispose()
    assert one(postgres, "SELECT sum(a) FROM t") == 15
    assert postgres.usage().network_received > 0


def test_each_database_has_its_own_password(postgres):
    psycopg.connect(postgres.dsn).close()
    with postgres.fork() as fork:
        ours, theirs = urlsplit(fork.dsn), urlsplit(postgres.dsn)
        assert ours.hostname == "127.0.0.1" and len(ours.password) >= 32
        psycopg.connect(fork.dsn).close()
        for password in (theirs.password, ""):
            with pytest.raises(psycopg.OperationalError, match="password"):
                psycopg.connect(fork.dsn, password=password)
    with pytest.raises(psycopg.OperationalError, match="refused"):
        psycopg.connect(fork.dsn)


def test_a_client_wakes_the_database_and_keeps_it_awake_only_for_a_statement():
    with Database(limits=Limits(idle=0.15)) as db:
        dsn = db.dsn
        eventually(lambda: db.state == "sleeping")
        with psycopg.connect(dsn) as connection:
            eventually(lambda: db.state == "sleeping")
            now = "date_part('epoch', clock_timestamp())"
            start, _, end = connection.execute(f"SELECT {now}, pg_sleep(0.8), {now}").fetchone()
            slept = [event.time for event in db.events(type="room.slept")]
            assert end - start > 0.7 and slept[0] < start
            assert not [time for time in slept if start < time < end]


def test_a_database_stays_awake_for_a_statement_that_it_is_slow_to_read():
    with Database(limits=Limits(idle=0.05)) as db, psycopg.connect(db.dsn) as connection:
        backend, room = connection.info.backend_pid, Room.connect(db.id)
        assert room.exec(f"kill -STOP {backend}; (sleep 0.5; kill -CONT {backend}) &").ok
        connection.pgconn.send_query(b"SELECT 1")
        assert select.select([connection], [], [], 60)[0]
        connection.close()


def test_a_room_gets_that_database_and_nothing_else(postgres):
    need("psql")
    with Database() as other, Room(databases={"DATABASE_URL": postgres}) as room:
        assert room.exec("psql $DATABASE_URL -c 'CREATE TABLE t AS SELECT 7 AS a'").ok
        assert one(postgres, "SELECT a FROM t") == 7
        for dsn in (other.dsn, postgres.dsn):  # the host's loopback is not the room's
            assert "refused" in room.exec(["psql", dsn, "-c", "SELECT 1"]).stderr
        assert "PROXY" not in room.exec("env").stdout
        assert urlsplit(postgres.dsn).password not in repr(room.events())
        with room.fork() as fork:
            assert fork.exec("psql $DATABASE_URL -Atc 'SELECT a FROM t'").stdout == "7\n"
        clients = [e.detail["client"] for e in postgres.events(type="database.connection")]
        assert clients[0] == room.id and clients[-1] == fork.id
        postgres.close()
        assert not room.exec("psql $DATABASE_URL -c 'SELECT 1'").ok
    with pytest.raises(RoomClosedError):
        Room(databases={"DATABASE_URL": postgres.id})


def test_an_engine_without_a_server_says_so():
    with Database("sqlite") as db:
        for use in (lambda: db.dsn, lambda: Room(databases={"DATABASE_URL": db})):
            with pytest.raises(UnsupportedError, match="no server"):
                use()
