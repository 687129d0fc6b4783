"""Runs a program on the host for what it prints."""

import subprocess
from collections.abc import Mapping
from pathlib import Path


def output_of(
    *command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> str:
    """Blocks until the program ends. If it fails, raises OSError with the end of its errors."""
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=env, stdin=subprocess.DEVNULL
    )
    if done.returncode:
        raise OSError(done.stderr.strip()[-400:] or f"{command[0]} failed")
    return done.stdout
