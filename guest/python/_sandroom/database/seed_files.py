"""Reads enough of a seed file for an engine to load it."""

import csv
import mmap
import os
import re
from collections.abc import Callable, Iterator, Mapping

from _sandroom.database.session import Failure, Session, quoted

_DAY = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_MOMENT = _DAY + r"[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?"
# The first that suits every value is a column's type. 007 and 01/02/2024 suit none, and stay text.
_KINDS = {
    kind: re.compile(pattern, re.ASCII).fullmatch
    for kind, pattern in {
        "integer": r"[+-]?(0|[1-9]\d{0,17})",
        "real": r"[+-]?(?=[\d.]{1,16}([eE]|$))(?!\d{16})(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d\d?)?",
        "long": r"[+-]?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d\d?)?",
        "boolean": r"(?i)true|false",
        "date": _DAY,
        "timestamp": _MOMENT,
        "timestamptz": _MOMENT + r"(Z|[+-]\d\d(:?\d\d)?)",
    }.items()
}
# Where the decimal mark is a comma, files have semicolons, and 1.200 may be 1200.
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}").fullmatch
_BAD_CSV = "22P04"


def check_is_text(path: str) -> None:
    with open(path, "rb") as file:
        if b"\0" in file.read(4096):
            raise Failure("22021", "The file is UTF-16, or not text.", "Save it as UTF-8.")


def read_text(path: str) -> str:
    check_is_text(path)
    with open(path, encoding="utf-8-sig", newline="") as file:
        return file.read()


class CsvFile:
    """Its first row names the columns. An empty field is NULL."""

    def __init__(self, path: str, session: Session) -> None:
        check_is_text(path)
        csv.field_size_limit(1 << 30)
        self._path = path
        self._session = session
        with open(path, encoding="utf-8-sig") as file:
            first = next(filter(str.strip, file), "")
        self.delimiter = max(",;\t|", key=re.sub(r'"[^"]*"', "", first).count)
        self._is_spaced = f"{self.delimiter} " in first
        self._width = 0
        self.names: list[str] = []
        header = [name.strip() for name in next(self._records(), [])]
        self._width = len(header)
        while header and not header[-1]:  # a delimiter at the end of each line
            header.pop()
        self.names = header
        if not (self.names and all(self.names)):
            hint = "Its first row must name every column."
            raise Failure(_BAD_CSV, "The file lacks a column's name.", hint)
        if len({name.lower() for name in self.names}) < len(self.names):
            raise Failure("42701", "Two columns of the file have the same name.", "Rename one.")

    def _records(self) -> Iterator[list[str]]:
        with open(self._path, encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(
                file, delimiter=self.delimiter, skipinitialspace=self._is_spaced, strict=True
            )
            named = len(self.names) or None
            try:
                for record in reader:
                    self._session.check_stopping()
                    if not any(map(str.strip, record)):
                        continue
                    if named and (len(record) != self._width or any(record[named:])):
                        raise csv.Error(f"{len(record)} fields, under {named} names")
                    yield record[:named]
            except csv.Error as error:
                hint = "The first row names the columns, and each row has a field for each."
                raise Failure(_BAD_CSV, f"{error}.", hint).at_line(reader.line_num) from None

    def rows(self) -> Iterator[list[str]]:
        records = self._records()
        next(records)
        return records

    def definition(self, types: Mapping[str, str], spell: Callable[[str], str] = str) -> str:
        """The columns of a new table. `types` has the engine's names, where they are not ours."""
        suiting: list[list[str] | None] = [None] * len(self.names)
        for row in self.rows():
            for index, field in enumerate(row):
                kinds = suiting[index]
                if self.delimiter == ";" and _THOUSANDS(field):
                    suiting[index] = []
                elif field and kinds != [] and not (kinds and _KINDS[kinds[0]](field)):
                    suiting[index] = [kind for kind in kinds or _KINDS if _KINDS[kind](field)]
        best = [kinds[0] if kinds else "text" for kinds in suiting]
        columns = zip(self.names, best, strict=True)
        return ", ".join(f"{quoted(spell(name))} {types.get(kind, kind)}" for name, kind in columns)

    def columns_among(self, existing: list[str], table: str) -> list[str]:
        known = {name.lower(): name for name in existing}
        for name in self.names:
            if name.lower() not in known:
                hint = f"It has: {', '.join(existing)}."
                raise Failure("42703", f"The table {table} has no column {name!r}.", hint)
        return [name if name in existing else known[name.lower()] for name in self.names]

    def tidied(self) -> str:
        """Its path, once it has nothing that a loader would refuse or take for the end."""
        odd_row = rb'(?m)^(\xef\xbb\xbf|\\\.)?[" \t%s]*(\n|(?<=.)\Z)' % self.delimiter.encode()
        with open(self._path, "r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            is_plain = not self._is_spaced and self._width == len(self.names)
            if is_plain and data.find(b"\r") < 0 and not re.search(odd_row, data):
                return self._path
        try:
            with open(draft := self._path + ".tidy", "w", encoding="utf-8", newline="") as copy:
                writer = csv.writer(copy, delimiter=self.delimiter, quoting=csv.QUOTE_ALL)
                writer.writerows(self._records())
            os.replace(draft, self._path)
        finally:
            if os.path.exists(draft):
                os.unlink(draft)
        return self._path
