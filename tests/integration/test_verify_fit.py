"""`sandroom fit` as a program, and where it starts a room to see if a report is stale."""

import re

import pytest
from support import PROJECT, cli
from support.reports import (
    check,
    report_text,
    run_fit,  # noqa: F401
    wall,
)

pytestmark = pytest.mark.family("verify")

# ruff: noqa: F811


def test_stale_evidence_is_unverified_and_a_failure_stays(run_fit, tmp_path):
    old = {"sandroom": "0.0.1"}
    text = report_text(container=wall(versions=old))
    code, printed = run_fit(text, "--json", "--html", str(tmp_path / "page.html"))
    assert (code, printed["coverage"]) == (2, 0) and printed["walls"]["container"]["stale"]
    html = (tmp_path / "page.html").read_text()
    assert "This report is stale" in html and "is stale. Run" in run_fit(html)[1]
    assert run_fit(html, "--as-recorded")[0] == 0  # the page keeps the report as it was
    assert run_fit(report_text(container=wall(check("failed"), versions=old)))[0] == 1


def test_the_manuals_examples(run_fit):
    (block,) = re.findall(r"(?s)```toml\n(.*?)```", (PROJECT / "docs/reference/fit.md").read_text())
    assert run_fit(block, "--json")[1]["coverage"] == 0.2
    example = PROJECT / "examples/evidence.toml"
    assert cli("fit", example).returncode == 2
    done = cli("fit", example, "--waive", "lifecycle_and_persistence=Nothing is stored.")
    assert done.returncode == 0 and "Example Cloud (managed service): fit" in done.stdout


def test_a_report_through_a_pipe_and_an_empty_pipe():
    text = report_text(container=wall(check("failed")))
    assert cli("fit", "/dev/stdin", "--as-recorded", input=text).returncode == 1
    assert cli("fit", "/dev/stdin", input="").returncode == 125
