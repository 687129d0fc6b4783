"""The manual's examples run, and its links lead somewhere."""

import re
import sys

import pytest
from support import PROJECT, must

from sandroom import Policy

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(page, tmp_path):
    for example in blocks(page, "python"):
        must(sys.executable, "-c", example, cwd=tmp_path)


def test_the_policy_example(tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_TOKEN", "made-up")
    (example,) = blocks(PROJECT / "docs/command-line.md", "toml")
    (tmp_path / "policy.toml").write_text(example)
    assert Policy.load(tmp_path / "policy.toml").expose == [8000]


def test_links():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = (page.parent / file if file else page).read_text(errors="replace").lower()
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target, (page.name, anchor)
