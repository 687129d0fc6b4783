"""The default room's root: everything but /usr and Python, which are bound in read-only."""

import asyncio
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

from msgspec import Struct

from sandroom.api.settings import Settings
from sandroom.api.specs import WORKSPACE
from sandroom.images import bare_root
from sandroom.images.interpreter import VENV, Interpreter
from sandroom.linux.host import CA_BUNDLES, SYSTEM_FOLDERS, SYSTEM_PATH, TRUST_LINKS, package_stamps
from sandroom.linux.programs import PYTHON_SOURCES
from sandroom.storage import cache, ctimes

FORMAT = 1
HOME = "/home/user"
PATH = f"{VENV}/bin:{HOME}/.local/bin:{SYSTEM_PATH}"

_PROFILE = f"""export PATH={PATH}
for file in /etc/profile.d/*.sh; do [ ! -r "$file" ] || . "$file"; done
unset file
"""
# These change without a package. A packaged file that is edited later is still right as shipped.
_INDEX_STAMPS = ("/etc/alternatives", "/etc/apt/trusted.gpg.d", "/etc/apt/keyrings", *CA_BUNDLES)
_OWN_SOURCES = "host_root base_system packaged_etc package_database apt_layer dpkg_status"
_OWNED_BY_USER = (WORKSPACE, HOME, VENV)


class HostRoot(Struct, frozen=True):
    """A built root, and the host's Python and system folders that are mounted into it."""

    folder: Path
    python: Interpreter
    system_folders: tuple[str, ...]


def system_digest() -> str:
    """Sums up what the root and its apt layer are made from, apart from Python."""
    sources = (Path(__file__).with_name(f"{name}.py") for name in _OWN_SOURCES.split())
    return cache.digest(
        package_stamps(),
        [cache.fingerprint(Path(path)) for path in _INDEX_STAMPS],
        [source.read_bytes() for source in sources],
        TRUST_LINKS,
    )


def _pip_package() -> Path:
    found = importlib.util.find_spec("pip")
    assert found and found.origin, "pip is a dependency"
    return Path(found.origin).parent


def _make_venv(root: Path, python: Interpreter) -> None:
    venv = root / VENV[1:]
    (venv / "pyvenv.cfg").write_text(
        f"home = {python.executable.parent}\ninclude-system-site-packages = false\n"
        f"version = {python.version}\n"
    )
    (venv / "lib64").symlink_to("lib")
    (venv / "bin/sudo").symlink_to(bare_root.SUDO)  # here, since /usr may be read-only
    for name in ("python", "python3", python.name):
        (venv / "bin" / name).symlink_to(python.executable)
    for name, module in (("pip", "pip"), ("pip3", "pip"), ("host", "_sandroom.host")):
        (venv / "bin" / name).write_text(f'#!/bin/sh\nexec {VENV}/bin/python -P -m {module} "$@"\n')
        (venv / "bin" / name).chmod(0o755)
    packages, pip = venv / python.site_packages, _pip_package()
    sources_only = shutil.ignore_patterns("__pycache__", "*.exe", "ipython.zip", "direct_url.json")
    shutil.copytree(PYTHON_SOURCES, packages, ignore=sources_only)
    for folder in (pip, *pip.parent.glob("pip-*.dist-info")):
        shutil.copytree(folder, packages / folder.name, ignore=sources_only)
    jobs = "-j0" if os.access("/dev/shm", os.W_OK) else "-j1"  # where workers keep their locks
    compile_all = ["-I", "-S", "-m", "compileall", "-q", jobs, "-s", str(root), "-p", "/"]
    subprocess.run([python.executable, *compile_all, packages], capture_output=True, check=True)


def _build(root: Path, python: Interpreter) -> None:
    for folder in (WORKSPACE, HOME, f"{VENV}/bin"):
        (root / folder[1:]).mkdir(parents=True)
    for name in SYSTEM_FOLDERS:
        if Path("/", name).is_symlink():
            (root / name).symlink_to(os.readlink(f"/{name}"))
        elif Path("/", name).is_dir():
            (root / name).mkdir()
    (root / "etc/profile").unlink(missing_ok=True)
    (root / "etc/profile").write_text(_PROFILE)
    bare_root.provision(root)
    for part in python.parts:  # mount points, so that no room spends time making them
        point = root / part.relative_to("/")
        point.parent.mkdir(parents=True, exist_ok=True)
        if part.is_dir():
            point.mkdir(exist_ok=True)
        else:
            point.touch()
    script = PYTHON_SOURCES / "_sandroom/compile_bundle.py"
    bundle = root / bare_root.CELL_RUNNER[1:] / "ipython.zip"
    with subprocess.Popen([python.executable, "-I", "-S", script, bundle]) as compiling:
        _make_venv(root, python)
    if compiling.returncode:
        raise subprocess.CalledProcessError(compiling.returncode, compiling.args)


async def host_root(
    settings: Settings, python: Interpreter, root_owner: tuple[int, int], user: tuple[int, int]
) -> HostRoot:
    """Returns the default root, which is built again when one of its inputs changes."""
    key = cache.digest(
        [python.executable, root_owner, user, system_digest(), bare_root.sources_digest()],
        [cache.fingerprint(path) for path in (python.executable, _pip_package() / "__init__.py")],
    )

    def build(partial: Path) -> None:
        from sandroom.images import base_system

        base_system.write(partial, Path("/"))
        _build(partial, python)
        cache.chown_tree(partial, root_owner)
        for folder in _OWNED_BY_USER:
            cache.chown_tree(partial / folder[1:], user)
        for path, mode in base_system.MODES.items():
            (partial / path).chmod(mode)

    folder = await ctimes.build_once(
        settings.folder("roots") / f"v{FORMAT}-{key}",
        lambda partial: asyncio.to_thread(build, partial),
    )
    system = [f"/{name}" for name in SYSTEM_FOLDERS if (folder / name).exists()]
    return HostRoot(folder, python, tuple(path for path in system if not os.path.islink(path)))
