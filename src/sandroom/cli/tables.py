"""Prints reports as aligned text, CSV or JSON."""

import csv
import json
import sys
from collections.abc import Sequence
from datetime import datetime

import click
import msgspec

from sandroom.api.settings import printable

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def print_json(value: object) -> None:
    """The output is ASCII, so it holds no terminal controls."""
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def when(time: float | None) -> str:
    return datetime.fromtimestamp(time).strftime("%Y-%m-%d %H:%M") if time else "never"


def _escape_formula(cell: object) -> object:
    """Keeps a spreadsheet from running a cell's text as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def print_csv(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    writer = csv.writer(sys.stdout)
    for row in (headings, *rows):
        writer.writerow(map(_escape_formula, row))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    lines.insert(0, [heading.upper() for heading in headings])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
