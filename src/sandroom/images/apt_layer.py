"""What lets a room's root run `apt install` over the host's /usr, into the room's own disk.

The host's folders belong to a user that the room does not have, so an overlay cannot write in
them. This layer repeats them, empty, under the room's ids, and says what is installed already.
"""

import asyncio
import os
import shutil
from pathlib import Path

from sandroom.api.settings import Settings
from sandroom.storage import cache

FORMAT = 1
_DPKG = Path("/var/lib/dpkg")
_MAX_DEPTH = 7
_SKIPPED = {"node_modules", "site-packages"}
_COPIED = (_DPKG / "status", _DPKG / "arch", _DPKG / "info/format", Path("/etc/debconf.conf"))
_FOLDERS = ("var/cache/debconf", "var/log/apt", "var/lib/dpkg/updates", "var/lib/dpkg/alternatives")
# dpkg hard-links each file that it upgrades, which only the file's owner may do. So this hook
# first replaces the package's existing files with copies that the room's root owns.
_TAKE_OWNERSHIP = r"""#!/bin/sh
while read -r package; do
    dpkg-deb --fsys-tarfile "$package" | tar -t | while read -r name; do
        file=${name#.}
        if [ -f "$file" ] && [ ! -O "$file" ] && [ ! -L "$file" ]; then
            cp --preserve=mode,timestamps "$file" "$file.own" && mv -f "$file.own" "$file"
        fi
    done
done
"""
_HOOK = 'DPkg::Pre-Install-Pkgs {"/etc/apt/take-over";};\n'


def is_possible() -> bool:
    """Whether the host has dpkg, and no mount below /usr, which would rule out an overlay."""
    mounts = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
    return (_DPKG / "status").exists() and not any(path.startswith("/usr/") for path in mounts)


def _build(layer: Path) -> None:
    for folder, subfolders, _ in os.walk("/usr"):
        if os.stat(folder).st_mode & 0o005 != 0o005:  # private on the host, so it stays private
            subfolders.clear()
            continue
        (layer / folder[1:]).mkdir()
        subfolders[:] = set(subfolders) - _SKIPPED if folder.count("/") < _MAX_DEPTH else []
    for folder in (*_FOLDERS, "var/lib/dpkg/info", "etc/apt/apt.conf.d"):
        (layer / folder).mkdir(parents=True)
    for path in filter(Path.exists, _COPIED):
        shutil.copyfile(path, layer / path.relative_to("/"))
    for path in _DPKG.glob("info/*.list"):  # empty, and without the host's scripts and triggers
        (layer / path.relative_to("/")).touch()
    (layer / "etc/apt/apt.conf.d/take-over").write_text(_HOOK)
    (layer / "etc/apt/take-over").write_text(_TAKE_OWNERSHIP)
    (layer / "etc/apt/take-over").chmod(0o755)


async def apt_layer(settings: Settings, owner: tuple[int, int]) -> Path | None:
    """Returns the layer, building it if needed, or None if this host cannot have one."""
    if not is_possible():
        return None

    def build(partial: Path) -> None:
        _build(partial)
        cache.chown_tree(partial, owner)

    key = cache.digest(owner, cache.fingerprint(_DPKG / "status"), Path(__file__).read_bytes())
    return await cache.build_once(
        settings.folder("layers") / f"apt-v{FORMAT}-{key}",
        lambda partial: asyncio.to_thread(build, partial),
    )
