"""A script that installs programs from conda-forge, without root.

    conda_install.py [--in-image] PREFIX SPEC...

--in-image is for use in a room. It runs the packages' own scripts, and adds to what is installed.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rattler import (
    Gateway,
    MatchSpec,
    PrefixRecord,
    VirtualPackage,
    VirtualPackageOverrides,
    install,
    solve,
)

_EARLIER_SPECS = "conda-meta/sandroom-specs"


def _name(spec: str) -> str:
    return MatchSpec(spec).name.normalized


def _with_earlier(prefix: Path, specs: list[str], installed: list[PrefixRecord]) -> list[str]:
    """Adds the specs of earlier installs, so that the solver does not remove their packages."""
    if (prefix / _EARLIER_SPECS).exists():
        earlier = (prefix / _EARLIER_SPECS).read_text().splitlines()
    else:  # another installer's
        earlier = [record.name.normalized for record in installed]
    stated = set(map(_name, specs))
    return [*(spec for spec in earlier if _name(spec) not in stated), *specs]


def _compile(prefix: Path) -> None:
    """Compiles bytecode. rattler does not, and each room would then compile what it imports."""
    for folder in {path.resolve() for path in prefix.glob("lib/python3*/site-packages")}:
        if (python := prefix / "bin/python3").exists():
            subprocess.run([python, "-I", "-m", "compileall", "-qq", "-j0", folder])


async def install_into(prefix: Path, specs: list[str], in_image: bool) -> None:
    installed = [PrefixRecord.from_path(path) for path in prefix.glob("conda-meta/*.json")]
    specs = _with_earlier(prefix, specs, installed)
    with tempfile.TemporaryDirectory(dir=None if in_image else prefix) as cache:
        records = await solve(
            ["conda-forge"],
            specs,
            gateway=Gateway(cache_dir=Path(cache)),
            locked_packages=installed,
            virtual_packages=VirtualPackage.detect(VirtualPackageOverrides.from_env()),
            add_pip_as_python_dependency=in_image,
        )
        if in_image:
            size = sum(record.size or 0 for record in records) / 2**20
            print(f"{len(records)} packages, {size:.0f} MiB to download at most", flush=True)
        await install(
            records, prefix, Path(cache), execute_link_scripts=in_image, show_progress=False
        )
    if in_image:
        (prefix / _EARLIER_SPECS).write_text("\n".join(specs))
        _compile(prefix)


if __name__ == "__main__":
    in_image = sys.argv[1] == "--in-image"
    folder, *wanted = sys.argv[2:] if in_image else sys.argv[1:]
    os.umask(0o022)  # a room's unprivileged ids run these programs
    os.chmod(folder, 0o755)
    try:
        asyncio.run(install_into(Path(folder), wanted, in_image))
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # rattler's threads can crash the interpreter's shutdown
