"""Loads files into PostgreSQL with psql and COPY."""

import re
import subprocess
import tempfile
from typing import TYPE_CHECKING

from _sandroom.database import SOCKETS
from _sandroom.database.seed_files import CsvFile, check_is_text
from _sandroom.database.session import Failure, quoted

if TYPE_CHECKING:
    from _sandroom.database.postgres import PostgresSession

_REPORT = re.compile(
    r"^(?:psql:[^:\s]+:(\d+): )?(?:(?:ERROR|FATAL):  (\w{5}): |error: )(.*)"
    r"(?:\n(?:DETAIL|CONTEXT):  (.*))?",
    re.MULTILINE,
)
_TYPES = {"integer": "bigint", "real": "numeric", "long": "numeric"}
_FIND = "SELECT pg_catalog.to_regclass($1)::text"
_COLUMNS = """SELECT attname FROM pg_catalog.pg_attribute
WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped"""


def _psql(session: "PostgresSession", path: str, *options: str) -> None:
    argv = [f"{session.engine.programs}/psql", "-Xq", "-h", SOCKETS, "-U", "postgres", *options]
    argv += ["-v", "ON_ERROR_STOP=1", "-v", "VERBOSITY=verbose", "-d", "client_encoding=UTF8"]
    with tempfile.TemporaryFile() as log:
        quiet = subprocess.DEVNULL
        with subprocess.Popen([*argv, "-f", path], stdin=quiet, stdout=quiet, stderr=log) as psql:
            session.loader = psql.pid
        session.loader = 0
        log.seek(max(log.seek(0, 2) - 65536, 0))
        printed = log.read().decode(errors="replace")
    if not psql.returncode:
        return
    session.check_stopping()
    if not (report := _REPORT.search(printed)):
        raise Failure("XX000", f"psql failed: {printed[-1000:].strip() or psql.returncode}")
    failure = Failure(report[2] or "42601", "\n".join(filter(None, report.group(3, 4))))
    raise failure.at_line(int(report[1])) if report[1] else failure


def load_sql(session: "PostgresSession", path: str) -> None:
    check_is_text(path)
    try:
        _psql(session, path, "--single-transaction")
    except Failure as failure:
        if failure.sqlstate != "25001":
            raise
        _psql(session, path)  # it has VACUUM or the like, and all before that was rolled back


def load_csv(session: "PostgresSession", path: str, table: str) -> int:
    file, parts = CsvFile(path, session), table.split(".")
    folded = quoted(*(part.lower() for part in parts))  # as a name without quotes would be
    name = session.rows(_FIND, quoted(*parts))[0][0] or session.rows(_FIND, folded)[0][0]
    session.rows("BEGIN")
    if not name:
        session.rows(f"CREATE TABLE {(name := folded)} ({file.definition(_TYPES, str.lower)})")
    existing = [column for (column,) in session.rows(_COLUMNS, name)]
    columns = ", ".join(map(quoted, file.columns_among(existing, table)))
    how = f"FORMAT csv, HEADER, DELIMITER '{file.delimiter}', FORCE_NULL ({columns})"
    *_, count = session.run(f"COPY {name} ({columns}) FROM '{file.tidied()}' ({how})", [])
    session.rows("COMMIT")
    assert isinstance(count, int)
    return count
