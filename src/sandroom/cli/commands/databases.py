"""The `db` commands, which start disposable databases."""

import json
import re
import signal
import sys
import time
from typing import Any

import click

from sandroom.api.databases import DatabaseError, seed_options_for
from sandroom.api.errors import InvalidRequestError
from sandroom.api.limits import Limits
from sandroom.api.operations import databases as ops
from sandroom.cli.console import TIMED_OUT, tell
from sandroom.cli.flags import F, limit_flags, storage_flag, with_flags
from sandroom.cli.tables import json_flag, print_json, print_table
from sandroom.sdk.handles.database import Database
from sandroom.sdk.transport.routing import call_now

_LIMITS = {
    "memory": ("SIZE", "Limit the database's memory. The default is 512MiB."),
    "cpus": ("N", "Limit it to the CPU time of N cores. The default is 1."),
    "disk": ("SIZE", "Limit the data, with a seed file while it loads. The default is 1GiB."),
    "timeout": ("TIME", "Stop a statement or a seed after this time. The default is 60s."),
    "lifetime": ("TIME", 'Close the database after this time. Any limit can be "unlimited".'),
}


def _seed_flags() -> list[Any]:
    """A flag that is left out gives None, so that the reader detects that option from the file."""
    option = click.option
    orders = click.Choice(["dmy", "mdy", "ymd"], case_sensitive=False)
    return [
        option(
            "--encoding",
            metavar="NAME",
            help="Read the seed files in this encoding, such as cp1252. The default is UTF-8.",
        ),
        option(
            "--delimiter", metavar="CHAR", help=r"Split a CSV file at this character. \t is a tab."
        ),
        option("--skip", type=int, metavar="N", help="Skip this many lines above the header."),
        option("--skip-footer", type=int, metavar="N", help="Skip this many rows at the end."),
        option(
            "--header/--no-header",
            default=None,
            help="Say whether a CSV file's first row names the columns.",
        ),
        option(
            "--columns",
            metavar="A,B,...",
            help="Give the columns these names. An empty name leaves its column out.",
        ),
        option("--fill/--no-fill", default=None, help="Fill short rows with NULLs."),
        option(
            "--trim/--no-trim",
            default=None,
            help="Drop the spaces around unquoted fields, which is the default.",
        ),
        option(
            "--decimal", type=click.Choice([".", ","]), help="Read numbers with this decimal mark."
        ),
        option("--date-order", type=orders, help="Read the day, month and year in this order."),
        option("--null", metavar="TEXT", multiple=True, help="Read this value as NULL too."),
        option(
            "--types",
            metavar="COLUMN=TYPE",
            multiple=True,
            help="Set a column's type, as in zip=text. The types are text, integer, number, "
            "boolean, date and timestamp.",
        ),
    ]


def _seed_options(flags: dict[str, Any]) -> dict[str, Any]:
    options = {name: flags[name] for name in seed_options_for("csv") if flags[name] != ()}
    if flags["delimiter"] == r"\t":
        options["delimiter"] = "\t"
    if flags["columns"] is not None:
        options["columns"] = [name.strip() for name in flags["columns"].split(",")]
    if not all("=" in pair for pair in flags["types"]):
        raise InvalidRequestError("--types takes COLUMN=TYPE.", "Such as --types zip=text.")
    if flags["types"]:
        options["types"] = dict(pair.rsplit("=", 1) for pair in flags["types"])
    return options


def _flags_named_in(hint: str) -> list[str]:
    """The flags for the SDK's keyword arguments that an error's hint mentions."""
    spellings = {"header": "--no-header", "types": "--types COLUMN=TYPE"}
    named = [name for name in seed_options_for("csv") if re.search(rf"\b{name}=", hint)]
    return [spellings.get(name, "--" + name.replace("_", "-")) for name in named]


def _database_flags(command: F) -> F:
    text = "Load a .sql, .csv or .parquet file first. A table is named after its file."
    return with_flags(
        command,
        click.option("--seed", metavar="FILE", multiple=True, help=text),
        *_seed_flags(),
        click.option("--wall", metavar="NAME", help="Use this wall. The default is SANDROOM_WALL."),
        *limit_flags(_LIMITS),
        storage_flag,
    )


def _open(engine: str, flags: dict[str, Any], **default_limits: str) -> Database:
    stated = {name: flags[name] for name in _LIMITS if flags[name] is not None}
    limits = Limits(**default_limits | stated)
    options = _seed_options(flags)
    try:
        return Database(
            engine,
            seed=flags["seed"],
            limits=limits,
            storage=flags["storage"],
            wall=flags["wall"],
            **options,
        )
    except DatabaseError as error:
        if named := _flags_named_in(error.hint):
            error.hint += f" On the command line, use {', '.join(named)}."
        raise


def _shown(value: Any) -> str:
    """Formats a value from its tagged JSON form, without the name of its type."""
    match value:
        case list():
            return f"[{', '.join(map(_shown, value))}]"
        case {"struct": fields}:
            pairs = ", ".join(f"{name}: {_shown(item)}" for name, item in fields.items())
            return f"{{{pairs}}}"
        case dict():
            return _shown(*value.values())
        case str():
            return value
        case None:
            return "NULL"
    return json.dumps(value)


@click.group()
def db() -> None:
    """Start a disposable SQL database in a room."""


@db.command()
@click.option(
    "--engine",
    metavar="NAME",
    default="postgres",
    help="Use postgres, which is the default, or sqlite or duckdb.",
)
@_database_flags
@click.option(
    "--param", metavar="TEXT", multiple=True, help="Give the next placeholder this value."
)
@click.option(
    "--max-rows",
    type=int,
    default=ops.MAX_ROWS,
    show_default=True,
    help="Print at most this many rows.",
)
@json_flag
@click.argument("sql")
def query(sql: str, engine: str, param: tuple[str, ...], as_json: bool, **flags: Any) -> int:
    """Run SQL in a new database, and print the result.

    If SQL is -, it is read from stdin. Of several statements, the last one's result is printed. The
    exit code is 1 if a statement fails, and 124 if one times out.
    """
    try:
        sql = sys.stdin.buffer.read().decode("utf-8-sig") if sql == "-" else sql
    except UnicodeError:
        raise InvalidRequestError("The SQL on stdin is not UTF-8.") from None
    try:
        with _open(engine, flags) as database:
            op = ops.QueryDatabase(
                database=database.id, sql=sql, params=list(param), max_rows=flags["max_rows"]
            )
            page = call_now(None, op)
    except DatabaseError as error:
        tell(error)
        return TIMED_OUT if error.stopped_by == "timeout" else 1
    if as_json:
        print_json(page)
    elif page.columns:
        print_table(page.columns, [list(map(_shown, row)) for row in page.rows])
    else:
        tell(f"rows changed: {page.rowcount}")
    if page.truncated:
        tell(f"there are more than these {len(page.rows)} rows")
    return 0


@db.command()
@_database_flags
def start(**flags: Any) -> int:
    """Start PostgreSQL, and print its URL.

    The database runs until you press Ctrl-C, which destroys it with its data.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _open("postgres", flags, lifetime="unlimited") as database:
        dsn = database.dsn
        try:
            click.echo(dsn)
            tell(f"PostgreSQL {database.version} is ready; Ctrl-C destroys it")
            while database.state != "closed":
                time.sleep(1)
        except KeyboardInterrupt:
            return 0
    tell("the database has closed")
    return 0
