"""What the host makes of an interpreter's output."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandroom import Cell
from sandroom.rooms.features.cell_messages import MARKER, Message, MessageReader
from sandroom.rooms.features.transcript import Recorder

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
texts = st.lists(st.sampled_from([b"a", b"\n", b"+", MARKER[:1], MARKER[:-1]])).map(b"".join)


def read(reader, data, size):
    parts = []
    for start in range(0, len(data), size):
        parts += reader.feed(data[start : start + size])
    return [*parts, reader.flush()]


@quick
@given(st.lists(st.tuples(texts, st.text("{}a +"))), texts, st.integers(1, 30))
def test_text_and_messages_are_the_same_however_they_are_split(pairs, last, size):
    data, expected = b"", b""
    for text, body in pairs:
        first, rest = body[:2].encode(), body[2:].encode()
        data += MARKER + b"1+" + first + b"\n" + text + MARKER + b"1 " + rest + b"\n"
        expected += text + b"<" + body.encode() + b">"
    parts = read(MessageReader(10_000), data + last, size)
    found = b"".join(b"<%s>" % it.json if isinstance(it, Message) else it for it in parts)
    assert found == expected + last


def test_two_writers_can_interleave_and_a_large_message_is_dropped():
    lines = [b"1+a", b"2+b", b"1 c", b"3 " + b"x" * 99, b"junk", b"2 d"]
    parts = read(MessageReader(50), b"".join(MARKER + line + b"\n" for line in lines), 7)
    assert [part.json for part in parts[:-1]] == [b"ac", None, None, b"bd"]


def message(kind="display", **fields):
    return MARKER + b"0 " + json.dumps({"type": kind, **fields}).encode() + b"\n"


def run(*writes, limit=1000, emit=None):
    recorder = Recorder(limit, limit)
    transcript = recorder.begin_cell(emit, True)
    for write in writes:
        recorder(*write if isinstance(write, tuple) else (1, write))
    recorder.end_cell()
    stdout, stderr = map(bytes, transcript.capture.kept.values())
    return Cell(
        exit_code=0,
        stdout_bytes=stdout,
        stderr_bytes=stderr,
        truncated=transcript.capture.truncated,
        background=recorder.take_background()[0],
        **transcript.fields(),
    )


def test_a_character_that_is_split_stays_whole():
    cell = run(b"a\xc3", (2, b"b"), b"\xa9" + MARKER[:2], (4, b"late"))
    assert [event.text for event in cell.events] == ["a", "b", "é" + MARKER[:2].decode()]
    assert [(event.type, event.text) for event in cell.background] == [("stderr", "late")]


def test_what_is_replaced_counts_only_against_the_stream():
    updates = [message("update", data={"a": str(n)}, display_id="d") for n in range(99)]
    cell = run(*updates)
    assert (cell.outputs, cell.truncated) == ([{"a": "98"}], False)
    streamed = []
    cell = run(*updates, emit=lambda _, data: streamed.append(data))
    assert cell.outputs == [{"a": "98"}] and cell.truncated and 5 < len(streamed) < 20


def test_an_update_counts_for_each_place_that_it_fills():
    places = [message(data={"a": ""}, display_id="d")] * 5
    cell = run(*places, message("update", data={"a": "x" * 500}, display_id="d"))
    assert cell.truncated and cell.outputs == [{"a": ""}] * 5


@pytest.mark.parametrize(
    "data",
    [
        '{"text/html": 1}',
        '{"a/json": 1e999}',
        '{"a/json": ' + "[" * 60 + "]" * 60 + "}",
        '{"a/json": ' + "[" * 9999 + "]" * 9999 + "}",
        '{"a/json": [' + "[]," * 400_000 + "0]}",
    ],
    ids=["type", "infinite", "deep", "deeper", "many"],
)
def test_a_malformed_display_is_left_out(data):
    cell = run(MARKER + b'0 {"type": "display", "data": %s}\n' % data.encode(), b"a", limit=1 << 22)
    assert (cell.outputs, cell.truncated, cell.stdout) == ([], True, "a")


def test_the_order_is_bounded_and_loses_no_text():
    cell = run(*[b"a", (2, b"b")] * 15_000, limit=1 << 20)
    assert len(cell.order) == 20_000
    assert sorted("".join(event.text for event in cell.events)) == sorted("ab" * 15_000)
