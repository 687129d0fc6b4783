"""The worked examples, run as a reader would run them."""

import json
import sys

from support import PROJECT, must, need


def test_the_swe_bench_style_run(tmp_path):
    need("git")
    printed = must(sys.executable, PROJECT / "examples/swe_run/run.py", tmp_path)
    assert "Attempts" in printed and "4 of 16 attempts fixed the bug" in printed
    assert printed.count("rollback") == 1 and "4: 100% of the tests pass, after a" in printed
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert list(scores.values()) == [1, 2 / 3, 1 / 3, 0] * 4
    diffs = [(tmp_path / f"{number}.diff").read_text() for number in range(16)]
    assert diffs == diffs[:4] * 4 and "+    return sorted(values)[" in diffs[1]
