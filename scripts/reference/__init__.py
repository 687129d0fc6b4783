"""Writes the pages of the manual that come from the code. scripts/docs runs it.

The pages are plain Markdown and are committed, so that they can be read in a checkout.
"""

from reference import commands, python_api

_NOTICE = "<!-- scripts/docs writes this page from the code. Do not edit it. -->"


def pages():
    """Returns the text of each page, by its path in the project."""
    paragraphs = {
        "docs/reference/python-api.md": python_api.paragraphs(),
        "docs/reference/commands.md": commands.paragraphs(),
    }
    return {path: "\n\n".join([_NOTICE, *page]) + "\n" for path, page in paragraphs.items()}
