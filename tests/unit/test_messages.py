"""How messages are framed and encoded: in RPC, for E2B's SDKs, and from an isolate."""

import asyncio
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sandroom
from sandroom import FunctionError
from sandroom.api import results, wire
from sandroom.api.operations import rooms as ops
from sandroom.api.replay_buffer import ReplayBuffer
from sandroom.rooms.doors.fetch import _request
from sandroom.server.e2b import connect


@given(st.lists(st.binary(max_size=30), max_size=5), st.integers(1, 20))
def test_frames_are_the_same_however_they_arrive(frames, step):
    data = b"".join(struct.pack(">BI", 0, len(frame)) + frame for frame in frames)
    unread, found = bytearray(), []
    for start in range(0, len(data), step):
        unread += data[start : start + step]
        found += connect.split_frames(unread)
    assert found == frames and not unread


@given(st.binary(max_size=20) | st.binary().map(lambda b: b * 2000), st.text(), st.booleans())
def test_operations_and_results_survive_the_wire(data, text, attach):
    def carried(value):
        return wire.read_message(wire.dumps(value, attach=attach))

    op = ops.RunOnce(spec=sandroom.api.specs.RoomSpec(), code=text + "\udcff", files={text: data})
    assert wire.operation_from(ops.RunOnce, *carried(wire.params_of(op))) == op
    for result in (
        results.Cell(exit_code=0, stdout_bytes=data, value={"base64": text}),
        results.Output([("stdout", data)], 0, False),
    ):
        reply = asyncio.run(wire.reply_of(result))
        for form in (reply, wire.without_text(reply)):
            assert wire.result_from(type(result), *carried(form)) == result


@given(st.lists(st.sampled_from(["put", "write", "deliver", "acknowledge", "drop"]), max_size=60))
def test_a_mailbox_delivers_each_message_once_and_in_order(steps):
    sender, sent, flying, arrived = ReplayBuffer(), [], [], []
    for step in [*steps, "drop", *["write", "deliver"] * 60]:
        if step == "put":
            sent.append(str(len(sent)))
            sender.put(sent[-1])
        elif step == "write" and (frame := sender.take()):
            flying.append(frame)
        elif step == "deliver" and flying:
            arrived.append(flying.pop(0))
        elif step == "acknowledge":
            sender.acknowledge(len(arrived))
        elif step == "drop":
            flying.clear()
            sender.resume(len(arrived))
    assert arrived == sent


def test_attached_data_cannot_be_taken_twice():
    params = {"files": {name: {"attached": [0, 3]} for name in "ab"}}
    with pytest.raises(sandroom.InvalidRequestError, match="bytes"):
        wire.operation_from(ops.RunOnce, params, wire.Attached(memoryview(b"abc")))


@pytest.mark.parametrize(
    "parts",
    [
        ("GET", "http://a/", [("x", "1\r\ny: 2")], None),
        ("GET", "http://a/ HTTP/1.1\r\n\r\nGET http://b/", [], None),
        ("POST", "http://a/", [("content-length", "1")], b"12"),
        ("POST", "http://a/", [("transfer-encoding", "chunked")], None),
        ("CONNECT", "a:443", [], None),
        ("GET", "http://a/", [("x", "語")], None),
    ],
)
def test_a_request_from_the_guest_is_one_request(parts):
    assert _request("GET", "http://a/", [("x", "1")], None).endswith(b"x: 1\r\n\r\n")
    with pytest.raises(FunctionError):
        _request(*parts)
