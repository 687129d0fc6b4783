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

from sandroom.api.settings import Settings
from sandroom.walls.isolate.forks import lock_that_forks_wait_for
from sandroom.walls.isolate.machine import Machine
from sandroom.walls.isolate.state import BLOCK, State, apply_to, capture_state, new_blocks

_LARGEST = 4 << 20  # a larger one would hold up the caller who happens to pack it
# Oldest first. Each step on it is one atomic call, so there is no lock for os.fork to inherit.
_unpacked: OrderedDict[int, "weakref.ref[Berth]"] = OrderedDict()
_packing = lock_that_forks_wait_for()  # or a child would find an idle isolate locked for ever


@functools.cache
def _capacity() -> int:
    return Settings.from_environment().hot_isolates


def _xor(data: bytes, blocks: Iterable[bytes]) -> bytes:
    return (int.from_bytes(data) ^ int.from_bytes(b"".join(blocks))).to_bytes(len(data))


class Berth:
    """Holds one isolate's machine. Take `lock` for as long as you use that."""

    __slots__ = ("__weakref__", "_machine", "_packed", "lock")

    def __init__(self, machine: Machine) -> None:
        self.lock = threading.Lock()
        self._machine = machine
        self._packed: tuple[int, array[int], bytes] | None = None  # size, block numbers, data
        self._note_use()

    def machine(self) -> Machine:
        """A new one, if the last was lost."""
        if not self._machine.usable:
            self._machine.close()
            machine = Machine(self._machine.program)
            if self._packed:
                self._unpack_into(machine, *self._packed)
            self._machine, self._packed = machine, None
        self._note_use()
        return self._machine

    def _note_use(self) -> None:
        _unpacked.pop(id(self), None)
        with suppress(KeyError):  # another thread emptied it
            while len(_unpacked) >= _capacity():
                if oldest := _unpacked.popitem(last=False)[1]():
                    with _packing:
                        oldest._pack()
        _unpacked[id(self)] = weakref.ref(self)

    def _pack(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                if self._machine.usable and self._machine.size <= _LARGEST:
                    program, size, blocks, _ = capture_state(self._machine, {})
                    changes = _xor(b"".join(blocks.values()), new_blocks(program, blocks))
                    self._packed = size, array("H", blocks), zlib.compress(changes, 1)
                    self._machine.close()
            finally:
                self.lock.release()

    @staticmethod
    def _unpack_into(machine: Machine, size: int, numbers: "array[int]", changes: bytes) -> None:
        data = _xor(zlib.decompress(changes), new_blocks(machine.program, numbers))
        blocks = {number: data[i * BLOCK : (i + 1) * BLOCK] for i, number in enumerate(numbers)}
        apply_to(machine, State(machine.program, size, blocks, {}))

    def close(self) -> None:
        _unpacked.pop(id(self), None)
        with self.lock:
            self._packed = None
            self._machine.close()
