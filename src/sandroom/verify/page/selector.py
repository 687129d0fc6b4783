"""The selector's forms. selector.js recomputes their decisions as they are edited."""

import re
from collections.abc import Mapping
from typing import get_args

from sandroom.verify.fit import Verdict, judge
from sandroom.verify.page.markup import Html, chip, section, tag, words
from sandroom.verify.report import REQUIREMENTS, Requirement, Status

_RULE = (
    "Unless it is waived, a failed requirement blocks a candidate, and an unverified one leaves "
    "it unresolved. Coverage is the share of required ones that are verified. Speed never makes "
    "up for a failure. What you change here is not saved."
)


def _requirement(name: str, requirement: Requirement) -> Html:
    options = (
        tag("option", each, selected=each == requirement.evidence) for each in get_args(Status)
    )
    waived = tag("input", type="checkbox", name="waived", checked=not requirement.required)
    why = tag("textarea", requirement.justification, name="justification", rows=2)
    parts = enumerate(re.split(r"(--\w[\w-]{1,24})", requirement.reason))
    reason = (tag("code", part) if n % 2 else part for n, part in parts)  # a flag stays whole
    return tag(
        "fieldset",
        tag("legend", words(name)),
        tag(
            "select",
            options,
            name="evidence",
            aria_label="Evidence",
            data_status=requirement.evidence,
        ),
        tag("label", waived, " Waive"),
        tag("label.why", "Justification", why, hidden=requirement.required),
        requirement.reason and tag("p.quiet.reason", reason),
        name=name,
        disabled=True,  # until the script runs
    )


def _form(name: str, verdict: Verdict, is_blank: bool = False) -> Html:
    outcome = tag(
        "div.outcome",
        chip(verdict.decision),
        tag("span.coverage", f"{verdict.coverage:.0%} coverage"),
        tag("meter", value=verdict.coverage, aria_label="Coverage"),
        tag("p.remark"),
        role="status",
    )
    export = tag("details", tag("summary", "As a file for sandroom fit"), tag("pre.export"))
    return tag(
        "form.panel.scripted" if is_blank else "form.panel",
        tag("header", tag("h3", name), outcome),
        (_requirement(each, verdict.requirements[each]) for each in REQUIREMENTS),
        tag(
            "footer",
            tag("button.scripted", "Reset", type="reset", hidden=True),
            is_blank and export,
        ),
        aria_label=name,
        autocomplete="off",
        data_blank=is_blank,
        hidden=is_blank,
    )


def selector(verdicts: Mapping[str, Verdict]) -> Html:
    forms = [_form(name, verdict) for name, verdict in verdicts.items()]
    return section(
        "Selector",
        [_RULE, tag("noscript", " Changing anything needs JavaScript.")],
        tag("div.candidates", forms, _form("Your own candidate", judge({}), is_blank=True)),
    )
