"""Gives each name that a room may reach an address of its own. No I/O.

The address stands for the name, and means nothing outside the room. When the room dials it, the
rules decide on the name. So the table grants nothing, and keeps a name that is no longer allowed.
"""

import hashlib
import itertools
from collections.abc import Iterable, Mapping

from sandroom.api.rules import MAX_NAMES

HOSTNAME = "sandroom"
OWN_NAMES = ("localhost", "localhost.localdomain", HOSTNAME)  # and all names under these
_OWN_ENDINGS = tuple(f".{name}" for name in OWN_NAMES)

# 240.0.0.0/5, which is reserved, and so large that two names seldom want the same address.
_FIRST, _SIZE = 240 << 24, 1 << 27
_PERMANENT = MAX_NAMES // 2
_DROPPED_AT_ONCE = (MAX_NAMES - _PERMANENT) // 2  # more than a room has rules


def is_own_name(name: str) -> bool:
    return f".{name}".endswith(_OWN_ENDINGS)


def stands_for_a_name(address: int) -> bool:
    return _FIRST <= address < _FIRST + _SIZE


def _candidate(name: str, attempt: int) -> int:
    digest = hashlib.blake2b(f"{attempt} {name}".encode(), digest_size=4).digest()
    return _FIRST + int.from_bytes(digest) % _SIZE


class AddressTable:
    """The addresses that a room's names have been given, as integers.

    An address comes from a hash of its name, so a name usually has the same one in every room.
    The first names stay for good. Past those, the oldest make way, unless they are pinned. So a
    wildcard cannot fill the table, and a name that was dropped gets its address back when it is
    looked up again.

    `names` goes into snapshots, so it has only what the room has looked up, and not its rules.
    """

    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # oldest first
        self._pinned: dict[int, str] = {}  # by the address that each would get first

    def pin(self, names: Iterable[str]) -> None:
        """Has these names stay, and answer to their addresses even if a crash lost the table."""
        self._pinned = {_candidate(name, 0): name for name in names}

    def name_at(self, address: int) -> str | None:
        return self.names.get(address) or self._pinned.get(address)

    def address_of(self, name: str) -> int:
        for attempt in itertools.count():
            if self.names.setdefault(address := _candidate(name, attempt), name) == name:
                break
        self._make_room()
        return address

    def adopt(self, names: Mapping[int, str]) -> None:
        """Takes in the table of a snapshot, which wins, since its processes hold its addresses."""
        theirs = {address: name for address, name in names.items() if stands_for_a_name(address)}
        self.names = theirs | self.names | theirs
        self._make_room()

    def _make_room(self) -> None:
        while len(self.names) > MAX_NAMES:
            later = itertools.islice(self.names.items(), _PERMANENT, None)
            pinned = set(self._pinned.values())
            unpinned = (address for address, name in later if name not in pinned)
            for address in list(itertools.islice(unpinned, _DROPPED_AT_ONCE)):
                del self.names[address]
