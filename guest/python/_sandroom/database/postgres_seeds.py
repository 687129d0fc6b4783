"""Loads files into PostgreSQL with psql and COPY."""

import re
import subprocess
import tempfile
from typing import Any

from _sandroom.database import SOCKETS
from _sandroom.database.csv_columns import FLOAT, TIMES, Column, Declared
from _sandroom.database.csv_file import CsvFile
from _sandroom.database.seed_files import BAD_ENCODING, ENCODING_HINT, read_lines, rewriting
from _sandroom.database.session import Failure, Session, quoted

_REPORT = re.compile(
    r"^(?:psql:[^:\s]+:(\d+): )?(?:(?:ERROR|FATAL):  (\w{5}): |error: )(.*)"
    r"(?:\n(?:DETAIL|CONTEXT):  (.*))?",
    re.MULTILINE,
)
_TYPES = {"integer": "bigint", "real": "numeric", "long": "numeric"}
_DECLARED = dict.fromkeys(("int2", "int4", "int8"), Declared("integer"))
_DECLARED |= dict.fromkeys(("numeric", "float4", "float8"), FLOAT)
_DECLARED |= {"bool": Declared("boolean")} | TIMES
_FIND = "SELECT pg_catalog.to_regclass($1)::text"
# A domain counts as the type that it is based on.
_COLUMNS = """WITH RECURSIVE columns(number, name, type) AS (
    SELECT attnum, attname, atttypid FROM pg_catalog.pg_attribute
    WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT number, name, typbasetype
    FROM columns JOIN pg_catalog.pg_type ON oid = type WHERE typtype = 'd'
) SELECT name, typname FROM columns JOIN pg_catalog.pg_type ON oid = type
WHERE typtype <> 'd' ORDER BY number"""
_SET_ENCODING = re.compile(r"(?i)SET client_encoding *(=|TO) *'?[\w-]+'?;\s*")


def _psql(session: Session, programs: str, path: str, *options: str) -> None:
    argv = [f"{programs}/psql", "-Xq", "-h", SOCKETS, "-U", "postgres", *options]
    argv += ["-v", "ON_ERROR_STOP=1", "-v", "VERBOSITY=verbose", "-d", "client_encoding=UTF8"]
    with tempfile.TemporaryFile() as log:
        quiet = subprocess.DEVNULL
        with subprocess.Popen([*argv, "-f", path], stdin=quiet, stdout=quiet, stderr=log) as psql:
            session.child_pid = psql.pid
        session.child_pid = 0
        log.seek(max(log.seek(0, 2) - 65536, 0))
        printed = log.read().decode(errors="replace")
    if not psql.returncode:
        return
    session.check_stopping()
    if not (report := _REPORT.search(printed)):
        raise Failure("XX000", f"psql failed: {printed[-1000:].strip() or psql.returncode}")
    failure = Failure(report[2] or "42601", "\n".join(filter(None, report.group(3, 4))))
    if failure.sqlstate == BAD_ENCODING:
        failure.hint = ENCODING_HINT
    raise failure.at_line(int(report[1])) if report[1] else failure


def _convert_to_utf8(path: str, encoding: str) -> None:
    with rewriting(path) as copy:
        for line in read_lines(path, encoding):
            # A dump names the encoding that it had, in which it would be read a second time.
            copy.write("\n" if _SET_ENCODING.fullmatch(line) else line)


def load_sql(session: Session, programs: str, path: str, encoding: str | None) -> None:
    if encoding:
        _convert_to_utf8(path, encoding)
    else:
        # This refuses UTF-16, of which psql would read nothing. A dump may name its own encoding.
        for _ in read_lines(path, "latin-1"):
            session.check_stopping()
    try:
        _psql(session, programs, path, "--single-transaction")
    except Failure as failure:
        if failure.sqlstate != "25001":
            raise
        _psql(
            session, programs, path
        )  # it has VACUUM or the like, and all before that was rolled back


def _type_of(column: Column) -> str:
    return _TYPES.get(column.type, column.type)


def load_csv(session: Session, path: str, table: str, options: dict[str, Any]) -> int:
    parts = table.split(".")
    folded = quoted(*(part.lower() for part in parts))  # as a name without quotes would be
    name = session.rows(_FIND, quoted(*parts))[0][0] or session.rows(_FIND, folded)[0][0]
    types = session.rows(_COLUMNS, name) if name else []
    existing = {column: _DECLARED.get(type, Declared("text")) for column, type in types}
    file = CsvFile(path, options, table, existing, session.check_stopping)
    columns = ", ".join(quoted(column if name else column.lower()) for column in file.names)
    session.rows("BEGIN")
    if not name:
        name = folded
        session.rows(f"CREATE TABLE {name} ({file.definition(_type_of, str.lower)})")
    how = f"FORMAT csv, HEADER, FORCE_NULL ({columns})"
    *_, count = session.run(f"COPY {name} ({columns}) FROM '{file.rewritten()}' ({how})", [])
    session.rows("COMMIT")
    assert isinstance(count, int)
    return count
