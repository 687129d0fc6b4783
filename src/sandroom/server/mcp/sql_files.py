"""Finds where SQL reads a file of the sandbox, which the database cannot see. Does no I/O."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

_SUFFIX = r"\.(?:csv|tsv|parquet)"
# The first alternatives only step over text in which FROM names no table.
_SOURCE = re.compile(
    rf"""
    --[^\n]* | /\*.*?(?:\*/|\Z) | '[^']*+'? | "[^"]*+"? | \$\$.*?(?:\$\$|\Z)
    | \b(?:DISTINCT | DELETE | COPY\s++[\w."]++(?:\s*+\([^()]*+\))?) \s++FROM\b
    | \b(?:EXTRACT|TRIM|SUBSTRING|OVERLAY)\s*+\([^()]{{0,200}}?\bFROM\b
    | \b(?:FROM|JOIN)\s++(?P<source>
        (?P<reader>read_(?:csv|csv_auto|parquet)\s*+\(\s*+)?
        (?P<quote>['"`]?)(?P<path>(?:(?<=['"`])[^'"`*\n]+|[\w./-]+){_SUFFIX})\b(?P=quote)
        (?(reader)(?:\s*+,\s*+(?:header|auto_detect)\s*+=\s*+true)*\s*+\))
        | (?P<name_quote>"?)(?P<name>\w++)(?P=name_quote)(?!\s*+[.(])
    )""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_CLAUSES = (
    "where|group|order|having|limit|offset|fetch|window|qualify|union|intersect|except|select|on"
    "|using|join|inner|left|right|full|cross|natural|asof|positional|semi|anti|for|returning"
)
_ALIAS = re.compile(rf'\s+(?!(?:{_CLAUSES})\b)[\w"]', re.IGNORECASE)
_DEFINED = re.compile(
    r'\b(?:TABLE|VIEW|EXISTS|INTO|UPDATE|TO)\s++"?(\w++)'
    r'|\b(\w++)"?\s*+(?:\([\w\s,"]*+\)\s*+)?AS\s*+(?:NOT\s++)?(?:MATERIALIZED\s*+)?\(',
    re.IGNORECASE,
)


class Source(NamedTuple):
    """What follows a FROM or JOIN: a path, or a name, with any quotes, that may be a file's."""

    text: str
    is_path: bool
    span: tuple[int, int]


def sources(sql: str) -> list[Source]:
    """Lists them, but for the names of tables that the SQL itself makes or changes."""
    defined = {"".join(groups).lower() for groups in _DEFINED.findall(sql)}
    found = []
    for match in _SOURCE.finditer(sql):
        if match["path"] or (match["name"] and match["name"].lower() not in defined):
            text = match["path"] or match["source"]
            found.append(Source(text, bool(match["path"]), match.span("source")))
    return found


def stem(path: str) -> str:
    return re.sub(r"\W+", "_", PurePosixPath(path).stem)


def file_for(name: str, files: list[str]) -> str | None:
    """Gives the only file that a table's name can stand for."""
    loadable = [file for file in files if re.search(rf"{_SUFFIX}\Z", file, re.IGNORECASE)]
    found = [file for file in loadable if stem(file).lower() == name.lower()]
    return found[0] if len(found) == 1 else None


def table_for(path: str) -> str:
    """Names the table that holds a file's rows, apart from any table of the model's own."""
    return f"_file_{hashlib.sha256(path.encode()).hexdigest()[:16]}"


def rewrite(sql: str, paths: Mapping[Source, str]) -> str:
    """Puts each file's table in its source's place, under the name that the SQL knows it by."""
    parts, position = [], 0
    for source, path in paths.items():
        start, end = source.span
        alias = f'"{stem(path)}"' if source.is_path else sql[start:end]
        parts += [
            sql[position:start],
            table_for(path),
            "" if _ALIAS.match(sql, end) else f" AS {alias}",
        ]
        position = end
    return "".join([*parts, sql[position:]])
