"""The selector's rule, and the files that `sandroom fit` reads."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.reports import (
    SAMPLE,
    VERIFIED,
    check,
    report_text,
    run_fit,  # noqa: F401
    wall,
)

from sandroom.api.errors import InvalidRequestError
from sandroom.verify import evidence, page
from sandroom.verify.fit import decide
from sandroom.verify.report import REQUIREMENTS, Report, Requirement

# ruff: noqa: F811


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ({}, ("fit", 1)),
        ({"isolation": Requirement()}, ("unresolved", 5 / 6)),
        ({"isolation": Requirement(evidence="failed")}, ("blocked", 5 / 6)),
        ({"isolation": Requirement(evidence="failed", required=False)}, ("fit", 1)),
        (
            {"isolation": Requirement(), "observability": Requirement(evidence="failed")},
            ("blocked", 4 / 6),
        ),
        (
            {
                "isolation": Requirement(),
                "observability": Requirement(evidence="verified", required=False),
            },
            ("unresolved", 4 / 5),
        ),
    ],
)
def test_the_rule(changed, expected):
    assert decide(VERIFIED | changed) == expected


def test_what_is_missing_is_required_and_unverified(run_fit):
    assert decide({"isolation": VERIFIED["isolation"]}) == ("unresolved", 1 / 6)
    code, printed = run_fit("", "--json")
    assert (code, printed["decision"], printed["coverage"]) == (2, "unresolved", 0)


def test_the_sample_however_it_is_saved(run_fit):
    text = SAMPLE.read_text()
    code, printed = run_fit(text, "--json")
    assert (code, printed["coverage"], printed["kind"]) == (2, 0.8, "application kernel")
    assert printed["requirements"]["isolation"]["reason"] == "Canaries stayed out of reach."
    shouted = re.sub(r'(?m)^\[?\w+|"(un)?verified"|"app.*', lambda word: word[0].upper(), text)
    assert run_fit("\ufeff" + shouted.replace("\n", "\r\n"), "--json") == (code, printed)


BAD_FILES = {
    "Did you mean 'isolation'": "[isolaton]",
    "'evidense' in [isolation]": "[isolation]\nevidense = 'failed'",
    "isolation.evidence cannot be 'passed'": "[isolation]\nevidence = 'passed'",
    "must be a boolean": "[isolation]\nrequired = 'false'",
    "isolation.justification": "[isolation]\nrequired = false\njustification = ' '",
    "isolation must be a table": "isolation = 'verified'",
    "'isolation' twice": "[isolation]\n[Isolation]",
    "kind cannot be": "kind = 'tent'",
    "must be the integer 1": "version = 2",
    "All six": "".join(f"[{n}]\nrequired = false\njustification = 'x'\n" for n in REQUIREMENTS),
    "not valid TOML": "[isolation",
    "not UTF-8": report_text().encode("utf-16"),
    "larger than 1 MiB": "#" * (2 << 20),
    "larger than 16 MiB": "{" + " " * (16 << 20),
    "nests deeper": '{"a":' * 100_000,
    "than 16 levels": report_text().replace(
        '"enforced":{', '"enforced":{"a":' + "[" * 20 + "]" * 20
    ),
    "not valid JSON": report_text()[:-9],
    "format is 2": '{"format": 2}',
    "`walls`": '{"created": 1, "walls": {}}',
    "`created`": report_text().replace("1800000000.0", "1e300"),
    "`latency`": report_text().replace('"latency":{', '"latency":{"ready":[NaN]'),
    ".evidence": report_text().replace("verified", "good"),
    "'checks' twice": report_text().replace('"checks":', '"checks":[],"checks":'),
    "justification is missing": report_text().replace("true", "false", 1),
    "`policy` contains a NUL": report_text().replace('"policy":null', r'"policy":"\u0000"'),
    "holds no report": "<p>Hello",
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_told_its_fault(run_fit, words):
    with pytest.raises(InvalidRequestError, match=re.escape(words)):
        run_fit(BAD_FILES[words], "--as-recorded")


def test_bad_flags(run_fit, tmp_path):
    for words, flags in {
        "justification is missing": ["--waive", "isolation"],
        "Did you mean 'isolation'": ["--waive", "isolate=why"],
        "no evidence for the wall 'gvisor'": ["--wall", "gvisor"],
        "would overwrite": ["--html", str(tmp_path / "file")],
    }.items():
        with pytest.raises(InvalidRequestError, match=words):
            run_fit(report_text(), *flags)
    with pytest.raises(InvalidRequestError, match="has no walls"):
        run_fit("", "--wall", "container")


def test_checks_outweigh_claims_and_the_worst_wall_decides(run_fit):
    text = "\ufeff" + report_text(
        isolate=wall(check("verified")),
        container=wall(check("failed"), check("verified"), check("unverified")),
        gvisor=wall(check("unverified"), check("unverified", requirement="observability")),
    )
    code, printed = run_fit(text, "--as-recorded", "--json")
    assert (code, printed["decision"], printed["coverage"]) == (1, "blocked", 5 / 6)
    assert [w["decision"] for w in printed["walls"].values()] == ["fit", "blocked", "unresolved"]
    assert run_fit(text, "--as-recorded", "--wall", "isolate")[0] == 0
    code, printed = run_fit(text, "--as-recorded", "--waive", "isolation=a=b")
    assert code == 2 and re.search("isolation +failed +waived: a=b", printed)


def test_a_reason_is_shown_and_cannot_steer_the_terminal(run_fit):
    slow = {"performance_and_cost": Requirement(reason="State a threshold.\x1b[2J\nfit")}
    text = report_text(container=wall(requirements=VERIFIED | slow))
    assert r"State a threshold.\x1b[2J\nfit" in run_fit(text, "--as-recorded")[1]


@given(st.text() | st.sampled_from(["</script>", evidence.EMBEDDED, "<!--", "\udc80"]))
def test_a_page_gives_back_its_report(tmp_path_factory, text):
    found = check("failed", reason=text, evidence=[text])
    report = Report(created=0, walls={"container": wall(found, doors={"mounts": text})})
    path = tmp_path_factory.getbasetemp() / "saved.html"
    path.write_text(page.render(report), encoding="utf-8-sig", newline="\r\n")
    assert evidence.read(path) == report
