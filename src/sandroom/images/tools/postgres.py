"""Finds the system's PostgreSQL, or installs one from conda-forge."""

import asyncio
import glob
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from sandroom.api.errors import UnsupportedError
from sandroom.api.settings import Settings
from sandroom.api.specs import Mount
from sandroom.images.tools import conda
from sandroom.linux.host.distribution import install_hint
from sandroom.storage import cache

PINNED = 18
_OLDEST = 12  # the first that can turn off the recycling of its write-ahead log
_NEEDED = ("postgres", "initdb", "psql")
_PREFIXES = (
    "/usr/lib/postgresql/*",
    "/usr/pgsql-*",
    "/usr/libexec/postgresql*",
    "/usr/local/pgsql",
)


class Installation(NamedTuple):
    programs: str  # the folder, as a room sees it
    server: Path  # on the host
    mounts: tuple[Mount, ...] = ()

    def identity(self) -> object:
        return self.programs, cache.fingerprint(self.server)


def _major_version(folder: Path) -> int:
    """Returns the version in a bin folder, or 0 if it is too old or a room could not run it."""
    programs = [(folder / name).resolve() for name in _NEEDED]
    if not all(path.is_file() and path.is_relative_to("/usr") for path in programs):
        return 0
    printed = subprocess.run([programs[0], "--version"], capture_output=True, text=True).stdout
    match = re.search(r"\(PostgreSQL\) (\d+)", printed)
    return int(match[1]) if match and int(match[1]) >= _OLDEST else 0


def _in_system(setting: str) -> Installation | None:
    prefixes = [
        *(found for pattern in _PREFIXES for found in glob.glob(pattern)),
        "/usr/local",
        "/usr",
    ]
    folders = [Path(setting).resolve()] if setting else [Path(p, "bin") for p in prefixes]
    version, folder = max((_major_version(folder), folder) for folder in folders)
    if setting and not version:
        raise UnsupportedError(
            f"SANDROOM_POSTGRES={setting} is not the bin folder of PostgreSQL {_OLDEST} or later "
            "under /usr.",
            'Correct it, unset it, or set it to "conda-forge".',
        )
    return Installation(str(folder), folder / "postgres") if version else None


async def _from_conda_forge(settings: Settings) -> Installation:
    prefix = settings.folder("tools") / f"postgresql-{PINNED}"

    async def install(partial: Path) -> None:
        if settings.offline:
            raise UnsupportedError(
                "PostgreSQL has to be installed, and SANDROOM_OFFLINE forbids a download.",
                f"{install_hint('postgres')}, or unset SANDROOM_OFFLINE.",
            )
        settings.say(f"installing PostgreSQL {PINNED} from conda-forge into {prefix}")
        error = await conda.install(partial, f"postgresql={PINNED}")
        if error is not None:
            raise UnsupportedError(
                f"Installing PostgreSQL failed: {error}",
                f"Check the connection to conda-forge. Or: {install_hint('postgres')}.",
            )
        (partial / "installed-at").write_text(str(partial))

    prefix = await cache.build_once(prefix, install)
    # The installer wrote that path into the programs, which look for time zones under it.
    mount = Mount(prefix, (prefix / "installed-at").read_text())
    return Installation(f"{mount.target}/bin", prefix / "bin/postgres", (mount,))


async def find_postgres(settings: Settings) -> Installation:
    is_forced = settings.postgres.lower() == "conda-forge"
    found = None if is_forced else await asyncio.to_thread(_in_system, settings.postgres)
    return found or await _from_conda_forge(settings)
