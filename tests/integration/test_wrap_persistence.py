"""What outlives a wrap: a profile's folders and the package caches, for one project alone."""

import json
import os
import subprocess
import sys

import pytest
from support import cli, make_wheel

from sandroom.cli.wrap.project_state import ProjectState


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A home folder with two projects, and a profile that runs its argument in a shell."""
    for name in ("one", "two", ".notes", ".cache/pip", ".config/sandroom/profiles"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / ".notes/mine").touch()
    (tmp_path / ".cache/pip/mine").touch()
    (tmp_path / ".config/sandroom/profiles/notes.toml").write_text(
        "command = ['sh', '-c']\npersist = ['~/.notes']\ndiscard = ['.vscode']\n"
        "setup = 'export A=b'"
    )
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
    monkeypatch.chdir(tmp_path / "one")
    return tmp_path


def test_folders_persist_for_one_project_and_can_be_collected(user):
    folders = "~/.notes ~/.cache/pip ~/.cache/uv ~/.npm ~/.cargo/registry"
    look = f"for folder in {folders}; do ls -A $folder/; done"
    (user / "one/.vscode").mkdir()
    script = f"""{look}; for folder in {folders}; do touch $folder/$A; done; touch .vscode/new
    exec 9>~/.cargo/.package-cache; flock 9; echo ready; read line"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "sandroom", "wrap", "notes", script]
    with subprocess.Popen(command, **pipes, text=True) as first:
        assert first.stdout.readline() == "ready\n"
        second = cli("wrap", "notes", f"{look}; flock -n ~/.cargo/.package-cache true || echo held")
        assert second.stdout.split() == [*"bbbbb", "held"], second.stderr
        assert "A wrap is running" in cli("project", "rm", ".").stderr
        assert "discarded any changes to .vscode" in first.communicate("\n")[1]
    assert not os.listdir(".vscode") and os.listdir(user / ".notes") == ["mine"]
    for flags in (["--project", user / "two"], ["--review"]):
        apart = cli("wrap", *flags, "notes", look)
        assert (apart.returncode, apart.stdout) == (0, ""), apart.stderr

    state = ProjectState(user / "one")
    rows = {row["path"]: row for row in json.loads(cli("project", "ls", "--json").stdout)}
    assert rows[str(state.root)]["bytes"] > rows[str(state.root)]["cache_bytes"] > 0
    state.remove_caches()
    assert cli("wrap", "notes", look).stdout == "b\n"
    assert cli("project", "rm", ".").returncode == 0 and not state.folder.exists()


def test_the_listings_count_projects_and_prune_spares_what_is_in_use(user, monkeypatch):
    monkeypatch.setenv("SANDROOM_HOME", str(user / "state"))
    idle, busy = ProjectState(user / "one"), ProjectState(user / "two")
    for state in (idle, busy):
        with state.in_use():
            state.caches.mkdir()
            (state.caches / "wheel").write_bytes(os.urandom(100_000))
    (row,) = json.loads(cli("usage", "--storage", "--json").stdout)
    assert row["bytes"] >= row["kinds"]["projects"] >= 200_000
    with busy.in_use():
        assert f"kept the caches of {busy.root}" in cli("project", "prune").stderr
    assert busy.caches.exists() and not idle.caches.exists()


def test_an_install_that_ends_with_the_room_is_named(user):
    make_wheel(user / "one", "tiny")
    done = cli("wrap", "sh", "-c", "/opt/venv/bin/pip install -q --no-index --no-compile *.whl")
    assert done.returncode == 0 and "gone with the room: tiny-1.0 (pip)\n" in done.stderr


def test_a_room_cannot_change_the_profiles_in_a_folder_of_dotfiles(user):
    script = "cd sandroom/profiles; echo >>notes.toml; echo >new.toml; mv ../../sandroom ../../x"
    done = cli("wrap", "--project", user / ".config", "sh", "-c", f"{script}; touch ../../control")
    assert done.stderr.count("Read-only") == 2 and (user / ".config/control").exists()
    assert os.listdir(user / ".config/sandroom/profiles") == ["notes.toml"]


def test_other_commands_refuse_what_only_wrap_applies(user):
    done = cli("exec", "--policy", user / ".config/sandroom/profiles/notes.toml", "true")
    assert done.returncode == 125 and "only wrap applies" in done.stderr
