"""Pure code: examples, and seeded properties of the parsers that we wrote."""

import ipaddress
from contextlib import suppress

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import HOST

from sandroom import FileError, InvalidRequestError, Network, Secret
from sandroom.api.agents import is_url
from sandroom.api.rules import MAX_RULE_LENGTH, normalise_host, parse_rule
from sandroom.api.units import parse_seconds, parse_size
from sandroom.network import http1
from sandroom.network.policy import Destination, Policy, Refusal
from sandroom.network.requests import end_to_end, parse_request
from sandroom.network.secrets import Masker
from sandroom.protocol import frames
from sandroom.rooms.features.commands import _is_shell_code
from sandroom.rooms.features.file_details import parse_details
from sandroom.rooms.features.files import parse_listing
from sandroom.rooms.features.processes import OutputBuffer
from sandroom.walls.isolate import values


def mixed(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=8).map("".join)


labels = st.from_regex(r"[a-z][a-z0-9]{0,5}", fullmatch=True)
names = st.lists(labels, min_size=1, max_size=3).map(".".join)
ports = st.integers(1, 65535)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MiB", 512 << 20),
        (" 1.5 gib ", 3 << 29),
        ("2g", 2 << 30),
        ("10MB", 10**7),
        ("Unlimited", None),
    ],
)
def test_sizes(text, size):
    assert parse_size("size", text) == size


@given(mixed("1", "0", ".", "-", "e9", "MiB", "s", " ", "nan", "inf") | st.floats() | st.integers())
def test_a_quantity_is_positive_or_refused(value):
    for parse in (parse_size, parse_seconds):
        with suppress(InvalidRequestError):
            amount = parse("limit", value)
            assert amount is None or 0 < amount <= 2**62


@pytest.mark.parametrize(
    "text",
    [
        *("", "a b c", "*example.com", "a.*.com", "a..b", "a.example:0", "a.example:70000"),
        *(
            "user@a.example",
            "ftp://a.example",
            "FETCH a.example",
            "a.example/a*b",
            "a.example/../b",
        ),
        *("a.example/?q", "10.0.0.0/8", "0x7f.1", "2130706433", "*.1.1", "::1", HOST, f"{HOST}:*"),
    ],
)
def test_malformed_rules(text):
    with pytest.raises(InvalidRequestError, match="Bad network rule"):
        parse_rule(text)


@pytest.mark.parametrize("rule", ["a.example", "ssh://a.example", "GET ssh://me@a.example/a/*"])
@pytest.mark.parametrize("pad", [str.ljust, str.rjust])
def test_a_rule_has_a_length_limit_that_counts_its_spaces(rule, pad):
    plain, padded = Network([rule]), Network([pad(rule, MAX_RULE_LENGTH)])
    assert (padded.rules(), padded.ssh_rules()) == (plain.rules(), plain.ssh_rules())
    too_long = [pad(rule, MAX_RULE_LENGTH + 1)]
    with pytest.raises(InvalidRequestError, match="longer than 2,048 characters"):
        Network(too_long)
    with pytest.raises(InvalidRequestError, match="longer than 2,048 characters"):
        Secret("a-made-up-value", hosts=too_long)


def test_a_long_text_that_almost_matches_is_read_once():
    """At this length, a pattern that starts again at each character would run for hours."""
    length = 4_100_000
    with pytest.raises(Refusal, match="whole URL"):
        parse_request(http1.Request("GET", f"http://{'a' * length}#", [], {}, 0, False), None)
    with pytest.raises(InvalidRequestError):
        parse_size("memory", f"1{' ' * length}!")
    with pytest.raises(ValueError, match=r"Unterminated|truncated"):
        values.loads(b'"' + b'\\",' * length)
    assert not is_url(" " * length)
    assert not _is_shell_code(["sh", f"-{'c' * length}!", "true"], 2)


@given(
    mixed("a", "example", ".", "*", ":", "80", "/", "GET ", "https://", "[", "]", "@", "%2e", "\n")
)
def test_any_rule_is_refused_or_stays_off_the_hosts_loopback(text):
    with suppress(InvalidRequestError):
        rule = parse_rule(text)
        assert not rule.covers(HOST, 80)
        assert rule.host.lstrip("*.") == rule.host.lstrip("*.").lower().strip()


