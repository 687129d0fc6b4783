"""What the host's mounts and file systems rule out."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandroom.linux.host import read_setting
from sandroom.linux.host.distribution import as_root

# WSL mounts Windows's GPU drivers and its kernel's modules here. A room can use neither.
_OF_NO_USE = ("/usr/lib/wsl/", "/usr/lib/modules/")


class MountEntry(NamedTuple):
    device: str  # which is the same for all mounts of one file system
    point: str


def mount_table(system: Path = Path("/")) -> list[MountEntry]:
    rows = (line.split(" ") for line in read_setting("/proc/self/mountinfo", system).split("\n"))
    return [
        MountEntry(row[2], re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), row[4]))
        for row in rows
        if len(row) > 4
    ]


def mounts_below(folder: str, table: Sequence[MountEntry]) -> list[str]:
    return [entry.point for entry in table if entry.point.startswith(f"{folder}/")]


def _needed_below_usr(table: Sequence[MountEntry]) -> list[str]:
    points = mounts_below("/usr", table)
    return [point for point in points if not f"{point}/".startswith(_OF_NO_USE)]


def usr_for_overlay(system: Path = Path("/")) -> Path | None:
    """Returns a path of the host's /usr that can be an overlay's lower folder, if there is one.

    In a user namespace, the kernel refuses a folder that has mounts below it. But a second mount of
    the same file system may have none, as WSL's /mnt/wslg/distro does.
    """
    table, usr = mount_table(system), system / "usr"
    if not mounts_below("/usr", table):
        return usr
    if _needed_below_usr(table):
        return None
    # Looking at any other file system could hang, as on an NFS server that is down.
    devices = {entry.device for entry in table if entry.point in ("/", "/usr")}
    points = (entry.point for entry in table if entry.device in devices)
    for path in (path for point in points for path in (point, os.path.join(point, "usr"))):
        with suppress(OSError):
            folder = system / path[1:]
            if not (folder.is_symlink() or mounts_below(path, table)) and folder.samefile(usr):
                return folder
    return None


def usr_remedy(system: Path = Path("/")) -> str:
    """Says why `usr_for_overlay` found no path, and what to do."""
    if needed := _needed_below_usr(mount_table(system)):
        cause = f"The kernel makes no overlay of /usr while {needed[0]} is mounted below it"
        if needed[0].endswith("/docker-init"):
            return f"{cause}. Start the container without `--init`."
        return f"{cause}."
    command = as_root("mount --mkdir --bind --make-private -o ro /usr /mnt/usr")
    return f"An overlay needs a second mount of /usr, with none below it. Run `{command}`."


def ignores_case(path: Path) -> bool:
    """Whether a file can also be reached by its name in another case, as on a Windows drive."""
    other = path.with_name(path.name.swapcase())
    if other.name == path.name or not os.path.lexists(other):
        return False
    return not {path.name, other.name} <= set(os.listdir(path.parent))
