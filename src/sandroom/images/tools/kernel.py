"""Finds a Linux kernel for VMs, and its modules. On Debian and Ubuntu, it can fetch one."""

import asyncio
import os
import platform
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from sandroom.api.errors import WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.images.tools.apt_download import DEBIAN_SUITE, Package, unpacked
from sandroom.linux.host import KERNEL_IMAGES
from sandroom.linux.host.distribution import distribution

# Ubuntu lets only root read the kernel that is installed, but anyone can download one.
_UBUNTU = Package("linux-image-virtual", "ubuntu", "noble-updates")
_DEBIAN = Package("linux-image-cloud-amd64", "debian", DEBIAN_SUITE)
_MODULE = re.compile(r"([\w-]+)\.ko(?:\.gz|\.xz|\.zst)?")
# From Linux's boot protocol for x86. The pointer counts from the start of the setup code.
_SETUP, _MAGIC, _VERSION_POINTER = 0x200, 0x202, 0x20E
_SET_IT = "SANDROOM_KERNEL to a readable vmlinuz that has lib/modules/VERSION in a folder above it"


class Kernel(NamedTuple):
    image: Path
    folder: Path  # of its modules, and named for its version
    modules: Mapping[str, Path | None]  # one that is built in has no file


def _version(image: Path) -> str:
    """Reads a bzImage's version, which Arch leaves out of the file's name, and Fedora too."""
    with image.open("rb") as file:
        head = file.read(1 << 17)
    if not head.startswith(b"HdrS", _MAGIC):
        return image.name.removeprefix("vmlinuz-")
    start = _SETUP + int.from_bytes(head[_VERSION_POINTER : _VERSION_POINTER + 2], "little")
    return re.split(rb"[ \0]", head[start:], maxsplit=1)[0].decode(errors="replace")


def _modules(folder: Path) -> dict[str, Path | None]:
    found: dict[str, Path | None] = {}
    for parent, _, names in os.walk(folder):
        for match in filter(None, map(_MODULE.fullmatch, names)):
            found[match[1]] = Path(parent, match[0])
    found |= dict.fromkeys(_MODULE.findall((folder / "modules.builtin").read_text()))
    return {name.replace("-", "_"): path for name, path in found.items()}


def _read(image: Path, needed: Collection[str]) -> Kernel:
    """Raises OSError, with a clause that says what is wrong with this kernel."""
    try:
        version = _version(image)
    except OSError:
        raise OSError(f"{image} cannot be read") from None
    folders = (
        above / lib / "modules" / version for above in image.parents for lib in ("lib", "usr/lib")
    )
    if not (folder := next((f for f in folders if os.path.isfile(f / "modules.builtin")), None)):
        raise OSError(f"{image} has no modules")
    modules = _modules(folder)
    if missing := [name for name in needed if name not in modules]:
        raise OSError(f"{image} lacks {', '.join(missing)}")
    return Kernel(image, folder, modules)


def installed_kernel(system: Path, needed: Collection[str]) -> Kernel:
    """Returns the running kernel if it will do, or else the newest that will. It blocks."""
    paths = (path for pattern in KERNEL_IMAGES for path in system.glob(pattern))
    images = [path.resolve() for path in paths if os.path.isfile(path)]
    names = {f"vmlinuz-{platform.release()}", platform.release()}
    images.sort(key=lambda path: (names.isdisjoint(path.parts), -path.stat().st_mtime))
    causes = []
    for image in images:
        try:
            return _read(image, needed)
        except OSError as error:
            causes.append(str(error))
    raise OSError(causes[0] if causes else "none is installed")


def _remedy() -> str:
    command = distribution().install_command("vmlinuz")
    return f"Run `{command}`, or set {_SET_IT}." if command else f"Set {_SET_IT}."


async def find_kernel(settings: Settings, needed: Collection[str] = ()) -> Kernel:
    """Returns a kernel that has the `needed` modules: by default, one of the host's own."""
    try:
        if settings.kernel:
            return await asyncio.to_thread(_read, Path(settings.kernel).resolve(), needed)
        return await asyncio.to_thread(installed_kernel, Path("/"), needed)
    except OSError as error:
        problem = f"There is no kernel for VMs ({error})"
    if settings.kernel:
        raise WallUnavailableError(f"{problem}.", f"Set {_SET_IT}.")
    is_ubuntu = _UBUNTU.can_be_fetched and distribution().id != "debian"
    prefix = await unpacked(settings, _UBUNTU if is_ubuntu else _DEBIAN, problem, _remedy())
    try:
        return await asyncio.to_thread(installed_kernel, prefix, needed)
    except OSError as error:
        raise WallUnavailableError(f"The fetched kernel will not do: {error}.", _remedy()) from None
