"""Which host ids a room runs as, and user namespaces that hold them."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

USER_ID = 1000
RANGE_SIZE = 65536
# For root with no subordinate ids: above what systemd and shadow-utils hand out.
_UNCLAIMED_BASE = 0x7D000000

IdMap = tuple[tuple[int, int, int], ...]  # first id inside, first id outside, count


def map_text(ranges: IdMap) -> str:
    return "".join(f"{inside} {outside} {count}\n" for inside, outside, count in ranges)


def _outside(ranges: IdMap, inside: int) -> int:
    return next(out + inside - start for start, out, count in ranges if 0 <= inside - start < count)


class Ids(Struct, frozen=True):
    """How a room's user and group ids map to the host's."""

    uids: IdMap
    gids: IdMap

    @property
    def has_range(self) -> bool:
        """Whether there is more than one id. If not, the room's user is ours, with no root."""
        return sum(count for _, _, count in self.uids) > 1

    def on_host(self, inside: int) -> tuple[int, int]:
        inside = inside if self.has_range else 0
        return _outside(self.uids, inside), _outside(self.gids, inside)

    @property
    def is_only_for_rooms(self) -> bool:
        """False for root in a container with few ids, whose rooms have those of its own users."""
        return self.has_range and min(self.on_host(0)) >= RANGE_SIZE

    def host_owner(self, path: str, found: tuple[int, int]) -> tuple[int, int]:
        """For root: a file's owner, or that of the nearest folder above that is not a room's."""
        ids = list(found)
        for index, first in enumerate(self.on_host(0) if self.is_only_for_rooms else ()):
            for folder in Path(path).parents:
                if first <= ids[index] < first + RANGE_SIZE:
                    info = folder.stat()
                    ids[index] = (info.st_uid, info.st_gid)[index]
        return ids[0], ids[1]


def _subordinate_base(table: str) -> int | None:
    import pwd  # here, since Windows imports this module too

    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    with suppress(OSError, ValueError):
        for line in Path(table).read_text().splitlines():
            owner, _, span = line.partition(":")
            if owner in names and int(span.partition(":")[2]) >= RANGE_SIZE:
                return int(span.partition(":")[0])
    return None


def _mapped_here(table: str) -> IdMap:
    lines = Path("/proc/self", table).read_text().splitlines()
    return tuple((int(a), int(b), int(c)) for a, b, c in map(str.split, lines))


def _for_root(subordinates: str, table: str) -> IdMap:
    mapped = _mapped_here(table)
    for base in (_subordinate_base(subordinates), _UNCLAIMED_BASE):
        if base and any(first <= base <= first + size - RANGE_SIZE for first, _, size in mapped):
            return ((0, base, RANGE_SIZE),)
    # Root of a container with few ids: take what there is, but never 0.
    first, _, size = max(mapped, key=lambda extent: extent[2])
    return ((0, max(first, 1), size - 1),) if size > 2 * USER_ID else ()


def _for_user(base: int, own: int) -> IdMap:
    """The room's user is the caller, so that mounts work and new files belong to the caller."""
    after = USER_ID + 1
    return ((0, base, USER_ID), (USER_ID, own, 1), (after, base + after, RANGE_SIZE - after))


def choose_ids() -> Ids:
    """Picks a range of subordinate ids if there is one, and otherwise our own single id."""
    uid, gid = os.geteuid(), os.getegid()
    if uid == 0:
        ids = Ids(_for_root("/etc/subuid", "uid_map"), _for_root("/etc/subgid", "gid_map"))
        if ids.uids and ids.gids:
            return ids
    else:
        uids, gids = _subordinate_base("/etc/subuid"), _subordinate_base("/etc/subgid")
        if uids and gids and shutil.which("newuidmap") and shutil.which("newgidmap"):
            return Ids(_for_user(uids, uid), _for_user(gids, gid))
    if _outside(_mapped_here("uid_map"), uid) == 0:
        raise PermissionError("the only id available is the host's root")
    return Ids(((0, uid, 1),), ((0, gid, 1),))


def _write_maps(pid: int, ids: Ids, *, privileged: bool) -> None:
    if ids.has_range and not privileged:
        for helper, ranges in (("newuidmap", ids.uids), ("newgidmap", ids.gids)):
            command = [helper, str(pid), *map_text(ranges).split()]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise PermissionError(done.stderr.strip())
        return
    if not ids.has_range:
        Path(f"/proc/{pid}/setgroups").write_text("deny")
    Path(f"/proc/{pid}/uid_map").write_text(map_text(ids.uids))
    Path(f"/proc/{pid}/gid_map").write_text(map_text(ids.gids))


def open_user_namespace(launcher: Path, ids: Ids) -> int:
    """Returns a descriptor that keeps a new user namespace alive, with no process in it."""
    pipe = subprocess.PIPE
    with subprocess.Popen([launcher, "hold"], stdin=pipe, stdout=pipe, stderr=pipe) as holder:
        assert holder.stdout and holder.stderr
        if not holder.stdout.read(1):
            raise PermissionError(holder.stderr.read().decode().rpartition(": ")[2].strip())
        _write_maps(holder.pid, ids, privileged=os.geteuid() == 0)
        return os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)