@given(names, labels, ports)
def test_rules_match_whole_labels_and_ports(name, label, port):
    exact, wild = parse_rule(f"{name.upper()}.:{port}"), parse_rule(f"*.{name}:{port}")
    assert exact.covers(name, port) and not exact.covers(name, port % 65535 + 1)
    assert wild.covers(f"{label}.{name}", port) and not wild.covers(name, port)
    assert not exact.covers(f"{label}.{name}", port) and not exact.covers(f"{name}.{label}", port)
    assert not exact.covers(label + name, port) and not wild.covers(label + name, port)


@given(mixed("a", "B", ".", "。", "é", "1", "0x", "-", "[::1]", "ß"))
def test_a_normalised_name_is_final(text):
    try:
        name = normalise_host(text)
    except ValueError:
        return
    assert name.isascii() and normalise_host(f"[{name}]" if ":" in name else name) == name


def allows(rules, address, own=False):
    policy, to = Policy([parse_rule(rule) for rule in rules]), Destination("a.example", 443)
    try:
        policy.check_address(to, ipaddress.ip_address(address), lambda _: own)
    except Refusal:
        return False
    return True


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254"),
        *("100.64.0.1", "224.0.0.1", "255.255.255.255", "168.63.129.16", "::", "::1", "fe80::1"),
        *("fd00::1", "ff0e::1", "::ffff:b01:101", "64:ff9b::a00:1", "2002:a00:1::1", "2001::1"),
    ],
)
def test_inner_addresses_need_their_own_rule(address):
    exact = f"[{address}]" if ":" in address else address
    assert not allows(["*", "a.example", f"{exact}:80"], address)
    assert allows([exact], address)


def test_public_addresses_pass_unless_they_are_the_hosts():
    for address in ("11.1.1.1", "2a00::1"):
        assert allows([], address) and not allows([], address, own=True)


@given(
    st.sampled_from(["GET", "POST", "CONNECT"]),
    st.tuples(
        st.sampled_from(["http://", "HTTPS://", "", "//"]),
        st.just("a.example") | mixed("a.example", "b.example", "@", ":", "80", "\\", "#"),
        mixed("/", "?", "..", "#", "a", "%2f"),
    ).map("".join),
    st.sampled_from(["a.example", "A.EXAMPLE.", "a.example:80", "b.example", "a.example:81"]),
    st.lists(
        st.sampled_from(
            [
                "Content-Length: 1",
                "Transfer-Encoding: chunked",
                "Upgrade: h2c",
                "Connection: host",
                " x",
            ]
        ),
        unique=True,
    ),
)
def test_a_request_is_refused_or_has_one_meaning(method, target, host, extra):
    head = "\r\n".join([f"{method} {target} HTTP/1.1", f"Host: {host}", *extra, "", ""])
    try:
        outbound = parse_request(http1.take_request(bytearray(head.encode())), None)
    except (Refusal, http1.Malformed):
        return
    sent = {name.lower() for name, _ in outbound.headers}
    assert outbound.origin.to.host == normalise_host(host.partition(":")[0])
    assert outbound.target.startswith("/") and method != "CONNECT"
    assert sent in (set(), {b"content-length"}, {b"transfer-encoding"})


@given(
    st.lists(st.sampled_from([b"the-secret", b"the-", b"secret", b"t", b"\n"])), st.integers(1, 12)
)
def test_masking_does_not_depend_on_where_chunks_end(pieces, size):
    data, masker = b"".join(pieces), Masker([b"the-secret"])
    out = b"".join(masker.feed(data[at : at + size]) for at in range(0, len(data), size))
    assert out + masker.finish() == data.replace(b"the-secret", b"*" * 10)


@given(st.lists(st.tuples(st.integers(0, 2**32 - 1), st.binary(max_size=40))), st.integers(1, 60))
def test_frames_survive_any_split(sent, size):
    data = b"".join(frames.encode(stream, frames.OUTPUT, payload) for stream, payload in sent)
    reader = frames.FrameReader()
    received = [
        frame for at in range(0, len(data), size) for frame in reader.feed(data[at : at + size])
    ]
    assert [(stream, payload) for stream, _, _, payload in received] == sent


