"""The HTML report in Chromium. Any error in the page, or request from it, fails a test."""

import itertools
import json
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect
from support.js import chromium
from support.reports import SAMPLE, VERIFIED, check, wall

from sandroom.verify import evidence
from sandroom.verify.fit import decide
from sandroom.verify.page import render, render_candidate
from sandroom.verify.report import METHOD, NOTICE, REQUIREMENTS, Report, Requirement

pytestmark = pytest.mark.family("verify")

STRINGS = ("id", "fixture", "promise", "reason", "control")
REPORT = Report(
    created=1.8e9,
    walls={
        "container": wall(
            check("failed", evidence=["read 12 bytes of " + "long" * 100]),
            check("verified", id="files.allowed", evidence=["all is well"]),
            doors={"network": "shut"},
            enforced={"memory": 1 << 20, "warnings": ["No cgroups."]},
            latency={"ready": [n / 1000 for n in range(40, 0, -1)], "nothing": []},
        ),
        "gvisor": wall(check("verified"), latency={"ready": [0, 2.5]}, versions={"runsc": "1"}),
    },
    unavailable={"microvm": "No KVM."},
)
# Through the form's own controls, so that their wiring is tested too.
EVERY_CHOICE = """(form, cases) => {
    const groups = [...form.querySelectorAll("fieldset")].map((group) => [...group.elements]);
    const [chip, meter] = form.querySelectorAll(".chip, meter");
    form.remove();  // for speed
    for (const [, , justification] of groups) justification.value = "why";
    return JSON.stringify(JSON.parse(cases).map((choices) => {
        groups.forEach(([evidence, waived], n) => {
            if (evidence.value !== choices[n][0]) evidence.value = choices[n][0];
            if (waived.checked === choices[n][1]) waived.checked = !choices[n][1];
        });
        form.dispatchEvent(new Event("input"));
        return [chip.textContent, meter.value];
    }));
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def opened(browser, tmp_path):
    @contextmanager
    def open_page(html, **options):
        faults = []
        (path := tmp_path / "report.html").write_text(html)
        with browser.new_context(**options) as context:
            page = context.new_page()
            page.on("pageerror", lambda error: faults.append(error.stack))
            page.on("console", lambda said: faults.append(said.text))
            page.on("request", lambda r: r.url == path.as_uri() or faults.append(r.url))
            page.goto(path.as_uri())
            yield page
        assert not faults

    return open_page


def test_the_selector_agrees_with_python_on_every_combination(opened):
    statuses = ("verified", "failed", "unverified")
    cases = list(itertools.product(itertools.product(statuses, (True, False)), repeat=6))
    with opened(render(REPORT)) as page:
        form = page.get_by_role("form", name="Your own candidate")
        shown = json.loads(form.evaluate(EVERY_CHOICE, json.dumps(cases)))
    for choices, outcome in zip(cases, shown, strict=True):
        said = (Requirement(evidence=status, required=required) for status, required in choices)
        is_decidable = any(required for _, required in choices)
        expected = decide(dict(zip(REQUIREMENTS, said, strict=True))) if is_decidable else None
        assert tuple(outcome) == (expected or ("undecided", 0)), choices


def test_a_waiver_by_keyboard_needs_a_justification(opened):
    with opened(render(REPORT)) as page:
        form = page.get_by_role("form", name="container")
        outcome = form.get_by_role("status")
        form.get_by_role("group", name="Isolation").get_by_label("Evidence").focus()
        for key in ("Tab", "Space", "Tab", "Space"):
            page.keyboard.press(key)
        expect(outcome).to_contain_text("blocked83% coverageA waiver needs")
        page.keyboard.type("One tenant")
        expect(outcome).to_contain_text("fit100% coverageEdited")
        form.get_by_role("button", name="Reset").press("Enter")
        expect(outcome).to_have_text("blocked83% coverage")


def test_a_readers_own_candidate_becomes_an_evidence_file(opened, tmp_path):
    why = 'We "log"\nelsewhere \\ é'
    with opened(render_candidate(evidence.read(SAMPLE))) as page:
        expect(page.get_by_role("status")).to_have_text(
            ["unresolved80% coverage", "unresolved0% coverage"]
        )
        form = page.get_by_role("form", name="Your own candidate")
        form.get_by_label("Evidence").first.select_option("verified")
        form.get_by_label("Waive").last.check()
        form.get_by_label("Justification").last.fill(why)
        expect(form.get_by_role("status")).to_have_text("unresolved20% coverage")
        (tmp_path / "own.toml").write_text(form.locator("pre").text_content())
    requirements = evidence.read(tmp_path / "own.toml").requirements
    assert decide(requirements) == ("unresolved", 0.2)
    assert requirements["performance_and_cost"].justification == why


def test_it_reads_on_a_phone_without_javascript(opened):
    html = render(REPORT, {"gvisor": ["runsc was 1 and is 2."]})
    with opened(html, java_script_enabled=False, viewport={"width": 360, "height": 700}) as page:
        text = page.inner_text("body")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        outcomes = page.get_by_role("status").all_text_contents()
    assert outcomes == ["blocked83% coverage", "unresolved0% coverage"]
    for part in (METHOD, NOTICE, "is stale", "runsc was 1 and is 2.", "No KVM.", "shut", "not run"):
        assert part in text
    assert "container: No cgroups." in text and "1,048,576" in text
    assert "read 12 bytes" in text and "all is well" not in text  # only a failure starts open
    assert "median 20.5 ms, p95 38 ms, n = 40" in text and "median 1.25 s, p95 2.5 s, n = 2" in text
    assert "is stale" not in render(REPORT, {"gvisor": []})


def test_text_stays_text(opened):
    text = "\"'></textarea></script></pre><!--<i id=canary>\u202e"
    found = check("failed", evidence=[text], **dict.fromkeys(STRINGS, text))
    said = {"observability": Requirement(required=False, justification=text, reason=text)}
    tables = {name: {text: text} for name in ("doors", "versions", "enforced")}
    walls = {text: wall(found, requirements=VERIFIED | said, latency={text: [1]}, **tables)}
    heading = dict.fromkeys(("server", "policy", "workload"), text)
    report = Report(created=0, walls=walls, unavailable={text: text}, **heading)
    with opened(render(report, {text: [text]})) as page:
        assert not page.locator("#canary").count()
        shown = text.replace("\u202e", r"\u202e")
        expect(page.locator(".finding pre")).to_have_text(shown)
        expect(page.get_by_label("Justification").nth(4)).to_have_value(shown)
        policy = page.locator("meta[http-equiv]").get_attribute("content")
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy
