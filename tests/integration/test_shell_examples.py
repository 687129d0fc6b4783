"""Runs every line of the manual's shell examples, unless support/shell_examples gives a reason."""

import pytest
from support.agents import model  # noqa: F401
from support.manual import PAGES, name_of, promised_output
from support.shell_examples import guides, reference
from support.shell_examples.runner import Script, lines_of

NOT_RUN = guides.NOT_RUN | reference.NOT_RUN
PAGES_NOT_RUN = guides.PAGES_NOT_RUN | reference.PAGES_NOT_RUN
SET_UPS = guides.SET_UPS | reference.SET_UPS
FAMILIES = guides.SET_UPS.families | reference.SET_UPS.families


def lines_to_run(page):
    if name_of(page) in PAGES_NOT_RUN:
        return []
    return [line for line in lines_of(page) if not line.startswith(tuple(NOT_RUN))]


def case_of(page):
    family = FAMILIES.get(name_of(page))
    marks = [pytest.mark.family(family)] if family else []
    return pytest.param(page, id=name_of(page), marks=marks)


@pytest.mark.parametrize("page", [case_of(page) for page in PAGES if lines_to_run(page)])
def test_shell_examples(page, request):
    with Script(lines_to_run(page), request) as script:
        if set_up := SET_UPS.get(name_of(page)):
            set_up(script)
        script.prints += promised_output(page, "sh")
        script.run()


def test_the_set_ups_name_only_what_the_manual_has():
    lines = [line for page in PAGES for line in lines_of(page)]
    assert [start for start in NOT_RUN if not any(line.startswith(start) for line in lines)] == []
    assert {*SET_UPS, *PAGES_NOT_RUN} <= {name_of(page) for page in PAGES if lines_of(page)}
