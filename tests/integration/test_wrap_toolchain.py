"""wrap gives the command the user's own programs, and package managers leave no trace of it."""

import hashlib
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
from support import cli, make_wheel, must, need, serve_folder
from uv import find_uv_bin

from sandroom.cli.wrap.toolchain import Toolchain
from sandroom.network.registries import Registries, add_uv

PYTHON = Path(sys._base_executable).resolve()


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A home folder with a project, which is the current folder."""
    (home := tmp_path / "home").joinpath("project").mkdir(parents=True)
    for name in [*os.environ]:
        if name.upper().startswith(("UV_", "PIP_", "NPM_", "XDG_", "VIRTUAL_ENV", "RUSTUP_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
    monkeypatch.chdir(home / "project")
    return home


def put(path, text="canary", *, program=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n" if program else text)
    path.chmod(0o755 if program else 0o644)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def install_python(prefix):
    """A copy of the interpreter, which borrows the standard library through symlinks."""
    library = Path(os.__file__).parent
    (prefix / "bin").mkdir(parents=True)
    for path in library.iterdir():
        if path.name != "site-packages":
            link(prefix / "lib" / library.name / path.name, path)
    for path in library.parent.glob("lib*.so*"):
        link(prefix / "lib" / path.name, path)
    return shutil.copy(PYTHON, prefix / "bin" / library.name)


def contents(folder):
    paths = [path for path in folder.rglob("*") if "__pycache__" not in path.parts]
    return {
        path: (path.lstat().st_ino, path.lstat().st_size) for path in paths if not path.is_dir()
    }


def test_the_command_gets_the_users_programs_without_their_logins(user, monkeypatch):
    python = install_python(user / ".pyenv/versions/3")
    must(python, "-m", "venv", "--without-pip", active := user / ".pyenv/versions/3/envs/work")
    put(next(active.glob("lib/*/site-packages")) / "mine.py", "")
    node = user / ".nvm/versions/node/v1"
    put(node / "bin/node", "echo my node", program=True)
    put(
        user / ".tool/libexec/run",
        f"touch {user}/.tool/shims/new && cat ~/.tool/version",
        program=True,
    )
    put(user / ".tool/version", "my version\n")
    put(user / ".tool/shims/shimmed", f"exec {user}/.tool/libexec/run", program=True)
    put(user / ".local/share/apps/a/lib/text", "my app\n")
    app = put(
        user / ".local/share/apps/a/bin/app", "cat ~/.local/share/apps/a/lib/text", program=True
    )
    link(user / ".local/bin/app", app)
    logins = [node / "etc/npmrc", active / "pip.conf", active / "bin/postactivate"]
    logins += [
        user / name for name in (".tool/credentials", ".local/share/keys", ".local/bin/.env")
    ]
    for path in logins:
        put(path)
    folders = [active / "bin", node / "bin", user / ".tool/shims", user / ".local/bin"]
    folders += [user / ".pyenv/bin", user]
    (user / ".pyenv/bin").mkdir()
    monkeypatch.setenv("PATH", ":".join([*map(str, folders), os.environ["PATH"]]))
    monkeypatch.setenv("VIRTUAL_ENV", str(active))
    script = f"""python -c 'import mine, sys; print(sys.prefix)'; echo $VIRTUAL_ENV
    bash -lc node; shimmed; app
    cat {" ".join(map(str, logins))}; touch {node}/bin/new {active}/lib/new"""
    done = cli("wrap", "sh", "-c", script)
    expected = [str(active), str(active), "my node", "my version", "my app"]
    assert done.stdout.splitlines() == expected, done.stderr
    assert done.stderr.count("Read-only") == 2 and not (user / ".tool/shims/new").exists()


def test_what_a_room_wrote_in_the_project_shows_nothing_else(user):
    project, private = user / "project", user / "private"
    put(private / "bin/python", program=True)
    put(private / "lib/notes")
    link(project / ".venv/bin/python", private / "bin/python")
    put(project / ".venv/pyvenv.cfg", f"home = {private}/bin")
    link(project / "bin", private / "bin")
    link(user / "linked/bin", project / "bin")
    toolchain = Toolchain(project, [])
    toolchain.add_path([f"{project}/bin", f"{project}/.venv/bin", f"{user}/linked/bin"])
    toolchain.add_environment(project / ".venv")
    assert toolchain.mounts() == [] and not toolchain.reaches(project / ".venv/bin/python")
    toolchain.add_path([f"{private}/bin"])
    assert toolchain.shows(private / "lib/notes")


def test_a_venv_whose_python_the_room_lacks_is_read_only(user):
    link(user / "project/.venv/bin/python", put(user / "odd/python", program=True))
    put(user / "project/.venv/pyvenv.cfg")
    done = cli("wrap", "rm", "-rf", ".venv")
    assert os.path.exists(".venv/bin/python") and "--unprotect .venv" in done.stderr


def npm_registry(folder, url):
    put(folder / "package/package.json", json.dumps(about := {"name": "tiny", "version": "1.0.0"}))
    with tarfile.open(folder / "tiny.tgz", "w:gz") as archive:
        archive.add(folder / "package", "package")
    digest = hashlib.sha1((folder / "tiny.tgz").read_bytes()).hexdigest()
    version = about | {"dist": {"tarball": f"{url}/tiny.tgz", "shasum": digest}}
    listing = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    put(folder / "tiny", json.dumps(listing))


def test_package_managers_keep_the_venv_and_add_only_the_dependency(
    user, servers, tmp_path, monkeypatch
):
    need("npm")
    server = servers.start(serve_folder(tmp_path / "index"))
    address, project = f"127.0.0.1:{server.server_port}", user / "project"
    make_wheel(tmp_path / "index/simple/tiny", "tiny")
    npm_registry(tmp_path / "index/npm", f"http://{address}/npm")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://bot:made-up@{address}/simple")
    monkeypatch.setenv("npm_config_registry", f"http://{address}/npm/")
    link(user / ".local/bin/uv", find_uv_bin())
    monkeypatch.setenv("PATH", f"{user}/.local/bin:{os.environ['PATH']}")
    python = install_python(user / "pythons/3.0")
    link(user / "pythons/3", "3.0")
    before = (
        '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = []\n'
    )
    put(project / "pyproject.toml", before)
    put(project / "package.json", "{}")
    must("uv", "sync", "--offline", "--python", user / "pythons/3/bin" / python.name)
    put(project / ".venv/mine")
    venv = contents(project / ".venv")

    done = cli("wrap", "uv", "run", "python", "-c", "import sys; print(sys.prefix)")
    assert done.stdout == f"{project}/.venv\n" and "warning: `" not in done.stderr, done.stderr
    assert contents(project / ".venv") == venv

    for_now = "npm install -g tiny"
    done = cli("wrap", "--registries", "sh", "-c", f"uv add tiny && npm install tiny && {for_now}")
    assert done.returncode == 0 and "gone with the room: tiny (npm)" in done.stderr, done.stderr
    after = (project / "pyproject.toml").read_text()
    assert after == before.replace("[]", '[\n    "tiny>=1.0",\n]')
    assert server.requests[0].headers["Authorization"] == "Basic Ym90Om1hZGUtdXA="
    for lock in ((project / name).read_text() for name in ("uv.lock", "package-lock.json")):
        assert f"http://{address}/" in lock and "sandroom" not in lock and "bot" not in lock
    must(".venv/bin/python", "-c", "import tiny")


def test_the_hosts_own_uv_settings_come_before_pips(user, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(user / "system"))
    put(user / "system/uv/uv.toml", "index-url = 'https://system.example'")
    put(user / ".config/uv/uv.toml", "[[index]]\nurl = 'https://own.example'\ndefault = true")
    monkeypatch.setenv("UV_INDEX", "extra=https://extra.example")
    add_uv(found := Registries(pip_indexes=["https://pip.example"]))
    assert [*found.config_files.values()] == [
        '[[index]]\nurl = "https://extra.example"\nname = "extra"\n'
        '[[index]]\nurl = "https://own.example"\ndefault = true\n'
    ]
