"""Finds a recent bubblewrap, or installs a pinned one from conda-forge."""

import re
import shutil
import subprocess
from pathlib import Path

from sandroom.api.errors import WallUnavailableError
from sandroom.api.settings import Settings
from sandroom.storage.ctimes import build_once

PINNED = "0.11.1"
_OLDEST = (0, 11)  # the first with overlays
_REMEDY = "Install bubblewrap 0.11 or later, on PATH or at SANDROOM_BWRAP"


def version_of(program: str | Path) -> str:
    try:
        return subprocess.run([program, "--version"], capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


def _is_recent(program: str) -> bool:
    match = re.match(r"bubblewrap (\d+)\.(\d+)", version_of(program))
    return match is not None and (int(match[1]), int(match[2])) >= _OLDEST


async def find_bubblewrap(settings: Settings) -> Path:
    if settings.bwrap:
        if not _is_recent(settings.bwrap):
            raise WallUnavailableError(
                f"SANDROOM_BWRAP={settings.bwrap} is not bubblewrap 0.11 or later.", f"{_REMEDY}."
            )
        return Path(shutil.which(settings.bwrap) or settings.bwrap).resolve()
    if (system := shutil.which("bwrap")) and _is_recent(system):
        return Path(system).resolve()
    problem = f"{system} is older than 0.11" if system else "bubblewrap is not installed"
    prefix = settings.folder("tools") / f"bubblewrap-{PINNED}"

    async def install(partial: Path) -> None:
        from sandroom.images.tools import conda

        if settings.offline:
            raise WallUnavailableError(
                f"{problem}, and SANDROOM_OFFLINE forbids a download.",
                f"{_REMEDY}, or unset SANDROOM_OFFLINE.",
            )
        settings.say(f"{problem}: installing {PINNED} from conda-forge into {prefix}")
        error = await conda.install(partial, f"bubblewrap=={PINNED}")
        if error is not None:
            raise WallUnavailableError(
                f"{problem}, and installing it failed: {error}",
                f"Check the connection to conda-forge. Or: {_REMEDY}.",
            )

    return await build_once(prefix, install) / "bin/bwrap"
