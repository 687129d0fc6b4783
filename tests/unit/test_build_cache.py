"""The build hook's cache never gives what other sources or another compiler made."""

import importlib
import shutil

import pytest
from support import PROJECT


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Zig is only in the build's environment, so the folder and the versions are given."""
    monkeypatch.syspath_prepend(PROJECT / "guest")
    module = importlib.import_module("build_cache")
    monkeypatch.setattr(module, "_cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(module, "version", lambda name: "1")
    return module


def test_it_builds_again_only_when_an_input_changes(cache, tmp_path, monkeypatch):
    (root := tmp_path / "checkout").mkdir()
    (root / "a.c").write_text("one")

    def is_built(folder=root, name="x86_64"):
        calls = []
        cache.build_once(name, folder, folder.iterdir(), calls.append)
        return bool(calls)

    assert is_built() and not is_built()
    assert not is_built(shutil.copytree(root, tmp_path / "elsewhere"))
    assert is_built(name="aarch64")
    (root / "a.c").write_text("two")
    assert is_built()
    (root / "a.c").rename(root / "b.c")
    assert is_built()
    monkeypatch.setattr(cache, "version", lambda name: "2")
    assert is_built()


def test_a_failed_build_leaves_nothing(cache, tmp_path):
    def fail(target):
        (target / "half").touch()
        raise RuntimeError

    with pytest.raises(RuntimeError):
        cache.build_once("x86_64", tmp_path, [], fail)
    assert not list((tmp_path / "cache").iterdir())
