"""Names and links that macOS and Windows read otherwise than a room does."""

import json
import os
import stat
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from support import PROJECT, git, must

from sandroom.api.errors import InvalidRequestError
from sandroom.cli.running import outputs
from sandroom.linux import tree
from sandroom.sdk.image import files
from sandroom.sdk.policy import Policy
from sandroom.sdk.transport import batching

UNFIT = ["..\\x", "\\\\host\\share\\x", "C:x", "ab:c", "con", "a/NUL .txt", "x./y", "x ", "a\nb"]
FIT = ["a/b.c", ".env", "console", "com10", "a b", "x.con"]
JUNCTION = SimpleNamespace(st_mode=stat.S_IFDIR, st_reparse_tag=0xA0000003)


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(tree, "sys", SimpleNamespace(platform="win32"))


def held_in(folder, *names):
    holds = outputs.OutputFolder(str(folder), [], Policy(), overwrite=True)._holds(set(names))
    return {name: hold.part for name, hold in holds.items() if hold.is_protected}


def test_both_clients_find_the_names_that_the_disk_would_misread(windows, tmp_path):
    """A hard link stands in for a disk that ignores case and the form of accents."""
    for name in ("Caf\xe9", "README", "readme"):
        (tmp_path / name).touch()
    (tmp_path / "cafe\u0301").hardlink_to(tmp_path / "Caf\xe9")
    module = (PROJECT / "js/src/client/local_names.js").as_uri()
    script = f"""
        import {{ hostCanHold, Twins }} from "{module}";
        const twins = new Twins();
        const found = ["Caf\xe9", "README", "readme", "cafe\u0301"].map((it) => twins.savedAs(it));
        Object.defineProperty(process, "platform", {{ value: "win32" }});
        console.log(JSON.stringify([{json.dumps(UNFIT + FIT)}.filter(hostCanHold), found]));
    """
    printed = must("node", "--input-type=module", input=script, cwd=tmp_path)
    assert json.loads(printed) == [FIT, [None, None, None, "Caf\xe9"]]
    assert list(filter(tree.host_can_hold, UNFIT + FIT)) == FIT


def test_an_output_that_windows_would_take_for_another_path_is_not_looked_up(
    windows, tmp_path, monkeypatch
):
    looked_at = []
    monkeypatch.setattr(outputs, "_run_by_git", lambda path: looked_at.append(path) or ())
    assert held_in(tmp_path, "\\\\host\\share/x", "a:b/x", ".envrc") == {".envrc": ".envrc"}
    assert not looked_at


def test_an_output_that_git_would_run_is_held_however_it_is_spelled(tmp_path):
    git(tmp_path, "init")
    git(tmp_path, "config", "core.hooksPath", "caf\xe9/hooks")
    hook = "CAFE\u0301/Hooks/pre-commit"
    held = held_in(tmp_path, hook, "x/OBJECTS/a", "x/Refs/a", "x/Config", "y/Config")
    assert held == {hook: "CAFE\u0301/Hooks", "x/Config": "x/Config"}


def test_an_upload_does_not_follow_a_junction(monkeypatch):
    link = SimpleNamespace(name="link", path="top/link", stat=lambda **_: JUNCTION)
    changed = {"scandir": {"top": nullcontext([link])}.__getitem__}
    monkeypatch.setattr(batching, "os", SimpleNamespace(**vars(os) | changed))
    (batch,) = batching.to_upload("top", "there", left_out := [])
    assert [entry.path for entry in batch.entries] == ["there"] and left_out == ["top/link"]


def test_a_junction_in_an_images_context_is_refused(tmp_path, monkeypatch):
    (tmp_path / "link").mkdir()

    def stat_as_windows(path, follow_symlinks):
        return os.stat(path) if follow_symlinks else JUNCTION

    monkeypatch.setattr(files, "os", SimpleNamespace(**vars(os) | {"stat": stat_as_windows}))
    with pytest.raises(InvalidRequestError, match="link is a junction"):
        files.items_at(tmp_path)
