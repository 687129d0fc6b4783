"""The manual's Python examples run."""

import sys

import pytest
from support import must
from support.manual import PAGES, blocks, name_of, promised_output


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=name_of)
def test_python_examples(page, tmp_path):
    examples = blocks(page, "python")
    if page.parent.name == "guides":  # whose reader pastes them into one session
        examples = ["\n".join(examples)]
    printed = "".join(must(sys.executable, "-c", code, cwd=tmp_path) for code in examples)
    for text in promised_output(page, "python"):
        assert text in printed
