"""A damaged cache is never used, and a failed clean-up is logged."""

import asyncio
import errno
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from support import FORMATS

from sandroom.api.settings import Settings
from sandroom.storage import cache, ctimes, garbage, manifests
from sandroom.storage.blob_store import BlobStore
from sandroom.storage.index import Index

DAMAGE = {
    "truncated": lambda file: os.truncate(file, 1),
    "rewritten": lambda file: file.write_text("WHOLE"),
    "missing": Path.unlink,
    "renamed": lambda file: file.rename(file.with_name("other")),
    "closed": lambda file: file.chmod(0),
    "folder missing": lambda file: shutil.rmtree(file.parent),
    "manifest cut": lambda file: os.truncate(manifests.path_of(file.parents[2]), 9),
}


def built(place, files=0, by=cache):
    async def build(folder):
        (folder / "a/b").mkdir(parents=True)
        (folder / "a/b/file").write_text("whole")
        # Just before now, and if possible in the same second.
        os.utime(folder / "a/b/file", ns=(0, folder.stat().st_mtime_ns - 10**7))
        for number in range(files):
            os.link(folder / "a/b/file", folder / str(number))

    ctimes._seen.clear()  # as in a new process
    return asyncio.run(by.build_once(place, build))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("files", "uses"), [(0, 1), (100, 1), (100, 4)])
def test_a_damaged_folder_is_built_again_under_another_name(tmp_path, caplog, damage, files, uses):
    (first,) = {built(tmp_path / "cached", files) for _ in range(uses)}
    DAMAGE[damage](first / "a/b/file")
    second = built(tmp_path / "cached", files)
    assert second != first and (second / "a/b/file").read_text() == "whole"
    assert built(tmp_path / "cached", files) == second
    assert caplog.messages == [f"{first} is damaged, so it is made again."]


@pytest.mark.parametrize("damage", [*DAMAGE, "link added"])
def test_ctimes_save_the_full_check_until_anything_changes(tmp_path, monkeypatch, damage):
    first = built(tmp_path / "cached", by=ctimes)
    assert not list(tmp_path.glob("*.ctimes-*"))  # a change in the same tick would not show
    monkeypatch.setattr(ctimes, "_SETTLED_NS", 0)
    time.sleep(0.02)
    built(tmp_path / "cached", by=ctimes)
    with monkeypatch.context() as patch:
        patch.delattr(manifests, "matches")
        assert built(tmp_path / "cached", by=ctimes) == first
    DAMAGE.get(damage, lambda file: file.with_name("link").symlink_to("/"))(first / "a/b/file")
    assert built(tmp_path / "cached", by=ctimes) != first


def test_a_large_folder_that_is_used_often_is_not_read_again(tmp_path, monkeypatch):
    (first,) = {built(tmp_path / "cached", 100) for _ in range(3)}
    monkeypatch.delattr(manifests, "_scan")
    assert built(tmp_path / "cached", 100) == first


def test_an_older_folder_is_kept_with_or_without_a_manifest(tmp_path):
    (folder := tmp_path / "cached").mkdir()
    (folder / "file").write_text("whole")
    (folder / "file").chmod(0o644)
    os.utime(folder / "file", ns=(0, 1_700_000_000_500_000_000))
    assert built(folder) == folder and manifests.path_of(folder).exists()
    shutil.copy(FORMATS / "manifest-v1.json", manifests.path_of(folder))
    os.utime(folder / "file", (0, 1_700_000_000))  # as a container image keeps it
    assert built(folder) == folder


def test_a_layer_with_no_known_user_is_the_home_owners(tmp_path):
    blob_store = BlobStore(settings := Settings(home=str(tmp_path)))
    ((folder := settings.folder("layers")) / "v1-older").mkdir()
    assert garbage.collect_package_layers(blob_store, folder, "ann") == 0
    assert garbage.collect_package_layers(blob_store, folder, "local") == 1


def test_layers_that_an_earlier_version_unpacked_are_collected(tmp_path):
    blob_store = BlobStore(Settings(home=str(tmp_path)))
    for name in ("v1-older", "v2-current"):
        (blob_store.trees / name / "root").mkdir(parents=True)
        (blob_store.trees / name / "blobs").touch()
    manifests.write(blob_store.trees / "v2-current/root")
    garbage.collect(Index(blob_store))
    assert os.listdir(blob_store.trees) == ["v2-current"]


def test_what_cannot_be_removed_is_logged_and_the_rest_goes(tmp_path, monkeypatch, caplog):
    blob_store = BlobStore(Settings(home=str(tmp_path)))
    for text in ("stuck", "free"):
        (blob_store.drafts / text).write_text(text)

    def remove_tree(path, launcher):
        if path.read_text() == "stuck":
            raise OSError("Device or resource busy")
        path.unlink()

    monkeypatch.setattr(garbage, "remove_tree", remove_tree)
    garbage.collect(Index(blob_store))
    (stuck,) = (blob_store.folder / "trash").iterdir()
    (message,) = caplog.messages
    assert stuck.read_text() == "stuck" and str(stuck) in message and "resource busy" in message


def test_no_manifest_is_written_from_a_listing_that_was_cut_short(tmp_path, monkeypatch):
    def closed(folder, before_listing):
        raise PermissionError(errno.EACCES, "Permission denied")

    killed = subprocess.CompletedProcess([], -9, b"part")
    monkeypatch.setattr(manifests, "_list", closed)
    monkeypatch.setattr(manifests, "run_as_owner", lambda *_: killed)
    with pytest.raises(OSError, match="status -9"):
        manifests.write(tmp_path / "root")
    assert not os.listdir(tmp_path)
