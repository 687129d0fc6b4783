"""Values lose nothing, in Python and in JSON; and the parsers on both sides of the wall."""

# ruff: noqa: F811
import math
import sys
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given, settings
from support import cli, must, need
from support.database_values import VALUES
from support.databases import db, failure, mark, one, postgres  # noqa: F401

from sandroom import Database, Interval

pytestmark = pytest.mark.family("database")

sys.path.pop(0)

ZONE = timezone(timedelta(hours=5, minutes=30))
EVERYWHERE = [None, 0, -(2**63), 2**63 - 1, 0.1, 1e308, math.inf, "", "語\n'\\", b"", b"\0\xff"]
TYPED = [
    *(True, Decimal("12345678901234567890.123456789010"), math.nan),
    *(date(1, 1, 1), time(23, 59, 59, 999999), time(1, 2, tzinfo=ZONE)),
    *(datetime(2024, 2, 29, 1, 2, 3, 4), UUID(int=7), timedelta(days=-3, microseconds=5)),
    *(Interval(-14, 3, -360_001_500_000), {"a": [1, 0.5, None], "b": 10**30}),
    *([1, None, 2**60], [["a", 'b"\\,{'], ["NULL", None]], [b"\\"], [Interval(1)], [math.nan]),
]


def test_parameters_come_back_as_they_went(db):
    for value in EVERYWHERE + TYPED * (db.engine != "sqlite"):
        assert repr(one(db, f"SELECT {mark(db)}", [value])) == repr(value)
    if db.engine != "sqlite":
        assert all(one(db, f"SELECT {mark(db)}", [n]) == n for n in (2**100, -(10**60)))
        moment = datetime(2024, 1, 1, 12, tzinfo=ZONE)
        assert repr(one(db, f"SELECT {mark(db)}", [moment])) == repr(moment.astimezone(UTC))
        for sql, expected in {
            "INTERVAL '1 month'": Interval(months=1),
            "INTERVAL '36 hours'": timedelta(hours=36),
            "'infinity'::date": "infinity",
            "'-infinity'::timestamptz": "-infinity",
            "'20000-01-01'::date": "20000-01-01",
            "'24:00'::time": "24:00:00",
            "1.1::real": 1.1,
            "'[0.1, 0.12345678901234567891]'::json": [0.1, Decimal("0.12345678901234567891")],
        }.items():
            assert repr(one(db, f"SELECT {sql}")) == repr(expected)
        db.execute("SET TimeZone = 'Asia/Kolkata'")
        assert one(db, f"SELECT {mark(db)}", [moment]).isoformat() == moment.isoformat()


def test_postgres_types(postgres):
    postgres.execute("CREATE TYPE mood AS ENUM ('a b', 'c'); CREATE DOMAIN big AS int8")
    result = postgres.query(
        """SELECT '{a b,c}'::mood[], '{7}'::big[], '[0:1]={1,2}'::int[], '{}'::text[],
        '10.0.0.0/8'::inet, 'NaN'::numeric::text, 10::numeric ^ 5000, '0001-01-01 BC'::date"""
    )
    expected = (["a b", "c"], [7], "[0:1]={1,2}", [], "10.0.0.0/8", "NaN", 10**5000)
    assert result.rows == [(*expected, "0001-01-01 BC")]
    assert result.types[:5] == ["mood[]", "big[]", "int4[]", "text[]", "inet"]
    assert one(postgres, "SELECT $1::numeric", [10**5000]) == 10**5000
    assert one(postgres, "SELECT 'NaN'::numeric").is_nan()
    assert one(postgres, "SELECT 'c'::mood = $1 AND NOT 1 = ANY($2)", ["c", []])
    postgres.execute("SET bytea_output = escape; SET DateStyle = 'SQL, DMY'")
    assert postgres.query(r"SELECT '\x005c41'::bytea, '2024-02-01'::date").rows == [
        (b"\0\\A", "01/02/2024")
    ]
    assert failure(postgres.query, "SELECT $1", [[1, "a"]]).sqlstate == "42804"
    assert "$1" in failure(postgres.query, "SELECT %s", [1]).hint


def test_duckdb_types():
    with Database("duckdb") as db:
        nested = "[{'size': INTERVAL 1 MONTH, 'm': MAP {1: 1.50}}], [1, 2]::INT[2], ROW(1, NULL)"
        assert db.query(f"SELECT {nested}").rows == [
            ([{"size": Interval(1), "m": {1: Decimal("1.50")}}], [1, 2], [1, None])
        ]
        nanoseconds = "2024-01-01T00:00:00.123456789"
        assert one(db, f"SELECT '{nanoseconds}'::TIMESTAMP_NS") == nanoseconds
        assert failure(db.query, "SELECT ?", [Decimal("1." + "1" * 50)]).sqlstate == "22003"
        assert db.query('SELECT 5 AS "Count"').rows == [(5,)]
        db.execute("CREATE TABLE t AS FROM (VALUES ('a', 1), ('b', 2)) v(k, n); SET threads = 1")
        assert db.query("PIVOT t ON k USING sum(n)").rows == [(1, 2)]
        assert [row[0] for row in db.query("DESCRIBE t").rows] == ["k", "n"]


def test_sqlite_refuses_what_it_would_lose():
    with Database("sqlite") as db:
        for value in (math.nan, 2**63, [1]):
            failure(db.query, "SELECT ?", [value])
        assert one(db, "SELECT ?", [Decimal("1.10")]) == "1.10"
        assert one(db, "SELECT CAST(x'ff' AS text)") == b"\xff"


def test_any_value_survives_postgres(postgres):
    @settings(max_examples=300)
    @given(VALUES.filter(lambda value: not isinstance(value, list) or any(value)))
    def check(value):
        returned = one(postgres, "SELECT $1", [value])
        assert returned == value or repr(returned) == repr(value)

    check()


def test_every_digit_reaches_javascript():
    need("node")
    printed = cli("db", "query", "--json", "SELECT 1234567890123456789, 0.10, 7, now()").stdout
    script = """const [big, decimal, small, now] = JSON.parse(process.argv[1]).rows[0];
        const isDate = Date.parse(now.timestamp) > 0;
        console.log(BigInt(big.bigint) + 1n, decimal.decimal, small, isDate)"""
    assert must("node", "-e", script, printed) == "1234567890123456790n 0.10 7 true\n"
