"""What the tests of databases share. Starting one costs little, so each test has its own."""

import pytest

from sandroom import Database, DatabaseError

ENGINES = ["postgres", "sqlite", "duckdb"]
ENDLESS = {
    "postgres": "SELECT pg_sleep(600)",
    "sqlite": "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n FROM c) SELECT max(n) FROM c",
    "duckdb": "SELECT max(hash(range)) FROM range(1000000000000000)",
}


@pytest.fixture(params=ENGINES)
def db(request):
    with Database(request.param) as db:
        yield db


@pytest.fixture
def postgres():
    with Database("postgres") as db:
        yield db


def mark(db, number=1):
    return f"${number}" if db.engine == "postgres" else "?"


def numbers(count):
    """In the SQL of all three."""
    more = f"SELECT n + 1 FROM c WHERE n < {count}"
    return f"WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL {more}) SELECT n FROM c"


def one(db, sql, params=None):
    ((value,),) = db.query(sql, params).rows
    return value


def failure(call, *arguments, **options):
    with pytest.raises(DatabaseError) as raised:
        call(*arguments, **options)
    return raised.value
