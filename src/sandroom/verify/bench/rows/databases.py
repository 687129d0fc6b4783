"""The contenders of the rows for databases. Each is timed up to the answer to its first query."""

import asyncio
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from sandroom import Database
from sandroom.verify.bench.rows.work import Work, expect

ROWS = 500_000
SEED = f"""
CREATE TABLE orders (id bigint PRIMARY KEY, customer int NOT NULL, total numeric, note text);
INSERT INTO orders SELECT n, n % 9973, n / 100.0, repeat(md5(n::text), 4)
FROM generate_series(1, {ROWS}) n;
CREATE INDEX ON orders (customer);
ANALYZE orders"""
LAST_ORDER = f"SELECT customer FROM orders WHERE id = {ROWS}"
NOBODY = 65534


def postgres_room() -> Work:
    def work() -> float:
        started = time.perf_counter()
        with Database("postgres") as db:
            expect(db.query("SELECT 1").rows == [(1,)])
            return time.perf_counter() - started

    yield work


def postgres_room_without_pool() -> Work:
    os.environ["SANDROOM_POOL"] = "0"
    yield from postgres_room()


def initdb_and_start() -> Work:
    """The same programs with no sandbox, and as quick as they get: no syncing, and no pg_ctl."""
    import psycopg

    from sandroom.api.settings import Settings
    from sandroom.images.tools.postgres import find_postgres

    programs = asyncio.run(find_postgres(Settings.from_environment())).server.parent
    how: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": "/"}
    how |= {"user": NOBODY} if os.geteuid() == 0 else {}  # it refuses to run as root

    def first_query(folder: Path, server: subprocess.Popen[Any]) -> None:
        status = folder / "data/postmaster.pid"
        while not (status.exists() and "\nready" in status.read_text()):
            expect(server.poll() is None)
            time.sleep(0.001)
        with psycopg.connect(host=str(folder), user="postgres") as connection:
            expect(connection.execute("SELECT 1").fetchall() == [(1,)])

    def work() -> float:
        folder = Path(tempfile.mkdtemp())
        os.chown(folder, how.get("user", -1), -1)
        started = time.perf_counter()
        initdb: list[Any] = [programs / "initdb", "--no-sync", "-U", "postgres", "-A", "trust"]
        subprocess.run([*initdb, folder / "data"], check=True, **how)
        postgres: list[Any] = [programs / "postgres", "-F", "-h", "", "-k", folder]
        try:
            with subprocess.Popen([*postgres, "-D", folder / "data"], **how) as server:
                try:
                    first_query(folder, server)
                    return time.perf_counter() - started
                finally:
                    server.terminate()
        finally:
            shutil.rmtree(folder)

    yield work


def seeded() -> Database:
    db = Database("postgres")
    db.execute(SEED)
    expect(db.query(LAST_ORDER).rows == [(ROWS % 9973,)])
    return db


def time_fork(db: Database) -> float:
    started = time.perf_counter()
    with db.fork() as fork:
        expect(fork.query(LAST_ORDER).rows == [(ROWS % 9973,)])
        return time.perf_counter() - started


def database_seeding() -> Work:
    """Rows that the server makes itself, which is quicker than loading a file."""

    def work() -> float:
        started = time.perf_counter()
        with seeded() as db:
            taken = time.perf_counter() - started
            expect(db.query("SELECT pg_total_relation_size('orders')").rows[0][0] >= 100 << 20)
            return taken

    yield work


def database_fork() -> Work:
    with seeded() as db:
        yield lambda: time_fork(db)


def database_fork_without_pool() -> Work:
    os.environ["SANDROOM_POOL"] = "0"
    yield from database_fork()


def first_database_fork() -> Work:
    def work() -> float:
        with seeded() as db:
            return time_fork(db)

    yield work


def database_fork_after_a_change() -> Work:
    """One row of the large table changes before each fork."""

    def work() -> float:
        expect(db.execute("UPDATE orders SET total = total + 1 WHERE id = 1").rowcount == 1)
        return time_fork(db)

    with seeded() as db:
        time_fork(db)
        yield work