@given(
    st.lists(st.tuples(st.sampled_from(["33188 1 1.5 0 0", "1 2", ""]), mixed("a", "/", "..", ".")))
)
def test_a_listing_is_refused_or_stays_in_its_folder(records):
    data = "".join(f"{numbers}\0{name}\0\0" for numbers, name in records).encode()
    with suppress(FileError):
        for entry in parse_listing(data, "/top"):
            assert f"{entry.path}/".startswith("/top/") and ".." not in entry.name.split("/")


_DETAILS = (
    *(["33188 1 1.5 0 0", "1"], ["", "../up"], ["", "to"], ["0 0", "1 16877", "2 0", "-1 0", "x"]),
    *(["ann"], ["\udcff"], ["", "/end"], ["", "61=62 ff=00 ", "6=", "61", "a\0"]),
)


@given(st.lists(st.tuples(*map(st.sampled_from, _DETAILS)), max_size=3))
def test_details_are_refused_or_describe_what_was_asked(records):
    text = "".join(f"{field}\0" for record in records for field in record)
    with suppress(FileError):
        found = parse_details(text.encode(errors="surrogateescape"), ["/a", "/b"])
        assert len(found) == len(records) <= 2
        assert all(it.path in ("/a", "/b") and it.attributes in ({}, {"a": "b"}) for it in found)


@given(
    st.lists(st.tuples(st.sampled_from(["stdout", "stderr"]), st.binary(min_size=1))),
    st.integers(0, 99),
)
def test_a_backlog_keeps_the_end(pieces, offset):
    backlog, whole = OutputBuffer(20), b"".join(data for _, data in pieces)
    for name, data in pieces:
        backlog.append(name, data, None)
    assert (
        b"".join(data for _, data in backlog.read(offset)[0])
        == whole[max(offset, len(whole) - 20) :]
    )


REQUESTS = [
    b"POST /a HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\n\r\nabcGET",
    b"PUT /a HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nX:  y z \r\n\r\n"
    b"2;e=1\r\nab\r\nA\r\n0123456789\r\n0\r\nT: t\r\n\r\nGET",
]
NOISE = [b"", b"\r", b"\n", b"\r\n", b" ", b"\t", b"\0", b":", b",", b"+", b"1", b"\x0b", b"\xff"]


def read_by_h11(data):
    reader, body = h11.Connection(h11.SERVER), b""
    reader.receive_data(data)
    head = reader.next_event()
    while isinstance(event := reader.next_event(), h11.Data):
        body += event.data
    assert isinstance(event, h11.EndOfMessage)
    return head.method.decode(), head.target.decode(), body, reader.trailing_data[0]


@settings(max_examples=2000)
@given(
    st.sampled_from(REQUESTS),
    st.lists(st.tuples(st.integers(0, 110), st.integers(0, 1), st.sampled_from(NOISE)), max_size=2),
    st.integers(1, 30),
)
def test_what_we_accept_and_pass_on_reads_the_same_to_another_parser(original, edits, size):
    data = bytearray(original)
    for position, removed, inserted in edits:
        data[position : position + removed] = inserted
    buffer, request, body, sent = bytearray(), None, None, b""
    try:
        for start in range(0, len(data), size):
            buffer += data[start : start + size]
            if not request and (request := http1.take_request(buffer)):
                body = http1.Body(request.length)
            sent += body.take(buffer) if body else b""
    except http1.Malformed:
        assert edits
        return
    if not edits:
        assert read_by_h11(original) == (request.method, request.target, sent, buffer)
    if body and body.done:
        headers = [(b"Host", b"a"), *end_to_end(request.headers)]
        passed_on = http1.write_head(
            f"{request.method} {request.target} HTTP/1.1".encode(), headers
        )
        passed_on += http1.write_body(sent, chunked=request.length == http1.CHUNKED, last=True)
        assert read_by_h11(passed_on) == (request.method, request.target, sent, b"")
