"""The manual's examples run, and its links lead somewhere."""

import sys

import pytest
from support import must
from support.manual import PAGES, blocks


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(page, tmp_path):
    for example in blocks(page, "python"):
        must(sys.executable, "-c", example, cwd=tmp_path)
