"""The worked examples, run as a reader would run them."""

import json
import sqlite3
import sys
from contextlib import closing

from support import PROJECT, must, need, run


def test_the_swe_bench_style_run(tmp_path):
    need("git")
    printed = must(sys.executable, PROJECT / "examples/swe_run/run.py", tmp_path)
    assert "Attempts" in printed and "4 of 16 attempts fixed the bug" in printed
    assert printed.count("rollback") == 1 and "4: 100% of the tests pass, after a" in printed
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert list(scores.values()) == [1, 2 / 3, 1 / 3, 0] * 4
    diffs = [(tmp_path / f"{number}.diff").read_text() for number in range(16)]
    assert diffs == diffs[:4] * 4 and "+    return sorted(values)[" in diffs[1]


def test_one_program_over_five_tools_with_approval_across_a_restart(tmp_path):
    example = sys.executable, PROJECT / "examples/refunds/run.py"
    asked = must(*example, "ask", tmp_path)
    assert "Pays money back" in asked and "2 of 3 orders were late" in asked
    first, second = (line for line in asked.splitlines() if line.startswith("Waiting:"))
    assert "{'order': 2, 'amount': '45.00'}" in first and "'order': 3" in second
    assert not (tmp_path / "payments.db").exists()
    call = first.split()[1]
    assert must(*example, "answer", tmp_path, call).splitlines() == [
        "Order 2: refunded 45.00, receipt R-2.",
        "Order 3: orders.refund was denied: support said no",
    ]
    assert "already approved" in run(*example, "answer", tmp_path, call).stderr
    with closing(sqlite3.connect(tmp_path / "payments.db")) as payments:
        assert payments.execute("SELECT * FROM refunds").fetchall() == [(call, 2, "45.00")]
