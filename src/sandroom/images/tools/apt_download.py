"""Unpacks a package from the host's apt mirror into SANDROOM_HOME, without root."""

import asyncio
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from sandroom.api.errors import WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.images.tools.output import output_of
from sandroom.linux.host.distribution import archive_keyring
from sandroom.storage.cache import build_once

DEBIAN_SUITE = "trixie"  # Debian 13: the runsc of 12 is too old
# What a kernel's metapackage leads to. Ubuntu and Debian 14 ship the image and its modules apart.
_KERNEL_PART = re.compile(r"(?m)^linux-(?:image|base|binary|modules)-\d\S+")


class Package(NamedTuple):
    name: str
    vendor: str  # "debian" or "ubuntu"
    suite: str

    @property
    def can_be_fetched(self) -> bool:
        return bool(shutil.which("apt-get")) and archive_keyring(self.vendor).exists()


def mirrors(targets: str) -> list[str]:
    """Picks the repositories that may be the distribution's own, from apt's list of all.

    Each line is a URI, a release and a component. Updates and backports have a suffix or a slash.
    """
    rows = (line.split() for line in targets.splitlines())
    own = (row[0] for row in rows if row[2:] == ["main"] and row[1].isalpha())
    return list(dict.fromkeys(own))


def _fetch_from(mirror: str, package: Package, prefix: Path) -> None:
    with tempfile.TemporaryDirectory(dir=prefix) as name:
        work = Path(name)
        (work / "lists/partial").mkdir(parents=True)
        signed = f"[signed-by={archive_keyring(package.vendor)}]"
        (work / "sources.list").write_text(f"deb {signed} {mirror} {package.suite} main\n")
        settings = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "Cache": "."}
        settings |= {"State::Lists": "lists", "State::Status": "status"}
        folders = [f"-oDir::{key}={work / path}" for key, path in settings.items()]
        options = [*folders, "-qq", "-oAPT::Sandbox::User=root", "-oAcquire::Languages=none"]
        (work / "status").touch()
        output_of("apt-get", *options, "update", "--error-on=any")
        depends = output_of("apt-cache", *folders, "depends", "--recurse", "-i", package.name)
        names = _KERNEL_PART.findall(depends) or [package.name]
        output_of("apt-get", *options, "download", *names, cwd=work)
        for archive in work.glob("*.deb"):
            output_of("dpkg-deb", "-x", archive, prefix)


def _fetch(package: Package, prefix: Path) -> None:
    """Tries each mirror. Another vendor's repository fails the check of its signature."""
    columns = "--format=$(REPO_URI) $(RELEASE) $(COMPONENT)"
    failures = []
    for mirror in mirrors(output_of("apt-get", "indextargets", "--no-release-info", columns)):
        try:
            return _fetch_from(mirror, package, prefix)
        except OSError as error:
            failures.append(str(error))
    raise OSError("; ".join(failures) or "this machine's apt has no mirror of its distribution")


async def unpacked(settings: Settings, package: Package, problem: str, remedy: str) -> Path:
    """Returns the folder that holds the package's files. `problem` says why it is needed."""
    prefix = settings.folder("tools") / f"{package.name}-{package.suite}"

    async def install(partial: Path) -> None:
        if not package.can_be_fetched:
            raise WallUnavailableError(f"{problem}.", remedy)
        if settings.offline:
            raise WallUnavailableError(
                f"{problem}, and SANDROOM_OFFLINE forbids a download.", remedy
            )
        settings.say(f"{problem}: fetching {package.vendor.title()}'s {package.name} into {prefix}")
        try:
            await asyncio.to_thread(_fetch, package, partial)
        except OSError as error:
            raise WallUnavailableError(
                f"{problem}, and fetching it failed: {error}.", remedy
            ) from None

    return await build_once(prefix, install)
