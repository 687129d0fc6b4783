"""Builds a package layer inside a room that can reach only the host's Python indexes."""

import asyncio
import os
import re
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sandroom.api.audit import without_logins
from sandroom.api.errors import PackageError
from sandroom.api.operations import rooms as ops
from sandroom.api.settings import Settings, printable
from sandroom.api.specs import Mount, Network, RoomSpec
from sandroom.images import package_layers
from sandroom.images.interpreter import VENV
from sandroom.rooms.features import commands
from sandroom.rooms.features.files import list_files
from sandroom.rooms.features.watchdog import Watchdog
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.open_room import OpenLinuxRoom
from sandroom.rooms.resolve import Defaults
from sandroom.storage import cache
from sandroom.walls.driver import LinuxDriver

if TYPE_CHECKING:
    from sandroom.network.registries import Registries

_TIMEOUT = 1800
_BUILT = "/tmp/layer"
_UV = "/opt/uv"
_PROGRESS = re.compile(r"Resolved|Downloading|Building|Prepared|Installed")
UV_FLAGS = (
    *("--no-config", "--no-progress", "--link-mode", "hardlink"),
    *("--index-strategy", "unsafe-best-match"),  # as pip chooses
)
# uv would compile the packages' own tests too, which are more than half of pandas.
_COMPILE = [f"{VENV}/bin/python", "-IS", "-m", "compileall", "-qq", "-j0", "-x/tests/", _BUILT]
# Opens the room in which packages are installed.
OpenInternal = Callable[[RoomSpec, Defaults], Awaitable[OpenLinuxRoom]]


def index_flags(
    settings: Settings, registries: "Registries", mount_folder: Callable[[str], str]
) -> list[str]:
    """Returns uv's index flags. `mount_folder` mounts a host folder and gives its target."""
    flags = []
    if registries.local_index:
        flags += ["--default-index", f"file://{mount_folder(registries.local_index)}"]
    elif settings.offline or "PIP_NO_INDEX" in registries.env:
        flags += ["--no-index"]
    for link in (*registries.env.get("PIP_FIND_LINKS", "").split(), *registries.local_links):
        flags += ["--find-links", mount_folder(link) if link.startswith("/") else link]
    return flags


async def package_layer(
    settings: Settings, driver: LinuxDriver, packages: Sequence[str], open_room: OpenInternal
) -> Path:
    """Returns the cached layer with these packages, and builds it first if there is none."""
    stripped = (package.strip() for package in packages)
    wanted = [
        os.path.abspath(os.path.expanduser(p)) if package_layers.is_local(p) else p
        for p in stripped
    ]
    name = package_layers.layer_name(wanted, driver.python, driver.file_owner)
    builder = _Builder(settings, driver, wanted, open_room)
    return await cache.build_once(settings.folder("layers") / name, builder.build)


class _Builder:
    def __init__(
        self, settings: Settings, driver: LinuxDriver, packages: list[str], open_room: OpenInternal
    ) -> None:
        self._settings = settings
        self._driver = driver
        self._packages = packages
        self._shown = without_logins(", ".join(packages))
        self._open_room = open_room
        self._unfinished_line = b""

    def _show(self, _: str, data: bytes) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + data)[-65536:].split(b"\n")
        for line in lines:
            if _PROGRESS.match(text := line.decode(errors="replace").strip()):
                self._settings.say(f"  {text[:200]}")

    async def build(self, layer: Path) -> None:
        from uv import find_uv_bin

        from sandroom.network.tool_settings import find_pip_registries

        self._settings.say(f"installing {self._shown} (once; later rooms reuse it)")
        registries = await asyncio.to_thread(find_pip_registries)
        registries.use_uv_as_pip()
        mounts = [Mount(find_uv_bin(), _UV)]

        def shared(path: str, *, built_in_place: bool = False) -> str:
            target = f"/opt/sources/{len(mounts)}/{os.path.basename(path.rstrip('/'))}"
            mounts.append(Mount(path, target, copy_on_write=built_in_place and os.path.isdir(path)))
            return target

        argv = [_UV, "pip", "install", *UV_FLAGS, "--python", f"{VENV}/bin/python"]
        argv += ["--prefix", _BUILT, *index_flags(self._settings, registries, shared)]
        argv.append("--")
        for package in self._packages:
            is_local = package_layers.is_local(package)
            argv.append(shared(package, built_in_place=True) if is_local else package)

        disk = self._settings.image_size_limit
        limits = {"memory": 4 << 30, "cpus": None, "processes": 1024, "disk": disk}
        opened = await self._open_room(RoomSpec(mounts=tuple(mounts)), limits)
        room = opened.room
        try:
            if not self._settings.offline:
                await opened.network.set_network(Network(), registries)
            room.hold()
            await self._install(room, argv)
            await self._collect(room, layer)
        finally:
            await room.close()

    async def _install(self, room: LinuxRoom, argv: list[str]) -> None:
        install = ops.Exec(room=room.id, command=argv, timeout=_TIMEOUT)
        result = await commands.execute(room, install, self._show)
        if result.ok:
            compiling = ops.Exec(room=room.id, command=_COMPILE, timeout=_TIMEOUT)
            result = await commands.execute(room, compiling)
            if not result.stopped_by:  # some packages ship files that do not compile
                return
        cause = f"stopped by {result.stopped_by}" if result.stopped_by else result.stderr.strip()
        offline = "SANDROOM_OFFLINE allows only local files and find-links folders."
        raise PackageError(
            f"Installing {self._shown} failed: {printable(without_logins(cause[-2000:]))}",
            offline if self._settings.offline else "",
        )

    async def _collect(self, room: LinuxRoom, layer: Path) -> None:
        """Copies the installed files out of the room, into the layer."""
        listing = await list_files(room, ops.ListFiles(room=room.id, path=_BUILT, recursive=True))
        files = [info for info in listing if info.type == "file"]
        size = sum(info.size for info in files)
        if size > self._settings.image_size_limit:
            raise PackageError("The packages take more than SANDROOM_MAX_IMAGE_SIZE.")
        argv = ["/usr/bin/xargs", "-0r", "/bin/cat", "--"]
        payload, _ = await commands.command_payload(room, ops.Exec(room=room.id, command=argv))
        with tempfile.TemporaryFile(dir=layer) as contents:

            def save(number: int, data: bytes) -> None:
                if number == 1 and contents.tell() <= size:
                    contents.write(data)

            stream = room.instance.connection.spawn(payload, save)
            watchdog = Watchdog(room, stream, _TIMEOUT)
            try:
                await stream.write(b"".join(os.fsencode(info.path) + b"\0" for info in files))
                stream.end_input()
                await stream.until()
                if stream.exit_code or contents.tell() != size:
                    raise PackageError("The installed files changed while they were being stored.")
                contents.seek(0)
                await asyncio.to_thread(
                    package_layers.unpack, contents, files, layer, self._driver.file_owner
                )
            except (OSError, OverflowError, ValueError) as error:
                raise PackageError(f"The layer cannot be stored: {printable(str(error))}") from None
            finally:
                watchdog.cancel()
