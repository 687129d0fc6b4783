"""A script: conda_install.py PREFIX SPEC... installs programs from conda-forge, without root."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def install_into(prefix: Path, specs: list[str]) -> None:
    with tempfile.TemporaryDirectory(dir=prefix) as cache:
        records = await solve(
            ["conda-forge"],
            specs,
            gateway=Gateway(cache_dir=Path(cache)),
            virtual_packages=VirtualPackage.detect(),
        )
        await install(records, prefix, cache_dir=Path(cache), show_progress=False)


if __name__ == "__main__":
    os.umask(0o022)  # a room's unprivileged ids run these programs
    os.chmod(sys.argv[1], 0o755)
    try:
        asyncio.run(install_into(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:
        sys.exit(str(error))
    os._exit(0)  # rattler's threads can crash the interpreter's shutdown
