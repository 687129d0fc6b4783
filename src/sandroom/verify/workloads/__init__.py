"""Workloads: a task, what it depends on, and what makes its result accepted."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from sandroom.api.errors import InvalidRequestError, host_file_error, suggestion
from sandroom.api.limits import Limits
from sandroom.api.results import Cell, Result
from sandroom.api.specs import RoomSpec, check_text
from sandroom.api.toml_files import read_table, reading_toml
from sandroom.walls.catalog import capabilities

SHIPPED = ("basic", "pandas", "database", "chromium")
_TAIL = 600
_Text = Annotated[str, Meta(pattern=r"\S")]


class Acceptance(Struct, frozen=True):
    stdout: str | None = None  # all of it, but for white space at its ends
    contains: _Text | None = None
    command: _Text | None = None


class DatabaseSpec(Struct, frozen=True):
    variable: str = "DATABASE_URL"
    seed: list[_Text] = []


class _File(Struct):
    version: Literal[1] = 1
    name: _Text | None = None
    image: _Text | None = None
    packages: list[str] = []
    preload: list[str] = []
    files: list[_Text] = []
    env: dict[str, str] = {}
    database: dict[str, Any] | None = None
    limits: dict[str, Any] = {}
    setup: _Text | None = None
    command: _Text | None = None
    code: _Text | None = None
    javascript: _Text | None = None
    accept: dict[str, Any] = {}


def _tail(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _TAIL else f"...{text[-_TAIL:]}"


def describe_failure(what: str, result: Result) -> str:
    """Returns why `result` is a failure, with the end of its output, or "" if it is none."""
    error = result.error if isinstance(result, Cell) else None
    if result.ok and not error:
        return ""
    if result.stopped_by == "host_memory":
        cause = "was stopped because the host ran out of memory"
    elif result.stopped_by:
        cause = f"was stopped by its {result.stopped_by} limit"
    else:
        cause = f"raised {error.name}" if error else f"exited with {result.exit_code}"
    output = _tail(result.stdout + result.stderr + (error.message if error else ""))
    return f"{what} {cause}{': ' + output if output else '.'}"


class Workload(Struct, frozen=True, kw_only=True):
    name: str
    digest: str  # of the file, and of the files that it names
    folder: Path
    image: str | None
    packages: list[str]
    preload: list[str]
    files: list[str]
    env: dict[str, str]
    database: DatabaseSpec | None
    limits: Limits
    setup: str | None
    command: str | None
    code: str | None
    javascript: str | None
    accept: Acceptance

    def provisions(self) -> list[str]:
        """Returns the keys that ask for more than the host's system and some files."""
        return [key for key in ("image", "packages", "preload", "database") if getattr(self, key)]

    def unsupported(self, wall: str | None) -> str:
        """Returns why the wall cannot run the workload, or "" if it can."""
        if not wall or capabilities(wall).runs_programs:
            has_task = self.command or self.code
            return "" if has_task else f"The {self.name} workload is only for the isolate wall."
        needs = self.provisions()
        if self.setup or self.accept.command:
            needs.append("commands")
        if needs:
            return f"An isolate has no {needs[0]}, which the {self.name} workload needs."
        return "" if self.javascript else f"The {self.name} workload has no `javascript`."

    def rejection(self, result: Result, execute: Callable[[str], Result]) -> str:
        """Returns why the task's result is not accepted, or "" if it is."""
        wanted, printed = self.accept, _tail(result.stdout)
        if failure := describe_failure("The task", result):
            return failure
        if wanted.stdout is not None and result.stdout.strip() != wanted.stdout.strip():
            return f"Not accepted: the task printed {printed!r}, not {_tail(wanted.stdout)!r}."
        if wanted.contains and wanted.contains not in result.stdout:
            return f"Not accepted: the task printed {printed!r}, without {wanted.contains!r}."
        if wanted.command:
            return describe_failure("Not accepted: accept.command", execute(wanted.command))
        return ""

    def with_a_wrong_result(self) -> Self:
        """Returns a copy whose task does none of the work, for use as a control."""
        text = os.urandom(8).hex()
        return replace(self, command=f"echo {text}", code=None, javascript=f"console.log('{text}')")


def _digest(path: Path, named: dict[str, list[str]]) -> str:
    digest = hashlib.sha256(path.read_text("utf-8-sig").encode())
    for key, names in named.items():
        for name in names:
            if os.path.isabs(name) or ".." in Path(name).parts:
                raise InvalidRequestError(
                    f"{key} has {name!r}, which is outside the workload's folder.",
                    "Copy or link it into the folder, and give a relative path.",
                )
            top = path.parent / name
            if not (top.is_file() or top.is_dir()):
                raise InvalidRequestError(f"{key} has {name!r}, and there is no such file.")
            for file in filter(Path.is_file, [top, *sorted(top.rglob("*"))]):
                with file.open("rb") as content:
                    digest.update(os.fsencode(file.relative_to(path.parent)) + b"\0")
                    digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


def _read(path: Path, table: dict[str, Any]) -> Workload:
    file = read_table(table, _File, "the workload")
    accept = read_table(file.accept, Acceptance, "[accept]")
    database = (
        None if file.database is None else read_table(file.database, DatabaseSpec, "[database]")
    )
    if file.command and file.code:
        raise InvalidRequestError("The workload has both `command` and `code`.", "Keep one.")
    if not (file.command or file.code or file.javascript):
        raise InvalidRequestError(
            "The workload has no task.", "Give it `command`, `code` or `javascript`."
        )
    if accept == Acceptance():
        raise InvalidRequestError(
            "The workload has nothing in [accept].",
            "Say what a right result is, with `stdout`, `contains` or `command`.",
        )
    check_text("`files` or database.seed", *file.files, *(database.seed if database else ()))
    RoomSpec(
        packages=tuple(file.packages),
        preload=tuple(file.preload),
        env=file.env,
        databases={database.variable: ""} if database else {},
    )
    try:
        digest = _digest(
            path, {"`files`": file.files, "database.seed": database.seed if database else []}
        )
    except OSError as error:
        raise host_file_error(error) from None
    fields: dict[str, Any] = asdict(file) | {
        "name": file.name or path.stem,
        "packages": [str(path.parent / p) if p.startswith(".") else p for p in file.packages],
        "limits": read_table(file.limits, Limits, "[limits]"),
        "database": database,
        "accept": accept,
    }
    del fields["version"]
    return Workload(**fields, digest=digest, folder=path.parent)


def load(name_or_path: str) -> Workload:
    """Loads a shipped workload by name, or a file, whose relative paths start at its folder."""
    if name_or_path.lower() in SHIPPED:
        path = Path(__file__).with_name(f"{name_or_path.lower()}.toml")
    elif not set(name_or_path) & set("./") and not os.path.isfile(name_or_path):
        raise InvalidRequestError(
            f"There is no workload {name_or_path!r}.",
            f"{suggestion(name_or_path, SHIPPED)} Or give the path of a TOML file.",
        )
    else:
        path = Path(os.path.abspath(os.path.expanduser(name_or_path)))
    with reading_toml(path) as table:
        return _read(path, table)
