"""The default room's root: everything but /usr and Python, which are bound in read-only."""

import asyncio
import glob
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
from sandroom.linux.programs import PYTHON_SOURCES
from sandroom.storage import cache

FORMAT = 1
HOME = "/home/user"
PATH = f"{VENV}/bin:{HOME}/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")

_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
# What programs in /usr need from /etc. None of it says anything about this machine's users.
_COPIED = """
    alternatives ld.so.cache ld.so.conf ld.so.conf.d os-release debian_version protocols services
    mime.types magic fonts terminfo inputrc login.defs adduser.conf java-* R ImageMagick-* texmf
    ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf
    pki/ca-trust/extracted ca-certificates/extracted crypto-policies apt/trusted.gpg.d apt/keyrings
"""
_GENERATED = {
    "passwd": "root:x:0:0:root:/root:/bin/bash\n"
    f"user:x:1000:1000:user:{HOME}:/bin/bash\n"
    "_apt:x:42:65534::/nonexistent:/usr/sbin/nologin\n"
    "nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n",
    "group": "root:x:0:\ntty:x:5:\nusers:x:100:\nuser:x:1000:\nnogroup:x:65534:\n",
    "hostname": "sandroom\n",
    "hosts": "127.0.0.1 localhost sandroom\n::1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files\n",
    "resolv.conf": "",
    "shells": "/bin/sh\n/bin/bash\n",
    "profile": f"export PATH={PATH}\n",
    "bash.bashrc": "PS1='\\u@\\h:\\w\\$ '\n",
    "pam.d/other": "auth sufficient pam_rootok.so\nauth required pam_deny.so\n"
    "account required pam_permit.so\nsession required pam_permit.so\n",
}
_FOLDERS = f"""
    /root /run /tmp /var/tmp /var/log /var/lib/dpkg /etc/skel
    /etc/apt/apt.conf.d /etc/apt/preferences.d /etc/apt/sources.list.d /var/lib/apt/lists/partial
    /var/cache/apt/archives/partial {WORKSPACE} {HOME} {VENV}/bin
"""
_OWNED_BY_USER = (WORKSPACE, HOME, VENV)


class HostRoot(Struct, frozen=True):
    """A built root, and the host's Python and system folders that are mounted into it."""

    folder: Path
    python: Interpreter
    system_folders: tuple[str, ...]


def _copy_public(source: Path, target: Path) -> None:
    """Copies a tree, without what other users of the host cannot read."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        target.symlink_to(source.readlink())
    elif source.is_dir() and source.stat().st_mode & 0o005 == 0o005:
        for child in source.iterdir():
            _copy_public(child, target / child.name)
    elif source.is_file() and source.stat().st_mode & 0o004:
        shutil.copyfile(source, target)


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
    sources_only = shutil.ignore_patterns("__pycache__", "*.exe", "direct_url.json")
    shutil.copytree(PYTHON_SOURCES, packages, ignore=sources_only)
    for folder in (pip, *pip.parent.glob("pip-*.dist-info")):
        shutil.copytree(folder, packages / folder.name, ignore=sources_only)
    compile_all = ["-I", "-S", "-m", "compileall", "-q", "-j0", "-s", str(root), "-p", "/"]
    subprocess.run([python.executable, *compile_all, packages], capture_output=True, check=True)


def _build(root: Path, python: Interpreter, sources: list[Path]) -> None:
    for folder in _FOLDERS.split():
        (root / folder[1:]).mkdir(parents=True, exist_ok=True)
    for name in _SYSTEM:
        if Path("/", name).is_symlink():
            (root / name).symlink_to(os.readlink(f"/{name}"))
        elif Path("/", name).is_dir():
            (root / name).mkdir()
    for source in sources:
        _copy_public(source, root / source.relative_to("/"))
    for name, text in _GENERATED.items():
        (root / "etc" / name).parent.mkdir(exist_ok=True)
        (root / "etc" / name).write_text(text)
    (root / "etc/mtab").symlink_to("../proc/self/mounts")
    (root / "var/lib/dpkg/status").touch()
    bare_root.provision(root)
    for part in python.parts:  # mount points, so that no room spends time making them
        point = root / part.relative_to("/")
        point.parent.mkdir(parents=True, exist_ok=True)
        if part.is_dir():
            point.mkdir(exist_ok=True)
        else:
            point.touch()
    _make_venv(root, python)


async def host_root(
    settings: Settings, python: Interpreter, root_owner: tuple[int, int], user: tuple[int, int]
) -> HostRoot:
    """Returns the default root, which is built again when one of its inputs changes."""
    sources = [Path(path) for name in _COPIED.split() for path in sorted(glob.glob(f"/etc/{name}"))]
    inputs = [*sources, python.executable, _pip_package(), *map(Path, CA_BUNDLES)]
    ours = [Path(__file__).read_bytes(), bare_root.sources_digest()]
    key = cache.digest(
        [python.executable, root_owner, user, ours],
        [cache.fingerprint(path) for path in inputs],
    )

    def build(partial: Path) -> None:
        _build(partial, python, sources)
        cache.chown_tree(partial, root_owner)
        for folder in _OWNED_BY_USER:
            cache.chown_tree(partial / folder[1:], user)
        (partial / "var/tmp").chmod(0o1777)

    folder = await cache.build_once(
        settings.folder("roots") / f"v{FORMAT}-{key}",
        lambda partial: asyncio.to_thread(build, partial),
    )
    system = [f"/{name}" for name in _SYSTEM if (folder / name).exists()]
    return HostRoot(folder, python, tuple(path for path in system if not os.path.islink(path)))
