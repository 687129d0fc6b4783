"""JSON that is written and read in pieces is the same as JSON that is handled whole."""

import asyncio
import datetime
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sandroom import InvalidRequestError, TooLargeError
from sandroom.api import json_decoder, tagged, wire
from sandroom.api.databases import Page
from sandroom.api.json_encoder import PIECE, Encoder, Text, size_of
from sandroom.api.results import Cell, Result
from sandroom.api.slices import run_at_once
from sandroom.server.rpc.frames import LargeFrame, frame_of, with_basic_tags

TEXTS = st.text('a"\\,:[]{}u\n é語😀\udc80', max_size=30)
SCALARS = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.just(1.5e-7) | TEXTS


def trees(leaves):
    return st.recursive(leaves, lambda it: st.lists(it) | st.dictionaries(TEXTS, it), max_leaves=15)


def in_pieces(data, piece):
    return run_at_once(json_decoder.decode(data, lambda text, _: json.loads(text.decode()), piece))


@given(trees(SCALARS | st.binary() | st.binary().map(Text)), st.integers(1, 300))
@example([Page(rows=[[1, "a"]] * 9), {1: "é" * 99}, Text("語".encode() * 50 + b"\xe8")], 64)
def test_pieces_join_to_the_whole(value, piece):
    joined = b"".join(Encoder(piece=piece).pieces(value))
    assert json.loads(joined) == json.loads(Encoder().whole(value))


@given(trees(SCALARS), st.integers(16, 60), st.booleans(), st.sampled_from([None, 1]))
@example(json.loads("[" * 12 + '"a",1' + "]" * 11 + ",2]"), 40, True, None)
@example(["a" * n + "😀\ud83d" for n in range(20)], 16, True, None)
def test_json_is_the_same_however_it_is_cut(value, piece, escapes, indent):
    text = json.dumps(value, ensure_ascii=escapes, indent=indent)
    assert in_pieces(text.encode(errors="backslashreplace"), piece) == value


def test_every_small_damage_is_judged_as_the_standard_library_does():
    def outcome(read, *arguments):
        try:
            return read(*arguments)
        except ValueError:
            return ValueError

    whole = b'{"a":[1,[],{"b":"x\\"y\\u00e9 and more"},[2,3], null ],"c":{"d":-1e3,"":"]"}} '
    for at in range(len(whole)):
        for mark in [b"", *(bytes([byte]) for byte in b',:"\\[]{} 1')]:
            for data in (whole[:at] + mark + whole[at:], whole[:at] + mark + whole[at + 1 :]):
                assert outcome(in_pieces, data, 16) == outcome(json.loads, data), data


def test_no_step_works_on_more_than_a_piece():
    value = {"rows": [[n, "x"] for n in range(20_000)], "text": "y" * 500_000}
    pieces = list(Encoder().pieces(value))
    assert max(map(len, pieces)) < 3 * PIECE
    sizes = []

    def parse(text, depth):
        sizes.append(len(text))
        return json.loads(text)

    assert run_at_once(json_decoder.decode(b"".join(pieces), parse)) == value
    assert max(sizes) <= json_decoder.PIECE + 2 and len(sizes) < 200


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (b"[" + b"0," * wire.MAX_ITEMS + b"0]", TooLargeError, "items"),
        (b"[" * 60 + b"[[[[[]]]]]," * 2000 + b"0" + b"]" * 60, InvalidRequestError, "nested"),
        (b"[" + b"0," * 20_000 + b"NaN]", InvalidRequestError, "NaN"),
    ],
    ids=["items", "depth", "constant"],
)
def test_a_large_request_has_the_same_bounds(data, error, words):
    with pytest.raises(error, match=words):
        asyncio.run(wire.load(data))


@pytest.mark.parametrize("attach", [False, True])
@pytest.mark.parametrize("odd", [0, datetime.date(2024, 2, 29)])
def test_a_large_result_crosses_in_fragments(attach, odd):
    data, value = bytes(range(256)) * 1200, [*range(5000), {"a": ["b" * 40_000, odd]}]
    cell = Cell(exit_code=0, stdout_bytes=data, stderr_bytes=b"a" * 50_000, value=value)
    frame = run_at_once(frame_of(asyncio.run(wire.reply_of(cell)), 0, attach=attach))
    joined = b"".join(frame.fragments())
    assert frame.is_binary == attach
    sent = joined if attach else joined.decode()
    assert wire.read_message(sent).value["stdout"] == cell.stdout
    assert wire.result_from(Cell, *wire.read_message(sent)) == cell
    assert asyncio.run(wire.load_result(Cell, *wire.read_message(sent))) == cell


@pytest.mark.parametrize("item", [0, [], "a" * 20, b"a" * 5000], ids=lambda it: type(it).__name__)
def test_a_frame_counts_as_little_more_than_its_reader_acknowledges(item):
    """Or a session would pause at 8 MiB, while its client has not read the 1 MiB for an ack."""
    value = [item] * (150_000 // len(item or "0"))
    frame = run_at_once(frame_of(value, run_at_once(size_of(value)), attach=True))
    sent = b"".join(frame.fragments()) if isinstance(frame, LargeFrame) else frame
    assert len(frame) <= 2 * len(sent)


def test_output_counts_once_as_text_and_bytes():
    reply = asyncio.run(wire.reply_of(Result(exit_code=0, stdout_bytes=b"\xff" * 100_000)))
    assert 100_000 < run_at_once(size_of({"result": reply})) < 110_000


def test_a_client_that_asks_for_no_tags_gets_only_the_basic_ones():
    value = [datetime.date(2024, 2, 29), {1: {b"a"}}, {1: 0, "1": 0}, {"$sandroom": 1}, "\udc80"]
    assert with_basic_tags(tagged.encode({"value": value})["value"]) == [
        "2024-02-29",
        {"1": [{"$sandroom": ["bytes", "YQ=="]}]},
        [[1, 0], ["1", 0]],
        {"$sandroom": ["entries", [("$sandroom", 1)]]},
        "\udc80",
    ]
