"""Values lose nothing, in Python and in JSON; and the parsers on both sides of the wall."""

# ruff: noqa: F811
import json
import math
import sys
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PROJECT, cli, must, need
from support.databases import db, failure, mark, one, postgres  # noqa: F401

from sandroom import Database, Interval
from sandroom.api.database_values import check_form, from_form, to_form
from sandroom.api.databases import Page
from sandroom.workloads.databases.replies import Malformed, ReplyReader, read_result

sys.path.insert(0, str(PROJECT / "guest/python"))
from _sandroom.database import postgres as guest_postgres
from _sandroom.database import sqlite as guest_sqlite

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
TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"))
UNFOLDED = [s.map(lambda value: value.replace(fold=0)) for s in (st.times(), st.datetimes())]
SCALARS = [
    *(st.booleans(), st.integers(), st.floats(), TEXT, st.binary(), st.uuids(), st.dates()),
    *(*UNFOLDED, st.decimals(places=3, allow_nan=False, allow_infinity=False)),
    st.timedeltas(timedelta(days=-(10**8)), timedelta(days=10**8)),
    st.builds(Interval, st.integers(1, 10**6), *[st.integers(-(10**9), 10**9)] * 2),
]
VALUES = st.one_of(*SCALARS, *(st.lists(st.none() | s, min_size=1, max_size=4) for s in SCALARS))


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


@given(VALUES)
def test_the_json_form_is_exact_for_a_reader_with_only_doubles(value):
    def as_double(text):
        return int(float(text))

    form = json.loads(json.dumps(to_form(value), allow_nan=False), parse_int=as_double)
    check_form([form])
    assert repr(from_form(form)) == repr(value)


TAGS = [
    "bigint",
    "decimal",
    "float",
    "bytes",
    "date",
    "time",
    "timestamp",
    "interval",
    "uuid",
    "json",
    "struct",
    "map",
    "x",
]
JUNK = st.recursive(
    st.none() | st.integers() | st.text("0123456789-+.:eEPMDTSN[", max_size=24),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(TAGS), inner),
    max_leaves=5,
)


@given(JUNK)
def test_a_hostile_value_is_read_or_refused(value):
    with suppress(ValueError):
        check_form([value])
        from_form(value)


def reply(**page):
    return json.dumps({"id": 1, "result": {"columns": ["a"], "types": [""], **page}}).encode()


@given(st.binary() | JUNK.map(lambda value: reply(rows=[[value]])), st.integers(1, 50))
def test_replies_are_read_or_refused_however_they_are_split(data, step):
    def read(pieces):
        reader = ReplyReader(4096)
        with suppress(Malformed):
            return [read_result(r, Page) for piece in pieces for r in reader.feed(piece)]

    data += b"\n"
    assert read([data]) == read([data[at : at + step] for at in range(0, len(data), step)])


@pytest.mark.parametrize(
    "line",
    [
        b"x" * (12 << 20),
        reply(rows=[[1, 2]]),
        reply(rows=[[{"date": 1}]]),
        reply(rows=[[json.loads("[" * 100 + "]" * 100)]]),
        reply(rows=[[[[]] * 1_000_000]]),
        b'{"id": 1, "result": ' + b"[" * 100_000,
        b'{"id": 1, "result": {}, "error": {"sqlstate": "\\u001b[2J", "message": "", "hint": ""}}',
    ],
    ids=["long", "ragged", "mistyped", "deep", "many", "unclosed", "sqlstate"],
)
def test_hostile_replies(line):
    assert read_result(*ReplyReader(4096).feed(reply(rows=[[1]]) + b"\n"), Page).rows == [[1]]
    with pytest.raises(Malformed):
        read_result(*ReplyReader(10 << 20).feed(line + b"\n"), Page)


@given(st.lists(st.text(";'\"-/*$\\\n ae"), min_size=1, max_size=4))
def test_only_a_semicolon_outside_text_ends_a_statement(texts):
    statements = [f"SELECT '{text.replace(chr(39), 2 * chr(39))}' /* ;' */;" for text in texts]
    assert list(guest_sqlite.split("".join(statements) + " -- ;")) == statements
    assert guest_postgres.is_script("".join(statements) + " -- ;") == (len(texts) > 1)
    assert not guest_postgres.is_script(f"DO $x${texts[0]} $x$;")
