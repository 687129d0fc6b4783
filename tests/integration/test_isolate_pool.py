"""An isolate on the machine of a closed one cannot be told from one on a new machine."""

import functools
import sys

import pytest
from support import must

from sandroom import Isolate, Limits
from sandroom.walls.isolate import guest, pool
from sandroom.walls.isolate.machine import Machine

pytestmark = pytest.mark.family("isolate")

# Its value depends on the stack pointer, and its gas on the heap.
PROBE = """let depth = 0; const dive = () => { depth++; dive() }; try { dive() } catch {}
    [depth, typeof secret, Math.random()]"""


@pytest.fixture(autouse=True)
def empty_pool(monkeypatch):
    monkeypatch.setattr(pool, "_idle", functools.cache(pool._idle.__wrapped__))


def machine_of(isolate):
    return isolate._runtime._paged._machine


def probe(isolate):
    machine = machine_of(isolate)
    memory, cell = machine.read(0, machine.size), isolate.run(PROBE)
    assert cell.ok
    return memory, cell.value, cell.gas_used


@pytest.mark.parametrize(
    ("code", "is_reused"),
    [
        ("var secret = 'CANARY'; Math.random(); Array.prototype.push = null", True),
        ("var secret = 1; throw new Error('CANARY')", True),
        ("var secret = 1; const f = (n) => { if (n) f(n - 1); else for (;;); }; f(100)", True),
        ("var secret = new Uint8Array(500_000)", False),  # grows the memory
        ("var secret = new Uint8Array(9_000_000)", False),  # traps
    ],
)
def test_nothing_passes_to_the_next_isolate(code, is_reused):
    expected = probe(Isolate(seed=1))
    with Isolate(seed=2, limits=Limits(gas=1_000_000, memory="1MiB")) as first:
        used = machine_of(first)
        first.run(code)
    with Isolate(seed=1) as second:
        assert (machine_of(second) is used) == is_reused
        assert probe(second) == expected


def test_every_byte_is_reset():
    """A corrupted engine or a forged snapshot can write anywhere."""
    machine = Machine(guest.load())
    initial = machine.read(0, machine.size)
    for offsets in (range(0, len(initial), 4096), range(4095, len(initial), 4096), [-1]):
        for offset in offsets:
            machine.write(offset % len(initial), bytes([initial[offset] ^ 1]))
        assert machine.reset() and machine.read(0, machine.size) == initial


def test_the_next_isolate_has_its_own_limits():
    with Isolate() as first:
        used = machine_of(first)
        first.run("1")
    with Isolate(limits=Limits(gas=1_000_000, memory="1MiB")) as second:
        assert machine_of(second) is used
        assert second.run("for (;;);").stopped_by == "gas"
        assert second.run("new Uint8Array(9e6)").stopped_by == "memory"


def test_closing_again_does_not_touch_the_next_isolate():
    (first := Isolate()).close()
    with Isolate() as second:
        second.run("var secret = 7")
        first.close()
        with Isolate() as third:
            assert third.run("typeof secret").value == "undefined"
        assert second.run("secret").value == 7


def test_an_isolate_imports_neither_asyncio_nor_wasmtimes_modules():
    program = """import sys, sandroom
sandroom.Isolate().run("await new Promise((done) => setTimeout(done, 1))")
print([name for name in ("asyncio", "wasmtime") if name in sys.modules])"""
    assert must(sys.executable, "-c", program) == "[]\n"
