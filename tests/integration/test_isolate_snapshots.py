"""Snapshots and forks of isolates, and the parsers of what comes from outside."""

import hashlib
import json
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PROJECT

from sandroom import Isolate, Limits, SnapshotError
from sandroom.walls.isolate import guest, values

pytestmark = pytest.mark.family("isolate")

SET_UP = """const next = ((n) => () => ++n)(0); next();
    let settle; const pending = new Promise((resolve) => (settle = resolve)).then((n) => n * 7);
    const letters = (function* () { yield* "ab" })(); letters.next();
    fs.writeFileSync("file", "before"); fs.writeFileSync("empty", "")"""
USE = """settle(6); fs.appendFileSync("file", "+");
    [next(), await pending, letters.next().value, fs.readFileSync("file", "utf8")]"""
HEAD = 52  # magic, format and digest
COPIES = {
    "fork": lambda isolate, **options: isolate.fork(**options),
    "snapshot": lambda isolate, **options: Isolate(snapshot=isolate.snapshot(), **options),
}


@pytest.fixture(params=COPIES)
def copy(request):
    return COPIES[request.param]


@pytest.fixture(scope="module")
def snapshot(home):
    isolate = Isolate()
    isolate.run(SET_UP)
    return isolate.snapshot(with_guest=False)


def sealed(snapshot, rest):
    return snapshot[:20] + hashlib.sha256(rest).digest() + rest


def rebuilt(snapshot, *, build=None, carried=b"", edit=lambda body: body, **changes):
    """With a right digest, as someone who forges one would make it."""
    own, _, size = struct.unpack_from("<32sII", snapshot, HEAD)
    body = zlib.decompress(snapshot[HEAD + 40 :])
    index = json.dumps(json.loads(body[:size]) | changes).encode()
    sizes = struct.pack("<32sII", build or own, len(carried), len(index))
    return sealed(snapshot, sizes + carried + zlib.compress(index + edit(body[size:]), 1))


def test_copies_keep_everything_and_then_diverge(copy):
    original = Isolate()
    original.run(SET_UP)
    isolates = [copy(original), copy(copy(original)), original]
    cells = [isolate.run(USE) for isolate in isolates]
    assert [cell.value for cell in cells] == [[2, 42, "b", "before+"]] * 3
    assert [isolate.read_file("empty") for isolate in isolates] == [b""] * 3


def test_a_grown_memory_is_copied_within_the_limits(copy):
    original = Isolate()
    original.run("const data = new Uint8Array(3 << 20).fill(7)")
    original.write_file("f", bytes(100_000))
    assert copy(original).run("data.at(-1)").value == 7
    for limit in ("memory", "disk"):
        with pytest.raises(SnapshotError) as raised:
            copy(original, limits=Limits(**{limit: "256KiB" if limit == "memory" else "64KiB"}))
        assert f"limits.{limit}" in raised.value.hint


def test_only_a_seed_makes_copies_draw_alike(copy):
    def draws(seed):
        original = Isolate(seed=seed)
        original.run("const {random} = Math; random()")
        copies = [original, copy(original, seed=seed), copy(original, seed=seed)]
        return zip(*(i.run("[random(), crypto.randomUUID()]").value for i in copies), strict=True)

    assert [len(set(drawn)) for drawn in draws(None)] == [3, 3]
    assert [len(set(drawn)) for drawn in draws(1)] == [1, 1]


def test_a_copy_has_the_grants_that_it_is_given(copy):
    original = Isolate(functions={"old": lambda: 1}, env={"OLD": "1"}, clock=5)
    original.run("const {old} = host; process.env; Date.now()")
    changed = copy(original, functions={"new": lambda: 2}, env={"NEW": "2"}, clock=9)
    assert changed.run("[host.new(), process.env, Date.now()]").value == [2, {"NEW": "2"}, 9000]
    assert "not granted" in changed.run("old()").error.message


def test_a_fork_does_not_gain_what_was_added_to_the_callers_dicts():
    functions, env = {"a": lambda: 1}, {"A": "1"}
    original = Isolate(functions=functions, env=env)
    functions["b"], env["B"] = print, "2"
    assert original.fork().run("[Object.keys(host), process.env]").value == [["a"], {"A": "1"}]


