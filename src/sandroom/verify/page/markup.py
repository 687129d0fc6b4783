"""Builds HTML. Every plain string is escaped, because a report may come from anyone."""

from collections.abc import Iterable, Sequence
from html import escape

from sandroom.api.settings import printable

_VOID = ("input", "meta")


class Html(str):
    """Markup that needs no more escaping."""


def join(content: object) -> Html:
    """Escapes and concatenates nested content. None and False give nothing."""
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(escape(printable(content)))
    if isinstance(content, Iterable):
        return Html("".join(map(join, content)))
    return Html()  # None or False, from a condition


def tag(name: str, /, *content: object, **attributes: str | float | bool) -> Html:
    """Builds an element. A name such as "p.quiet" gives it a class."""
    name, *classes = name.split(".")
    attributes["class"] = " ".join(classes) or False
    pairs = "".join(
        f' {key.replace("_", "-")}="{"" if value is True else join(str(value))}"'
        for key, value in attributes.items()
        if value is not False
    )
    return Html(f"<{name}{pairs}>" + ("" if name in _VOID else f"{join(content)}</{name}>"))


def words(name: str) -> str:
    return name[:1].upper() + name[1:].replace("_", " ")


def chip(status: str) -> Html:
    return tag("span.chip", status, data_status=status)


def table(label: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("tr", (tag("th", heading, scope="col") for heading in headings))
    body = (
        tag("tr", tag("th", first, scope="row"), (tag("td", cell) for cell in cells))
        for first, *cells in rows
    )
    whole = tag("table", tag("thead", head), tag("tbody", body))
    return tag("div.panel.scroll", whole, tabindex=0, role="group", aria_label=label)


def section(title: str, lead: object, *content: object) -> Html:
    return tag("section", tag("h2", title), tag("p.quiet", lead), content, id=title.lower())
