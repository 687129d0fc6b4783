"""What lets a room's root change the host's /usr, as `apt install` does, on the room's own disk.

The host's folders belong to a user that the room does not have, so an overlay cannot write in
them. This layer repeats them, empty, under the room's ids, and says what is installed already.
"""

import asyncio
import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sandroom.api.settings import Settings
from sandroom.images.bare_root import SUDO
from sandroom.images.host_root import system_digest
from sandroom.storage import cache, ctimes

if TYPE_CHECKING:
    from sandroom.images.package_database import Shipped

FORMAT = 1
_DPKG = Path("/var/lib/dpkg")
_MAX_DEPTH = 7
_SKIPPED = {"node_modules", "site-packages"}
# Of dpkg's database, the room gets what describes /usr. Scripts and debconf's answers stay out.
_COPIED = ("arch", "diversions", "info/format", "info/*.templates", "alternatives/*")
_FOLDERS = ("alternatives", "info", "triggers", "updates")
# dpkg hard-links each file that it upgrades, which only the file's owner may do. So this hook
# first replaces the package's existing files with copies that the room's root owns, and also
# those that a diversion could lead to.
_TAKE_OWNERSHIP = r"""#!/bin/sh
while read -r package; do
    dpkg-deb --fsys-tarfile "$package" | tar -t --quoting-style=literal
done | cut -c2- | cat - /var/lib/dpkg/diversions | perl -ne '
    chomp;
    next if !m{^/} or -l or !-f _ or -o _ or !open my $old, "<", $_;
    my @was = stat $old;
    open my $new, ">", "$_.own" or die "$_: $!\n";
    while (read $old, my $chunk, 1 << 20) { print $new $chunk }
    close $new and chmod $was[2] & 07777, "$_.own" and utime @was[8, 9], "$_.own"
        and rename "$_.own", $_ or die "$_: $!\n";
'
"""
_SCRIPTS = {
    "etc/apt/take-over": _TAKE_OWNERSHIP,
    # As in Docker, installing a service does not start it.
    "usr/sbin/policy-rc.d": "#!/bin/sh\nexit 101\n",
}
# The second line does the work of libc's trigger. The third lets users run crontab, which gains no
# group in a room. The folder stays sticky, and cron ignores a table that another user owns.
# The fourth is for apt 3.0's solver, which removes no package that counts as manually installed.
# In a room all do, so nothing that conflicts with one of the host's could be installed.
_HOOKS = """DPkg::Pre-Install-Pkgs {"/etc/apt/take-over";};
DPkg::Post-Invoke {"ldconfig -X || true";};
DPkg::Post-Invoke {"chmod -f o+wx /var/spool/cron/crontabs || true";};
APT::Solver::RemoveManual "true";
"""


def lower_usr() -> Path | None:
    """Returns the path of the host's /usr that goes under this layer, if it can be overlaid."""
    from sandroom.linux.host.mounts import usr_for_overlay

    return usr_for_overlay()


def has_dpkg() -> bool:
    """Whether dpkg manages the host. Fedora and Arch can have it as a tool, with nothing listed."""
    with suppress(OSError):
        return (_DPKG / "status").stat().st_size > 0
    return False


def why_no_apt() -> str:
    """Says why apt cannot change the host's system in a room, or returns "" if it can."""
    from sandroom.linux.host.distribution import distribution
    from sandroom.linux.host.mounts import usr_remedy

    if not has_dpkg():
        return f"The host runs {distribution().name}, which has no apt."
    return "" if lower_usr() else usr_remedy()


def _add_dpkg(layer: Path, shipped: "Shipped") -> None:
    from sandroom.images import base_system, dpkg_status

    host, database = Path("/"), layer / _DPKG.relative_to("/")
    for folder in _FOLDERS:
        (database / folder).mkdir(parents=True)
    for path in (path for pattern in _COPIED for path in _DPKG.glob(pattern)):
        shutil.copyfile(path, database / path.relative_to(_DPKG))
    for path in _DPKG.glob("info/*.list"):
        (database / "info" / path.name).touch()
    files = dpkg_status.room_database(host, base_system.entries(host, shipped))
    for name, text in files.items():
        (database / name).write_bytes(os.fsencode(text))
    for name, text in {**_SCRIPTS, "etc/apt/apt.conf.d/take-over": _HOOKS}.items():
        # Where /usr/sbin is a link to bin, a folder of that name would cover it.
        file = layer / name.replace("usr/sbin", os.path.realpath("/usr/sbin")[1:])
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755 if name in _SCRIPTS else 0o644)


def _folders_of(files: Iterable[str]) -> set[str]:
    """Returns the folders above the files. A package may know /usr/lib as /lib."""
    found: set[str] = set()
    for path in files:
        folder = path.rpartition("/")[0]
        folder = folder if folder.startswith("/usr") else f"/usr{folder}"
        while folder and folder not in found:
            found.add(folder)
            folder = folder.rpartition("/")[0]
    return found


def _repeat(folder: str, layer: Path) -> bool:
    """Makes a folder of the host's in the layer. Returns whether rooms may see what it holds."""
    mode = os.lstat(folder).st_mode
    if not stat.S_ISDIR(mode):
        return False
    os.mkdir(copy := f"{layer}{folder}")
    if mode & 0o005 == 0o005:
        return True
    # An opaque folder covers the private one, so that packages can still put their files there.
    with suppress(OSError):  # without it, the overlay refuses each look-up in the private one
        os.setxattr(copy, "user.overlay.opaque", b"y")
    return False


def _build(layer: Path, usr: Path) -> None:
    from sandroom.images.package_database import Shipped, read_shipped

    shipped = read_shipped(Path("/")) if has_dpkg() else Shipped()
    packaged = _folders_of(shipped.checksums)  # an upgrade writes in them, however deep they are
    (layer / "usr").mkdir()
    for walked, subfolders, _ in os.walk(usr):
        folder = f"/usr{walked.removeprefix(str(usr))}"
        is_shallow = folder.count("/") < _MAX_DEPTH and _SKIPPED.isdisjoint(folder.split("/"))
        subfolders[:] = [
            name
            for name in subfolders
            if f"{folder}/{name}" in packaged or (is_shallow and name not in _SKIPPED)
            if _repeat(f"{folder}/{name}", layer)
        ]
    # Here and not in the upper folder, or every snapshot and step with sudo would change /usr.
    (layer / "usr/bin/sudo").symlink_to(SUDO)
    if has_dpkg():
        _add_dpkg(layer, shipped)


async def apt_layer(settings: Settings, owner: tuple[int, int]) -> Path | None:
    """Returns the layer, building it if needed, or None if this host cannot have one."""
    if not (usr := lower_usr()):
        return None

    def build(partial: Path) -> None:
        _build(partial, usr)
        cache.chown_tree(partial, owner)

    key = cache.digest(owner, system_digest())
    return await ctimes.build_once(
        settings.folder("layers") / f"apt-v{FORMAT}-{key}",
        lambda partial: asyncio.to_thread(build, partial),
    )
