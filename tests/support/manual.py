"""The pages of the manual, and the examples in them."""

import re

from support import PROJECT

DOCS = PROJECT / "docs"
PAGES = [PROJECT / "README.md", *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    """Returns the page's path below docs/, such as "reference/wrap.md", or else "README.md"."""
    return page.relative_to(DOCS if page.is_relative_to(DOCS) else PROJECT).as_posix()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def promised_output(page, language):
    """Returns the blocks that follow an example in that language and the words "This prints:"."""
    lines = r"(?:(?!```).*\n)*"
    pattern = rf"^```{language}\n{lines}```\n\nThis prints:\n\n```text\n({lines})```"
    return re.findall(pattern, page.read_text(), re.MULTILINE)
