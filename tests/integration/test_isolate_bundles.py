"""Third-party JavaScript, which the host gives to a guest on first use."""

import pytest

from sandroom import Isolate, Limits
from sandroom.walls.isolate import guest

pytestmark = pytest.mark.family("isolate")

USES_BUFFER = 'Buffer.from("hé").toString("base64")'


@pytest.fixture
def asked(monkeypatch):
    names, read = [], guest.read_bundle
    monkeypatch.setattr(guest, "read_bundle", lambda name: names.append(name) or read(name))
    return names


def test_a_bundle_is_loaded_once_and_only_when_used(asked):
    isolate = Isolate()
    assert isolate.run("console.log({ a: 1 }); require('fs').existsSync('/')").value
    assert asked == []
    for copy in (isolate, isolate.fork()):
        assert copy.run(USES_BUFFER).value == "aMOp"
    assert Isolate(snapshot=isolate.snapshot()).run(USES_BUFFER).value == "aMOp"
    assert [name.split(".")[::2] for name in asked] == [["buffer", "qbc"]] * 2


def test_the_guest_that_snapshots_carry_holds_no_bundle():
    assert b"INSPECT_MAX_BYTES" in guest.read_bundle("buffer.js")
    assert b"INSPECT_MAX_BYTES" not in guest.own_code()


def test_the_guest_of_another_build_gets_the_source(monkeypatch):
    read = guest.read_bundle
    monkeypatch.setattr(guest, "read_bundle", lambda name: b"" if ".qbc" in name else read(name))
    assert Isolate().run(USES_BUFFER).value == "aMOp"


@pytest.mark.parametrize("name", ["../released.txt", str(guest.GUEST_FILE), "", ".", "a\0"])
def test_a_name_is_never_a_path(name):
    assert guest.read_bundle(name) == b""


def test_a_load_that_was_stopped_starts_again():
    isolate = Isolate(limits=Limits(gas=Isolate().run(USES_BUFFER).gas_used // 2))
    assert isolate.run(USES_BUFFER).stopped_by == "gas"
    assert isolate.fork(limits=Limits()).run(USES_BUFFER).value == "aMOp"


def test_a_bundle_does_not_see_the_names_that_cells_declare():
    isolate = Isolate()
    isolate.run("const Uint8Array = 1, Object = 2, TextEncoder = 3")
    assert isolate.run(USES_BUFFER).value == "aMOp"
