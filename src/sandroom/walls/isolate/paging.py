"""Packs away the isolates that were used least recently, and unpacks each on its next use.

A cell changes a few bytes on each of many pages, so the difference from a new isolate is far
smaller than those pages. A packed isolate also holds no address space.
"""

import functools
import threading
import weakref
import zlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from sandroom.api.settings import Settings
from sandroom.walls.isolate import pool
from sandroom.walls.isolate.forks import fork_safe_lock
from sandroom.walls.isolate.machine import Machine
from sandroom.walls.isolate.state import BLOCK, State, apply_to, capture_state, pristine_blocks

_MAX_PACKED_SIZE = 4 << 20  # a larger machine would delay the caller who happens to pack it
# The machines that are not packed, least recently used first. Each operation on this is one atomic
# call, so there is no lock for os.fork to inherit.
_unpacked: OrderedDict[int, "weakref.ref[PagedMachine]"] = OrderedDict()
_packing = fork_safe_lock()  # or a child would find an idle isolate locked for ever


@functools.cache
def _capacity() -> int:
    return Settings.from_environment().hot_isolates


def _xor(data: bytes, blocks: Iterable[bytes]) -> bytes:
    return (int.from_bytes(data) ^ int.from_bytes(b"".join(blocks))).to_bytes(len(data))


class _Packed(NamedTuple):
    size: int  # of the memory
    numbers: "array[int]"  # of the blocks that differ from a new isolate's
    changes: bytes  # those blocks, XORed with a new isolate's and compressed


def _unpack_into(machine: Machine, packed: _Packed) -> None:
    data = _xor(zlib.decompress(packed.changes), pristine_blocks(machine.program, packed.numbers))
    blocks = {number: data[i * BLOCK : (i + 1) * BLOCK] for i, number in enumerate(packed.numbers)}
    apply_to(machine, State(machine.program, packed.size, blocks, {}))


class PagedMachine:
    """Holds one isolate's machine, which may be packed whenever nobody holds `lock`."""

    __slots__ = ("__weakref__", "_machine", "_packed", "_program", "lock")

    def __init__(self, machine: Machine) -> None:
        self.lock = threading.Lock()
        self._program = machine.program
        self._machine: Machine | None = machine
        self._packed: _Packed | None = None
        self._mark_used()

    def machine(self) -> Machine:
        """Returns the machine, unpacked. One that crashed is replaced by a new one."""
        if not (self._machine and self._machine.usable):
            self._free()
            machine = pool.take(self._program)
            if self._packed:
                _unpack_into(machine, self._packed)
            self._machine, self._packed = machine, None
        self._mark_used()
        return self._machine

    def _free(self) -> None:
        machine, self._machine = self._machine, None
        if machine:
            machine.close()

    def _mark_used(self) -> None:
        _unpacked.pop(id(self), None)
        with suppress(KeyError):  # another thread emptied it
            while len(_unpacked) >= _capacity():
                _, reference = _unpacked.popitem(last=False)
                if oldest := reference():
                    with _packing:
                        oldest._pack()
        _unpacked[id(self)] = weakref.ref(self)

    def _pack(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                machine = self._machine
                if machine and machine.usable and machine.size <= _MAX_PACKED_SIZE:
                    program, size, blocks, *_ = capture_state(machine, {})
                    changes = _xor(b"".join(blocks.values()), pristine_blocks(program, blocks))
                    self._packed = _Packed(size, array("H", blocks), zlib.compress(changes, 1))
                    self._free()
            finally:
                self.lock.release()

    def reset_if_idle(self) -> bool:
        """Frees the machine, so that the next use gets a new one. Returns False if it is in use."""
        if is_idle := self.lock.acquire(blocking=False):
            self._packed = None
            self._free()
            self.lock.release()
        return is_idle

    def close(self) -> None:
        _unpacked.pop(id(self), None)
        with self.lock:
            machine, self._machine, self._packed = self._machine, None, None
            if machine:
                pool.give_back(machine)
