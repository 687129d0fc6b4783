"""Installs a package from conda-forge on the host."""

import asyncio
import subprocess
import sys
from pathlib import Path

INSTALLER = Path(__file__).with_name("conda_install.py")


async def install(prefix: Path, spec: str) -> str | None:
    """Returns the end of the installer's error output if it fails, and otherwise None.

    The installer is a process of its own, so that rattler's threads and memory leave with it.
    """
    command = [sys.executable, "-P", str(INSTALLER), str(prefix), spec]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    return done.stderr.strip()[-500:] if done.returncode else None
