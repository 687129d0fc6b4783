"""Reports as aligned text."""

from collections.abc import Sequence

import click

from sandroom.model.settings import printable


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    lines.insert(0, [heading.upper() for heading in headings])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
