"""The manual's Python examples run."""

import sys

import pytest
from support import must
from support.manual import PAGES, blocks, name_of


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=name_of)
def test_python_examples(page, tmp_path):
    for example in blocks(page, "python"):
        must(sys.executable, "-c", example, cwd=tmp_path)
