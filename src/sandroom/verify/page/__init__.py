"""A report as one HTML file, which asks the network for nothing."""

import base64
import hashlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any, get_args

import msgspec

from sandroom.verify.evidence import EMBEDDED, Candidate
from sandroom.verify.fit import Verdict, judge, judge_wall
from sandroom.verify.page.charts import latency
from sandroom.verify.page.checks import checks
from sandroom.verify.page.markup import Html, chip, section, table, tag
from sandroom.verify.page.selector import selector
from sandroom.verify.report import METHOD, NOTICE, Report, Status

_COMPARED = {
    "doors": "Each way in or out of the room, and how the policy leaves it.",
    "enforced": "What the room said was in force. Sizes are in bytes, and times in seconds.",
    "versions": "The evidence holds for these versions only.",
}


def _inline(name: str) -> tuple[Html, str]:
    """Returns a static file, and the hash that the Content-Security-Policy allows it by."""
    text = (files(__name__) / name).read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return Html(text), f"'sha256-{digest}'"


def _page(title: str, header: object, main: object, data: Html | None = None) -> str:
    (style, style_hash), (script, script_hash) = _inline("style.css"), _inline("selector.js")
    policy = (
        f"default-src 'none'; style-src {style_hash}; script-src {script_hash}; "
        "base-uri 'none'; form-action 'none'"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", style),
    )
    body = tag(
        "body",
        tag("header", tag("h1", title), header),
        tag("main", main),
        tag("footer.quiet", METHOD),
        data,
        tag("script", script),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _banner(title: str, lead: object, items: list[tuple[str, str]]) -> Html:
    lines = [tag("li", tag("b", wall), f": {text}") for wall, text in items]
    if not lines:
        return Html()
    return tag("aside.banner", tag("h2", title), tag("p", lead), tag("ul", lines))


def _summary(report: Report, verdicts: Mapping[str, Verdict]) -> Html:
    cards = []
    for name, verdict in verdicts.items():
        statuses = [check.status for check in report.walls[name].checks]
        counts = [f"{statuses.count(each)} {each}" for each in get_args(Status) if each in statuses]
        waived = sum(not each.required for each in verdict.requirements.values())
        remarks = f", {waived} waived" if waived else ""
        if verdict.stale:
            remarks += ", stale"
        cards.append(
            tag(
                "div.panel",
                tag("h2", name, chip(verdict.decision)),
                tag("p", tag("big", f"{verdict.coverage:.0%}"), " coverage", remarks),
                tag("p.quiet", f"Checks: {', '.join(counts) or 'none'}"),
                tag("p", report.walls[name].kernel),
            )
        )
    return tag("div.summary", cards)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{key}: {_text(part)}" for key, part in value.items()) or "none"
    if isinstance(value, list | tuple):
        return "\n".join(map(_text, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}".removesuffix(".0")
    return "none" if value is None else str(value)


def _compared(report: Report, field: str) -> Html:
    columns = [getattr(wall, field) for wall in report.walls.values()]
    keys = dict.fromkeys(key for column in columns for key in column)
    rows = [[key, *(_text(column.get(key, "")) for column in columns)] for key in keys]
    whole = table(field.title(), ["Name", *report.walls], rows)
    return section(field.title(), _COMPARED[field], whole) if rows else Html()


def render(report: Report, stale: Mapping[str, list[str]] | None = None) -> str:
    """Returns the page, with the report embedded. `stale` lists each wall's changes since."""
    stale = stale or {}
    verdicts = {name: judge_wall(wall, stale.get(name, [])) for name, wall in report.walls.items()}
    facts = {
        "Recorded": f"{datetime.fromtimestamp(report.created, UTC):%Y-%m-%d %H:%M} UTC",
        "Server": report.server or "none (embedded)",
        "Policy": report.policy or "default",
        "Workload": report.workload or "default",
    }
    sections = {
        "selector": selector(verdicts),
        "checks": checks(report.walls),
        "latency": latency(report.walls),
        **{field: _compared(report, field) for field in _COMPARED},
    }
    links = (tag("a", name.title(), href=f"#{name}") for name, html in sections.items() if html)
    later = (
        "To see whether it still holds today, run ",
        tag("code", "sandroom fit"),
        " on this file.",
    )
    header = [
        tag("dl", (tag("div", tag("dt", key), tag("dd", fact)) for key, fact in facts.items())),
        tag("p.quiet", NOTICE, " ", later),
        tag("nav", links),
    ]
    warned = ((name, wall.enforced.get("warnings")) for name, wall in report.walls.items())
    warnings = [(name, _text(text)) for name, text in warned if text]
    main = [
        _banner(
            "This report is stale",
            [
                "On these walls, what was verified counts as unverified until ",
                tag("code", "sandroom verify"),
                " runs again.",
            ],
            [(name, change) for name, verdict in verdicts.items() for change in verdict.stale],
        ),
        _summary(report, verdicts),
        _banner("Warnings", "The rooms came with these.", warnings),
        _banner("Unavailable walls", "These were not tested.", list(report.unavailable.items())),
        sections.values(),
    ]
    data = json.dumps(msgspec.to_builtins(report)).replace("<", "\\u003c")
    return _page("Sandroom verification report", header, main, Html(f"{EMBEDDED}{data}</script>"))


def render_candidate(candidate: Candidate) -> str:
    name = f"{candidate.name} ({candidate.kind})" if candidate.kind else candidate.name
    notice = "This is no certification. Its author supplied the evidence, and Sandroom tested none."
    main = selector({name: judge(candidate.requirements)})
    return _page(f"Fit of {candidate.name}", tag("p.quiet", notice), main)
