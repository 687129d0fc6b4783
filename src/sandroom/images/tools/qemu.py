"""Finds QEMU, and copies what it needs from outside the system's folders, for its jail."""

import asyncio
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandroom.api.errors import WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.images.tools.output import output_of
from sandroom.linux.host import QEMU_PROGRAMS, SYSTEM_FOLDERS
from sandroom.linux.host.distribution import install_hint
from sandroom.storage import cache

_BANNER = "QEMU emulator version "
_IDLE = "-M none -accel tcg -accel kvm -nodefaults -no-user-config -display none -sandbox on -S"
_QUESTIONS = '{"execute": "qmp_capabilities"}\n{"execute": "query-machines"}\n'
_FIRMWARE = ("bios-microvm.bin", "bios-256k.bin", "linuxboot_dma.bin", "pvh.bin", "kvmvapic.bin")
_LIBRARY = re.compile(r"(?m)^\t(?:\S+ => )?(/.*) \(0x\w+\)$")
_ACCELERATOR_MODULE = re.compile(r"(?m) (/.*/accel-[\w-]+\.so)$")


class Installation(NamedTuple):
    program: Path
    version: str
    machines: set[str]  # Red Hat builds QEMU without "microvm"
    environment: dict[str, str]
    layer: Path | None  # copies of the files that a jail would lack, each at its own path


def _ask(command: str) -> tuple[Path, set[str], list[str]]:
    """Starts QEMU with no machine. Returns its real program, its machines and its loaded modules.

    The command may be a wrapper, as Nix's is.
    """
    pipe = subprocess.PIPE
    argv = [command, *_IDLE.split(), "-qmp", "stdio"]
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as qemu:
        assert qemu.stdin and qemu.stdout and qemu.stderr
        try:
            with suppress(BrokenPipeError):
                os.write(qemu.stdin.fileno(), _QUESTIONS.encode())
            for line in qemu.stdout:
                if isinstance(machines := json.loads(line).get("return"), list):
                    process = Path(f"/proc/{qemu.pid}")
                    modules = _ACCELERATOR_MODULE.findall((process / "maps").read_text())
                    return (process / "exe").readlink(), {m["name"] for m in machines}, modules
            raise OSError(qemu.stderr.read().strip()[-400:])
        finally:
            qemu.kill()


def _needed_files(program: Path) -> list[str]:
    """Asks the dynamic loader and QEMU where they look, with a jail's empty environment."""
    loaded = output_of(program, "--version", env={"LD_TRACE_LOADED_OBJECTS": "1"})
    folders = output_of(program, "-L", "help", env={}).splitlines()
    firmware = (f"{folder}/{name}" for folder in folders for name in _FIRMWARE)
    return [str(program), *_LIBRARY.findall(loaded), *filter(os.path.isfile, firmware)]


def _outside_the_system(paths: Iterable[str]) -> list[Path]:
    """Lists the paths at which a jail needs a copy. A link in /usr may lead out of it."""

    def is_outside(path: str) -> bool:
        return os.path.normpath(path).split("/")[1] not in SYSTEM_FOLDERS

    wanted = (path if is_outside(path) else os.path.realpath(path) for path in paths)
    return sorted({Path(path) for path in wanted if is_outside(path)})


def _copy(files: Iterable[Path], layer: Path) -> None:
    """Copies only these files, since the rest of a prefix may be the user's own."""
    for file in files:
        copy = layer / file.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)  # with each folder that a ".." leaves
        shutil.copy(file, copy)
    cache.chown_tree(layer, (os.geteuid(), os.getegid()))


def _examine(command: str) -> tuple[Installation, list[Path]]:
    banner = output_of(command, "--version").partition("\n")[0]
    if not banner.startswith(_BANNER):
        raise OSError("it is not QEMU")
    program, machines, modules = _ask(command)
    # A module is known only by its real path, and QEMU may have found it through a link.
    environment = {"QEMU_MODULE_DIR": os.path.dirname(modules[0])} if modules else {}
    version = banner.removeprefix(_BANNER)
    found = Installation(program, version, machines, environment, None)
    return found, _outside_the_system([*_needed_files(program), *modules])


async def find_qemu(settings: Settings) -> Installation:
    names = [settings.qemu] if settings.qemu else QEMU_PROGRAMS
    remedy = f"{install_hint('qemu-system-x86_64')}, or set SANDROOM_QEMU."
    if not (command := next(filter(None, map(shutil.which, names)), None)):
        raise WallUnavailableError(f"There is no {names[0]}.", remedy)
    try:
        found, files = await asyncio.to_thread(_examine, command)
        if not files:
            return found
        key = cache.digest([(file, cache.fingerprint(file)) for file in files])
        layer = await cache.build_once(
            settings.folder("tools") / f"qemu-{key}",
            lambda partial: asyncio.to_thread(_copy, files, partial),
        )
    except (OSError, ValueError) as error:
        raise WallUnavailableError(f"{command} cannot run a room: {error}.", remedy) from None
    return found._replace(layer=layer)
