"""Sphinx's settings for the manual, which scripts/docs builds."""

import re

project = "Sandroom"
extensions = ["myst_parser"]

# The source folder is the whole project, so that links to and from its own pages are checked too.
root_doc = "docs/index"
source_suffix = {".md": "markdown"}
include_patterns = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "docs/_build", "guest", "js", "src", "tests"]

myst_heading_anchors = 4  # the same anchors as GitHub gives to headings
smartquotes = False  # which would turn the -- of an option into a dash

html_theme = "furo"
html_title = "Sandroom"
html_copy_source = False
html_show_copyright = False


def add_navigation(_app, name, source):
    """Makes the navigation from the lists of links in the index, which stays plain Markdown."""
    if name != root_doc:
        return
    for section in source[0].split("\n## ")[1:]:
        heading = section.partition("\n")[0]
        links = re.findall(r"(?m)^- \[(.+?)\]\(([^#)]+)\.md\)", section)
        entries = "".join(f"{title} <{path}>\n" for title, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {heading}\n\n{entries}```\n"


def setup(app):
    app.connect("source-read", add_navigation)
