"""The JSON form of database values, and the parsers on both sides of the wall."""

import json
from contextlib import suppress

import pytest
from _sandroom.database import postgres as guest_postgres
from _sandroom.database import sqlite as guest_sqlite
from hypothesis import given
from hypothesis import strategies as st
from support.database_values import VALUES

from sandroom.api.database_values import check_form, from_form, to_form
from sandroom.api.databases import Page
from sandroom.workloads.databases.replies import Malformed, ReplyReader, read_result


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
