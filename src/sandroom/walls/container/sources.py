"""Opens the host's side of each mount, so that a later swap of a path changes nothing."""

import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from sandroom.api.errors import InvalidRequestError, UnsupportedError, host_file_error
from sandroom.api.specs import Mount
from sandroom.images.host_root import HostRoot
from sandroom.linux import idmap
from sandroom.linux.ids import RANGE_SIZE, USER_ID, IdMap, Ids, open_user_namespace
from sandroom.walls.container.plan import Source
from sandroom.walls.driver import LaunchConfig

_MAX_SYMLINKS = 40  # in one path, as in the kernel


def open_source(path: str | Path, opened: ExitStack) -> Source:
    try:
        fd = os.open(path, os.O_PATH)
    except OSError as error:
        raise host_file_error(error) from None
    opened.callback(os.close, fd)
    return Source(fd, str(path))


def open_usr(opened: ExitStack) -> Source:
    """Opens the host's /usr as the lowest folder of an overlay."""
    from sandroom.linux.host.mounts import usr_for_overlay, usr_remedy

    if not (usr := usr_for_overlay()):
        raise UnsupportedError("The host's /usr can no longer be overlaid.", usr_remedy())
    return open_source(usr, opened)


def _check_nesting(mount: Mount, mounts: tuple[Mount, ...]) -> None:
    """Refuses a mount that a symlink in an outer mount could send anywhere in the room."""
    target = PurePosixPath(mount.target)
    above = {mount.target, *map(str, target.parents)}
    for outer in mounts:
        if outer is not mount and outer.target in above:
            point = Path(os.path.realpath(outer.source), target.relative_to(outer.target))
            if os.path.realpath(point) != str(point):
                raise InvalidRequestError(
                    f"The mount at {mount.target} passes through a symlink in {outer.source}.",
                    "Mount it somewhere else.",
                )


def owner_ranges(owner: int, user: int, others: range) -> IdMap:
    """Maps `owner` to `user`, and the rest of `others` to themselves."""
    ranges, start = [(owner, user, 1)], others.start
    for end in [*sorted(taken for taken in {owner, user} if taken in others), others.stop]:
        if end > start:
            ranges.append((start, start, end - start))
        start = end + 1
    return tuple(ranges)


class MountOpener:
    """Opens mount sources. If this process is root, it maps their owner to the room's user."""

    def __init__(self, launcher: Path, ids: Ids) -> None:
        self._launcher = launcher
        self._ids = ids
        self._user = ids.on_host(USER_ID)
        self._owner_maps: dict[tuple[int, int, int], int] = {}

    def open(
        self, mount: Mount, config: LaunchConfig, opened: ExitStack, for_runsc: bool
    ) -> Source:
        _check_nesting(mount, config.mounts)
        source = open_source(mount.source, opened)
        # Another service of the stack may have a folder above it, and be running already.
        is_bind = bool(config.options and config.options.is_staged(mount))
        if is_bind and os.readlink(f"/proc/self/fd/{source.fd}") != mount.source:
            raise InvalidRequestError(f"The mount source {mount.source} passes through a symlink.")
        info = os.fstat(source.fd)
        if not (
            stat.S_ISDIR(info.st_mode) or (stat.S_ISREG(info.st_mode) and not mount.copy_on_write)
        ):
            wanted = "a folder" if mount.copy_on_write else "a folder or a regular file"
            raise InvalidRequestError(f"The mount source {mount.source} is not {wanted}.")
        if self._user[0] == os.geteuid():
            return source
        # We are root and the room is not: show the owner's files as the room's user's.
        # A service runs as any user. runsc makes each file as root, and then gives it away.
        others = RANGE_SIZE if is_bind else int(for_runsc)
        owner = info.st_uid, info.st_gid
        if is_bind:  # a service's user may own it by now
            owner = self._ids.host_owner(mount.source, owner)
        try:
            tree = idmap.mapped_copy(source.fd, self._owner_map(*owner, others))
        except OSError as error:
            if info.st_mode & stat.S_IROTH and not (mount.writable or mount.copy_on_write):
                return source
            raise UnsupportedError(
                f"{mount.source} cannot be id-mapped for a room that root started: "
                f"{error.strerror}.",
                "Run as an ordinary user (in Docker, with --user), use another file system, or "
                "use room.upload().",
            ) from None
        opened.callback(os.close, tree)
        return Source(tree, None)

    def _owner_map(self, uid: int, gid: int, others: int) -> int:
        """Returns a user namespace for an id-mapped mount.

        The first `others` of the room's ids can own files there too, as themselves.
        """
        if (key := (uid, gid, others)) not in self._owner_maps:
            maps = []
            for owner, user, ((_, root, count),) in zip(
                (uid, gid), self._user, (self._ids.uids, self._ids.gids), strict=True
            ):
                maps.append(owner_ranges(owner, user, range(root, root + min(others, count))))
            self._owner_maps[key] = open_user_namespace(self._launcher, Ids(*maps))
        return self._owner_maps[key]

    def close(self) -> None:
        while self._owner_maps:
            os.close(self._owner_maps.popitem()[1])


def _prefixes(path: str) -> Iterator[str]:
    return (path[: name.end()] for name in re.finditer("[^/]+", path))


def _spellings(root: HostRoot, point: str) -> Iterator[str]:
    """Yields a path, and what it becomes at each symlink of the default root, such as /var/run."""
    for _ in range(_MAX_SYMLINKS):
        yield point
        top = "" if next(_prefixes(point), "") in root.system_folders else root.folder
        if not (link := next((p for p in _prefixes(point) if os.path.islink(f"{top}{p}")), "")):
            return
        led_to = os.path.join(os.path.dirname(link), os.readlink(f"{top}{link}"))
        point = os.path.normpath(led_to + point.removeprefix(link))


def mount_points(root: HostRoot, config: LaunchConfig, *, in_jail: bool = False) -> set[str]:
    """Lists the mount points that no symlink in an image or snapshot may redirect.

    A room's own kernel follows such a symlink for the room's mounts, unless one is inside another.
    The inner one may hide or protect a path, and the symlink could send it somewhere else.
    """
    targets = {mount.target for mount in config.mounts}
    if in_jail and all(targets.isdisjoint(_prefixes(os.path.dirname(t))) for t in targets):
        targets.clear()
    if config.own_system:
        return {"/sys", *targets}
    points = ["/sys", *targets, *root.system_folders, *map(str, root.python.parts)]
    return {spelling for point in points for spelling in _spellings(root, point)}


def check_mount_points(trees: Sequence[Path], points: Iterable[str]) -> None:
    """Refuses a mount point that passes through a symlink in an image or snapshot.

    The mount could end up anywhere in the room, even over Sandroom's own files.
    """
    for tree, point in itertools.product(trees, sorted(points)):
        for prefix in _prefixes(point):
            try:
                is_safe = not stat.S_ISLNK(os.lstat(f"{tree}{prefix}").st_mode)
            except (FileNotFoundError, NotADirectoryError):
                break
            except PermissionError:
                is_safe = False
            if not is_safe:
                raise InvalidRequestError(
                    f"Nothing can be mounted at {point}: in the image or snapshot, {prefix} "
                    "is a symlink, or in a private folder.",
                    "Mount it somewhere else.",
                )
