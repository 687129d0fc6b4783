"""Obtains the third-party JavaScript of ../packages from npm, and bundles it with esbuild."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent.parent / "packages"
_CONDA_INSTALL = SOURCES.parents[2] / "src/sandroom/images/tools/conda_install.py"
_NOT_SOURCES = ("node_modules", ".npmrc")  # of a developer who changes the pins


def _digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(SOURCES.rglob("*")):
        name = path.relative_to(SOURCES)
        if path.is_file() and name.parts[0] not in _NOT_SOURCES:
            digest.update(name.as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _node_and_npm(scratch: Path) -> tuple[list[str], list[str]]:
    """Gives the two commands. A machine that lacks them gets them from conda-forge."""
    node, npm = shutil.which("node"), shutil.which("npm")
    if node and npm:
        return [node], [npm]
    scratch.mkdir()
    subprocess.run([sys.executable, "-P", _CONDA_INSTALL, scratch, "nodejs>=20"], check=True)
    if sys.platform == "win32":
        return [str(scratch / "node.exe")], [str(scratch / "npm.cmd")]
    node = str(scratch / "bin/node")
    return [node], [node, str(scratch / "bin/npm")]


def _install(npm: list[str], folder: Path) -> None:
    """npm checks each package against its hash in the lock file, and runs none of its scripts."""
    flags = ["--ignore-scripts", "--include=optional", "--prefer-offline", "--loglevel=error"]
    subprocess.run([*npm, "ci", *flags, "--no-audit", "--no-fund"], cwd=folder, check=True)


def fetch(folder: Path) -> Path:
    """Gives an archive of the bundles. Our own source package holds it, and a checkout makes it."""
    archive = folder / f"packages-{_digest()}.zip"
    if archive.exists():
        return archive
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as place:
        scratch = Path(place).resolve()
        work, bundles = scratch / "packages", scratch / "bundles"
        shutil.copytree(SOURCES, work, ignore=shutil.ignore_patterns(*_NOT_SOURCES))
        node, npm = _node_and_npm(scratch / "node")
        _install(npm, work)
        bundles.mkdir()
        subprocess.run([*node, "bundle.mjs", bundles], cwd=work, check=True)
        Path(shutil.make_archive(str(bundles), "zip", bundles)).replace(archive)
    return archive
