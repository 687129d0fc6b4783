"""Finds runsc, QEMU and a kernel. On Debian, it can fetch the first and the last, without root."""

import asyncio
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from sandroom.api.errors import WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.storage.cache import build_once

_OLDEST_RUNSC = 20240729
_SUITE = "trixie"  # Debian 13: the runsc of 12 is too old
_GET_RUNSC = f"Install runsc {_OLDEST_RUNSC} or later, on PATH or at SANDROOM_RUNSC."
_GET_QEMU = "Install it (qemu-system-x86 on Debian and Ubuntu), or set SANDROOM_QEMU."
_GET_KERNEL = (
    "Set SANDROOM_KERNEL to a vmlinuz-VERSION that has ../lib/modules/VERSION beside its folder."
)


def _output_of(*command: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, stdin=subprocess.DEVNULL
    )
    if done.returncode:
        raise OSError(done.stderr.strip()[-400:] or f"{command[0]} failed")
    return done.stdout


def _fetch(package: str, prefix: Path) -> None:
    """Unpacks a Debian package into `prefix`, using the host's apt mirror and keys."""
    sites = _output_of(
        "apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"
    ).split()
    if not (mirrors := [site for site in sites if site.rstrip("/").endswith("/debian")]):
        raise OSError("this machine's apt has no Debian mirror")
    with tempfile.TemporaryDirectory(dir=prefix) as name:
        work = Path(name)
        (work / "lists/partial").mkdir(parents=True)
        (work / "sources.list").write_text(f"deb {mirrors[0]} {_SUITE} main\n")
        settings = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "Cache": "."}
        settings |= {"State::Lists": "lists", "State::Status": "status"}
        folders = [f"-oDir::{key}={work / path}" for key, path in settings.items()]
        options = [*folders, "-qq", "-oAPT::Sandbox::User=root", "-oAcquire::Languages=none"]
        (work / "status").touch()
        _output_of("apt-get", *options, "update", "--error-on=any")
        if package.startswith("linux"):  # a metapackage, which depends on the current kernel
            depends = _output_of("apt-cache", *folders, "depends", "--recurse", "-i", package)
            package = re.findall(r"(?m)^linux-image-\d\S+", depends)[0]
        _output_of("apt-get", *options, "download", package, cwd=work)
        _output_of("dpkg-deb", "-x", next(work.glob("*.deb")), prefix)


async def _from_debian(settings: Settings, package: str, problem: str, remedy: str) -> Path:
    prefix = settings.folder("tools") / f"{package}-{_SUITE}"

    async def install(partial: Path) -> None:
        if settings.offline:
            raise WallUnavailableError(
                f"{problem}, and SANDROOM_OFFLINE forbids a download.", remedy
            )
        if not shutil.which("apt-get"):
            raise WallUnavailableError(f"{problem}.", remedy)
        settings.say(f"{problem}: fetching Debian's {package} into {prefix}")
        try:
            await asyncio.to_thread(_fetch, package, partial)
        except (OSError, LookupError) as error:
            raise WallUnavailableError(
                f"{problem}, and fetching it failed: {error}.", remedy
            ) from None

    return await build_once(prefix, install)


async def _version(program: str | Path | None) -> str:
    if not program:
        return ""
    try:
        output = await asyncio.to_thread(_output_of, program, "--version")
    except OSError:
        return ""
    return output.partition("\n")[0]


def _is_recent(version: str) -> bool:
    return any(int(date) >= _OLDEST_RUNSC for date in re.findall(r"20\d{6}", version))


async def find_runsc(settings: Settings) -> tuple[Path, str]:
    """Returns the path and version of runsc, and fetches it if the host has no recent one."""
    found = shutil.which(settings.runsc or "runsc")
    if not _is_recent(version := await _version(found)):
        if settings.runsc:
            wanted = "a recent runsc" if found else "a program that this account can run"
            raise WallUnavailableError(
                f"SANDROOM_RUNSC={settings.runsc} is not {wanted}.", _GET_RUNSC
            )
        problem = f"{found} is too old" if found else "runsc is not installed"
        found = str(await _from_debian(settings, "runsc", problem, _GET_RUNSC) / "usr/bin/runsc")
        version = await _version(found)
    assert found
    return Path(found).resolve(), version.removeprefix("runsc version ")


async def find_qemu(settings: Settings) -> tuple[Path, str]:
    found = shutil.which(settings.qemu or "qemu-system-x86_64")
    if not found or not (version := await _version(found)):
        raise WallUnavailableError(
            f"There is no {settings.qemu or 'qemu-system-x86_64'}.", _GET_QEMU
        )
    return Path(found).resolve(), version.removeprefix("QEMU emulator version ")


def _with_modules(kernel: Path) -> tuple[Path, Path] | None:
    version = kernel.name.removeprefix("vmlinuz-")
    for folder in (kernel.parent.parent / lib / "modules" / version for lib in ("lib", "usr/lib")):
        if os.access(kernel, os.R_OK) and (folder / "modules.builtin").exists():
            return kernel, folder
    return None


async def find_kernel(settings: Settings) -> tuple[Path, Path]:
    """Returns a kernel image and the folder of its modules: by default, the host's own."""
    kernel = Path(settings.kernel or f"/boot/vmlinuz-{platform.release()}").resolve()
    if found := _with_modules(kernel):
        return found
    if not settings.kernel:
        problem = "There is no kernel for VMs"
        prefix = await _from_debian(settings, "linux-image-cloud-amd64", problem, _GET_KERNEL)
        if found := _with_modules(next(prefix.glob("boot/vmlinuz-*"))):
            return found
    raise WallUnavailableError(
        f"SANDROOM_KERNEL={settings.kernel} cannot be read, or has no modules.", _GET_KERNEL
    )
