"""Finds the table in a CSV file: its delimiter, its header and its rows."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

from _sandroom.database.csv_values import MISSING, is_value
from _sandroom.database.seed_files import read_lines
from _sandroom.database.session import Failure

BAD_CSV = "22P04"
COLUMNS_HINT = 'Pass columns=[...] with a name for each field, or "" to leave one out.'
# A comma comes last, since the names and numbers between other delimiters often have commas.
_DELIMITERS = "\t;|,"
_SAMPLE_LINES = 100
_PADDING = " \t\N{NO-BREAK SPACE}"
_EXCELS_HINT = re.compile(r'(?i)"?sep=(.)"?[,;\t ]*[\r\n]*')
_YEAR = re.compile(r"(19|20)\d\d")
_TOTAL = re.compile(r"(?i)(grand |sub ?)?totals?:?|sum:?|summe:?|gesamt:?")

csv.field_size_limit(1 << 30)


@dataclass(frozen=True)
class Options:
    """The caller's SeedOptions, which the host has checked."""

    encoding: str | None = None
    delimiter: str | None = None
    skip: int | None = None
    skip_footer: int | None = None
    header: bool = True
    columns: list[str] | None = None
    fill: bool = False
    trim: bool = True
    decimal: str | None = None
    date_order: str | None = None
    null: list[str] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)


class Record(NamedTuple):
    line: int  # where it starts, counted from 1
    fields: list[str]
    text: str  # as the file has it

    @property
    def filled(self) -> list[str]:
        return [field for field in self.fields if field]


