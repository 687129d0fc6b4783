"""Where cgroups are looked for, on the layouts that hosts have. test_limits has the real thing."""

import os
from pathlib import Path

import pytest

from sandroom.linux import cgroups, systemd


@pytest.fixture
def v2_tree(tmp_path, monkeypatch):
    """Plain files in the shape of a v2 hierarchy. Gives a function that adds one cgroup."""

    def add(path, controllers="cpu memory pids", members=(), own=False):
        folder = tmp_path / path
        folder.mkdir(exist_ok=True)
        (folder / "cgroup.controllers").write_text(controllers)
        (folder / "cgroup.procs").write_text(" ".join(map(str, members)))
        (folder / "cgroup.subtree_control").touch()
        (folder / "cgroup.type").touch()
        if own:
            monkeypatch.setattr(cgroups, "own_cgroups", lambda *_: {"": (tmp_path, folder)})
        return folder

    monkeypatch.setattr(cgroups, "_write", lambda path, value: path.write_text(str(value)))
    add("")
    return add


def everything_in(folder):
    return dict.fromkeys(cgroups.CONTROLLERS, cgroups.Location(str(folder), 2))


def test_a_second_start_reuses_the_cgroup_that_the_first_one_left(v2_tree):
    scope = v2_tree("a.scope", members=[os.getpid()], own=True)
    assert cgroups.find_parents() == everything_in(scope)
    (leaf,) = (path for path in scope.iterdir() if path.is_dir())
    v2_tree(scope)
    v2_tree(leaf, members=[os.getpid()], own=True)
    assert cgroups.find_parents() == everything_in(scope)


@pytest.mark.parametrize("controllers", ["cpu memory pids", "memory pids"])
def test_the_nearest_empty_cgroup_with_the_most_controllers_wins(v2_tree, controllers):
    near = v2_tree("a.slice", controllers)
    v2_tree("a.slice/a.scope", controllers, members=[1, os.getpid()], own=True)
    assert cgroups.find_parents() == everything_in(near if "cpu" in controllers else near.parent)


@pytest.mark.parametrize("marks", [[], ["user.delegate"]])
def test_a_service_is_divided_only_if_it_is_delegated(v2_tree, monkeypatch, marks):
    monkeypatch.setattr(os, "listxattr", lambda _: marks)
    service = v2_tree("a.service", members=[os.getpid()], own=True)
    assert cgroups.find_parents() == everything_in(service if marks else service.parent)


def test_a_named_folder_that_no_process_of_ours_can_move_to_is_refused(v2_tree, tmp_path):
    v2_tree("session.scope", members=[1, os.getpid()], own=True)
    named = v2_tree("named")
    assert cgroups.find_parents(str(named)) == everything_in(named)
    (tmp_path / "cgroup.procs").unlink()
    assert cgroups.find_parents(str(named)) == {}


@pytest.mark.parametrize(
    ("own", "controllers", "asks"),
    [
        ("user-1000.slice/session-3.scope", "memory pids", True),
        ("user-1000.slice/session-3.scope", "", False),
        ("user-1000.slice/session-3.scope", None, False),
        ("user-1000.slice/job.service", "memory pids", False),
        ("user-0.slice/session-3.scope", "memory pids", False),
    ],
    ids=["a login", "nothing delegated", "no user manager", "a service", "another's login"],
)
def test_systemd_is_asked_only_from_the_accounts_own_login(v2_tree, own, controllers, asks):
    parent = v2_tree(Path(own).parent)
    if controllers is not None:
        v2_tree(parent / "user@1000.service", controllers)
    expected = parent / "user@1000.service" if asks else None
    assert systemd.user_manager(v2_tree(own), 1000) == expected
