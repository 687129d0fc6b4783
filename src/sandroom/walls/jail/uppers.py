"""Copies upper folders from one room's disk to another's, for a room that is restored there.

Saved memory is valid only with the files of its moment. A snapshot's layer holds the root's, but
not those of copy-on-write mounts, and a ready state has no layer at all. tar runs in a container,
since the files are hostile.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

from sandroom.api.errors import SnapshotError
from sandroom.walls.container.instance import ContainerInstance
from sandroom.walls.container.jail_plan import DISK_VIEW
from sandroom.walls.driver import LaunchConfig
from sandroom.walls.jail.monitor import Program

ARCHIVE = "uppers"  # its name among the files of a saved state
_TAR = ["/bin/tar", f"--directory={DISK_VIEW}", "--file=-", "--numeric-owner", "--format=posix"]
_TAR += ["--xattrs", "--xattrs-include=user.overlay.opaque", "--warning=none"]


def names(config: LaunchConfig, with_root: bool) -> list[str]:
    """Lists the upper folders that a saved state must carry. In memory, it has them all anyway."""
    if not config.on_disk:
        return []
    of_root = ["upper", "upper-usr"] if config.system_layer else ["upper"]
    of_mounts = [f"upper{n}" for n, mount in enumerate(config.mounts) if mount.copy_on_write]
    return of_root + of_mounts if with_root else of_mounts


async def _run(jail: ContainerInstance, argv: list[str], archive: IO[bytes]) -> None:
    program = Program(jail, argv, (0, 0), [archive.fileno()])
    await program.stream.until()
    if program.stream.exit_code:
        cause = program.beginning.partition("\n")[0][:300] or "tar was stopped"
        raise SnapshotError(
            f"The room's changes could not be copied: {cause}.",
            "That needs GNU tar, and space in SANDROOM_HOME.",
        )


async def pack(jail: ContainerInstance, folders: Sequence[str], saved: Path) -> None:
    """Adds the named folders of the jail's disk to a saved state."""
    to_stdin = ["/bin/sh", "-c", 'exec "$@" >&0', "sh"]
    with (saved / ARCHIVE).open("xb") as archive:
        await _run(jail, [*to_stdin, *_TAR, "--create", "--sparse", *folders], archive)


async def unpack(jail: ContainerInstance, saved: Path) -> None:
    """`jail` must be one with `fills_disk`, which may write to the disk."""
    with (saved / ARCHIVE).open("rb") as archive:
        await _run(jail, [*_TAR, "--extract"], archive)