def read_records(
    lines: Iterable[str], delimiter: str, *, skip: int = 0, trim: bool = True, strict: bool = True
) -> Iterator[Record]:
    """Leaves out empty rows. With `trim`, spaces around a field go, unless they are in quotes."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in islice(lines, skip, None):
            taken.append(line)
            yield line

    # This reader allows spaces after a closing quote, and much else, so quotes are checked apart.
    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=trim)
    quoted_field = re.compile(rf'((?:^|(?<={re.escape(delimiter)})) *+"(?:[^"]++|"")*+") *')
    start = skip + 1
    for fields in reader:
        text = "".join(taken)
        if strict and '"' in text:
            unpadded = quoted_field.sub(r"\1", text) if trim and '" ' in text else text
            fields = _read_strictly(unpadded, delimiter, trim, start)
        bare = [field.strip(_PADDING) for field in fields]
        if trim and bare != fields:
            fields = [f if _is_quoted(f, text) else b for f, b in zip(fields, bare, strict=True)]
        if any(bare):
            yield Record(start, fields, text)
        start += len(taken)
        taken.clear()


def _is_quoted(field: str, text: str) -> bool:
    return '"' + field.replace('"', '""') + '"' in text


def _read_strictly(text: str, delimiter: str, trim: bool, line: int) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=trim, strict=True))
    except csv.Error as error:
        message = f"A field's quotes are not closed where it ends: {error}."
        hint = 'Write a quote inside quotes as "". Pass delimiter= if the fields are split wrongly.'
        raise Failure(BAD_CSV, message, hint).at_line(line) from None


def _is_like_a_header(record: Record) -> bool:
    first, *others = record.filled
    return not is_value(first) and all(_YEAR.fullmatch(f) or not is_value(f) for f in others)


def _has_values(records: list[Record]) -> bool:
    return any(is_value(field) for record in records[:10] for field in record.filled)


def _count_titles(sample: list[Record], delimiter: str) -> int:
    """Counts the records above the header. In doubt it gives 0, so that no row is left out."""
    widths = Counter(len(record.fields) for record in reversed(sample))
    width = widths.most_common(1)[0][0]
    fullest = max(len(record.filled) for record in sample)
    count = 0
    for index, (record, following) in enumerate(pairwise(sample)):
        is_comment = record.text.startswith("#") and len(record.fields) != width
        is_narrow = len(record.filled) < fullest - 1 or len(record.fields) < width
        has_gap_below = following.line > record.line + len(record.text.splitlines())
        is_short = len(record.fields) < width and len(record.filled) < fullest
        is_above_a_header = _is_like_a_header(following) and _has_values(sample[index + 2 :])
        is_title = (
            is_comment or len(record.filled) == 1 < fullest or (is_short and is_above_a_header)
        )
        if (is_title and count == index) or (is_narrow and has_gap_below):
            count = index + 1
        elif not is_narrow:
            break
    if not count or not _is_like_a_header(header := sample[count]):
        return 0
    # A file with one column, whose values have the delimiter in them, looks much the same.
    title = sample[count - 1]
    is_set_apart = header.line > 2 or title.text.startswith("#")
    is_prose = " " in title.filled[0] and f"{delimiter} " not in header.text
    is_whole = len(header.fields) == width > 1
    is_likely = is_set_apart or is_prose or _has_values(sample[count + 1 :])
    return count if is_likely and (is_whole or len(header.filled) == fullest) else 0


class _Candidate(NamedTuple):
    """How the start of the file reads with one delimiter."""

    delimiter: str
    records: list[Record]  # the first few, from the header on

    def fitness(self) -> tuple[float, int]:
        """More is better: the share of rows as wide as the header, then an earlier header."""
        header, *rows = self.records
        fitting = [row for row in rows if len(row.fields) >= len(header.filled)]
        fitting = [row for row in fitting if not any(row.fields[len(header.fields) :])]
        return (len(fitting) / len(rows) if rows else 1, -header.line)


def _find_table(lines: list[str], skipped: int, options: Options) -> _Candidate:
    """`lines` are the first few after those that the caller skipped."""
    stated = options.delimiter
    if lines and (hint := _EXCELS_HINT.fullmatch(lines[0])):
        stated, lines, skipped = stated or hint[1], lines[1:], skipped + 1
    candidates = []
    for delimiter in stated or _DELIMITERS:
        sample = list(read_records(lines, delimiter, strict=False))
        if sample and options.header and options.skip is None:
            sample = sample[_count_titles(sample, delimiter) :]
        records = [record._replace(line=record.line + skipped) for record in sample]
        candidates.append(_Candidate(delimiter, records))
    if not candidates[-1].records:
        raise Failure(BAD_CSV, "The file has no rows.", "Its first row must name every column.")
    tables = [each for each in candidates if each.records and len(each.records[0].fields) > 1]
    return max(tables, key=_Candidate.fitness, default=candidates[-1])


class Layout:
    """A file's delimiter, header and rows.

    `names` has an entry for each field of a row, which is empty for a column with no name.
    """

    def __init__(self, path: str, options: Options, table_columns: list[str]) -> None:
        self._path, self._options = path, options
        skip = options.skip or 0
        lines = list(islice(read_lines(path, options.encoding), skip, skip + _SAMPLE_LINES))
        self.delimiter, sample = _find_table(lines, skip, options)
        self._skip = sample[0].line - 1
        self._header = next(self._records())
        self._sample = sample[1:] if options.header else sample
        self.names = [name.strip() for name in self._header.fields]
        if options.columns or not options.header:
            self.names = self._stated_names(options.columns or table_columns)
        elif options.skip is None:
            self._check_header(is_new=not table_columns)

    def _records(self) -> Iterator[Record]:
        lines = read_lines(self._path, self._options.encoding)
        return read_records(lines, self.delimiter, skip=self._skip, trim=self._options.trim)

    def _stated_names(self, names: list[str]) -> list[str]:
        fields = self._header.fields
        if any(fields[len(names) :]) or (len(names) > len(fields) and not self._options.fill):
            message = f"There are {len(names)} names for {len(fields)} fields."
            raise Failure(BAD_CSV, message, COLUMNS_HINT).at_line(self._header.line)
        return names + [""] * (len(fields) - len(names))

    def _check_header(self, is_new: bool) -> None:
        """Refuses to take data for names, or a second row of names for data."""
        header, rows = self._header, self._sample
        keep = f"If the file is right as it is, pass skip={self._skip}."
        typed = [n for n in range(len(self.names)) if _holds_values(rows, n)]
        is_data = all(is_value(self.names[n]) and not _YEAR.fullmatch(self.names[n]) for n in typed)
        is_numbered = header.filled == [str(n) for n in range(len(header.filled))]  # by pandas
        if is_new and typed and is_data and not is_numbered:
            message = f"{self.names[typed[0]]!r} looks like a value, not the name of a column."
            hint = f"If there is no header, pass header=False and columns=[...]. {keep}"
            raise Failure(BAD_CSV, message, hint).at_line(header.line)
        if not is_new or len(rows) < 3 or _has_values(rows[:1]):
            return
        for index, (name, label) in enumerate(zip(self.names, rows[0].fields, strict=False)):
            is_word = label.lower() not in MISSING and not re.search(r"\d", label)
            is_stated = label in self._options.null or self._options.types
            if is_word and not is_stated and _holds_values(rows[1:], index):
                message = f"Column {name!r} has {label!r:.80} above its values, like a header."
                hint = (
                    f"If this line names the columns, pass skip={rows[0].line - 1}. To leave it "
                    f"out, pass skip={rows[1].line - 1}, header=False and columns=[...]. {keep}"
                )
                raise Failure(BAD_CSV, message, hint).at_line(rows[0].line)

    def rows(self) -> Iterator[Record]:
        """Yields the rows under the header, each with a field for every entry of `names`."""
        records = self._records()
        if self._options.header:
            next(records)
        width = len(self.names)
        unnamed = [] if self._options.columns else [n for n in range(width) if not self.names[n]]
        # Files that were joined end to end have the header again.
        repeated = self._header.fields if self._options.header and _has_values(self._sample) else []
        for record in self._without_footer(records):
            if len(record.fields) != width:
                record = self._fitted(record)
            for index in unnamed:
                if record.fields[index]:
                    raise self._unnamed_column(index, record)
            if record.fields != repeated or width == 1:
                yield record

    def _unnamed_column(self, index: int, record: Record) -> Failure:
        message = f"Column {index + 1} has no name, but has {record.fields[index]!r:.80}."
        hint = f"If line {self._header.line} is not the header, pass skip= with the lines above it."
        return Failure(BAD_CSV, message, f"{COLUMNS_HINT} {hint}").at_line(record.line)

    def _fitted(self, record: Record) -> Record:
        """Pads or trims a row that has another width than the header, or refuses it."""
        fields, width = record.fields, len(self.names)
        counts = f"The row has {len(fields)} fields, under {width} names"
        other = "If the header or the delimiter is another, pass skip= or delimiter=."
        if lacking := [name for name in self.names[len(fields) :] if name]:
            if not self._options.fill:
                message = f"{counts}: it ends before column {lacking[0]!r}."
                hint = "Pass fill=True to give short rows NULLs, or skip_footer=1 for a last note."
                raise Failure(BAD_CSV, message, f"{hint} {other}").at_line(record.line)
        elif len(fields) > width:
            # Empty fields at the end of only some rows may have been pushed there by a comma.
            is_usual = all(len(row.fields) > width for row in self._sample[:10])
            if any(fields[width:]) or not is_usual:
                message = f"{counts}: it goes on after column {self.names[-1]!r}."
                hint = f"Put quotes around a value that has {self.delimiter!r} in it. {other}"
                raise Failure(BAD_CSV, message, hint).at_line(record.line)
        return record._replace(fields=fields[:width] + [""] * (width - len(fields)))

    def _without_footer(self, records: Iterator[Record]) -> Iterator[Record]:
        stated = self._options.skip_footer
        held = deque(islice(records, 1 if stated is None else stated))
        for record in records:
            held.append(record)
            yield held.popleft()
        if stated is None and held:
            label, *others = held[0].filled
            is_total = _TOTAL.fullmatch(label) and others and all(map(is_value, others))
            if is_total and len(self._sample) > 1:
                name = self.names[min(held[0].fields.index(label), len(self.names) - 1)]
                message = f"The last row has {label!r} in column {name!r}: sums would count twice."
                hint = "Pass skip_footer=1 to leave it out, or skip_footer=0 to load it."
                raise Failure(BAD_CSV, message, hint).at_line(held[0].line)
            yield held[0]


def _holds_values(rows: list[Record], index: int) -> bool:
    fields = {row.fields[index] for row in rows if index < len(row.fields)}
    present = [field for field in fields if field.lower() not in MISSING]
    return bool(present) and all(map(is_value, present))