def test_a_stopped_isolate_can_be_copied(copy):
    original = Isolate(limits=Limits(gas=500_000))
    assert original.run("var n = 0; for (;;) await n++").stopped_by == "gas"
    assert copy(original).run("await 0; n").value == original.run("n").value > 0


@given(st.data())
def test_damage_is_noticed(snapshot, data):
    at = data.draw(st.integers(0, 100) | st.integers(0, len(snapshot) - 1))
    flipped = snapshot[:at] + bytes([snapshot[at] ^ data.draw(st.integers(1, 255))])
    for damaged in (snapshot[:at], flipped + snapshot[at + 1 :], snapshot + b"\0"):
        with pytest.raises(SnapshotError):
            Isolate(snapshot=damaged)
    with pytest.raises(SnapshotError):
        Isolate(snapshot=sealed(snapshot, snapshot[HEAD:at]))


@pytest.mark.parametrize(
    "changes",
    [
        {"size": 0},
        {"size": 2**31},
        {"size": 2**20 + 1},
        {"blocks": [2**40], "edit": lambda _: bytes(4096), "files": []},
        {"files": [["/a", 2**50, 0]]},
        {"files": [["/workspace/../a", 6, 0]]},
        {"files": [["/a", 6, 10**400]]},
        {"edit": lambda body: body + bytes(20 << 20)},
    ],
    ids=lambda changes: str(changes)[:40].split(" at ")[0],
)
def test_a_forged_index_is_refused(snapshot, changes):
    limits = Limits(memory="1MiB", disk="1MiB")
    control = Isolate(snapshot=rebuilt(snapshot, files=[["/a", 6, 0]]), limits=limits)
    assert control.read_file("/a") == b"before"
    with pytest.raises(SnapshotError):
        Isolate(snapshot=rebuilt(snapshot, **changes), limits=limits)


@given(st.randoms(use_true_random=True), st.integers(1, 200))
def test_forged_memory_stays_within_the_limits(snapshot, rng, count):
    def edit(body):
        changed = bytearray(body)
        for _ in range(count):
            changed[rng.randrange(len(body))] = rng.randrange(256)
        return changed

    limits = Limits(memory="4MiB", gas=2_000_000, timeout=1)
    with Isolate(snapshot=rebuilt(snapshot, edit=edit), limits=limits) as isolate:
        if isolate.run(USE).state_lost:
            assert isolate.run("6 * 7", timeout=60).value == 42
        assert isolate.read_file("empty") == b""


def test_a_later_format_is_named(snapshot):
    with pytest.raises(SnapshotError, match="format 3"):
        Isolate(snapshot=snapshot[:16] + b"\3" + snapshot[17:])


def test_another_build_runs_only_if_it_is_carried_and_vouched_for(snapshot, monkeypatch):
    build = bytes(reversed(guest.load().build))
    code = guest.own_code().replace(guest.load().build, build)
    carrying = rebuilt(snapshot, build=build, carried=zlib.compress(code, 1))
    with pytest.raises(SnapshotError, match=f"{build.hex()[:12]}, and does not carry it"):
        Isolate(snapshot=rebuilt(snapshot, build=build))
    with pytest.raises(SnapshotError, match="does not know"):
        Isolate(snapshot=carrying)
    trusted = Isolate(snapshot=carrying, trust_guest=True)
    monkeypatch.setattr(guest, "was_released", code.__eq__)
    assert Isolate(snapshot=trusted.snapshot()).run(USE).value == [2, 42, "b", "before+"]


def test_the_installed_guest_is_the_last_one_listed():
    """So the build is reproducible, and the next version will open this one's snapshots."""
    digest = hashlib.sha256(guest.own_code()).hexdigest()
    listed = (PROJECT / "guest/isolate/released.txt").read_text().split()
    assert listed[-1] == digest, f"End guest/isolate/released.txt with {digest}, and build again."
    assert guest.was_released(guest.own_code())


TEXT = st.text(st.characters(exclude_categories=["Cs"]), max_size=8)
KEYS = TEXT | st.sampled_from(["$sandroom", "__proto__", "toJSON", "0", "10", "4294967295"])
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)


@given(PLAIN)
def test_plain_data_comes_back_the_same(value):
    assert values.loads(values.dumps(values.encode(value))) == value
    with Isolate(functions={"give": lambda: value}) as isolate:
        assert isolate.run("[host.give()]").value == [value]
