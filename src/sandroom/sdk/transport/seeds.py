"""Sends seed files to a database, each with the options that say how to read it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from sandroom.api.databases import DatabaseError, seed_options_for
from sandroom.api.errors import InvalidRequestError, NotFoundError, RoomClosedError, suggestion
from sandroom.api.operations import databases as ops
from sandroom.api.specs import checked
from sandroom.sdk.host_paths import StrPath, host_errors, host_path
from sandroom.sdk.transport.link import Link
from sandroom.sdk.transport.transfer import CHUNK

Seeds = StrPath | Sequence[StrPath]


def _check_names(options: Mapping[str, Any], *others: str) -> None:
    known = [*seed_options_for("csv"), *others]
    for name in options:
        if name not in known:
            raise InvalidRequestError(f"There is no option {name!r}.", suggestion(name, known))


@dataclass
class SeedFile:
    """A file on the caller's machine, and the request that loads it into a database."""

    path: Path
    request: ops.SeedDatabase  # it gets its database and its upload when the file is sent

    @classmethod
    def of(cls, path: StrPath, options: Mapping[str, Any]) -> Self:
        _check_names(options, "table", "format", "timeout")
        file = host_path(path)
        return cls(file, ops.SeedDatabase.for_file(file, options))

    async def load(self, link: Link, database: str) -> int:
        upload = await _upload(link, database, self.path)
        try:
            return await link.call(replace(self.request, database=database, upload=upload))
        except DatabaseError as error:
            error.message = f"{self.path.name}: {error.message}"
            raise
        except InvalidRequestError:
            await _drop(link, database, upload)
            raise


def seed_files(seeds: Seeds, options: Mapping[str, Any]) -> list[SeedFile]:
    """Validates the seeds, and gives each file the options that its format takes."""
    _check_names(options)
    stated = {name: value for name, value in options.items() if value is not None}
    paths: Any = seeds if isinstance(seeds, list | tuple) else [seeds]
    plain = [SeedFile.of(path, {}) for path in paths]
    for name in stated:
        if not any(name in seed_options_for(file.request.format) for file in plain):
            raise InvalidRequestError(f"{name}= applies to none of the seeds.", "Leave it out.")
    tables = [file.request.table for file in plain]
    files = []
    for file in plain:
        known = seed_options_for(file.request.format)
        taken = {name: value for name, value in stated.items() if name in known}
        if "types" in taken:
            taken["types"] = _types_for(file.request.table, tables, taken["types"])
        files.append(SeedFile.of(file.path, taken))
    return files


def _types_for(table: str | None, tables: list[str | None], types: object) -> dict[str, str]:
    """Returns the column types for one table. A key such as "orders.zip" is for that table only."""
    chosen = {}
    for key, kind in checked("types", types, dict[str, str]).items():
        prefix, _, column = key.partition(".")
        if prefix not in tables or not column:
            chosen[key] = kind
        elif prefix == table:
            chosen[column] = kind
    return chosen


async def _upload(link: Link, database: str, path: Path) -> str:
    upload = None
    try:
        with host_errors(), path.open("rb") as file:
            while (data := await link.offload(file.read, CHUNK)) or upload is None:
                upload = await link.call(
                    ops.UploadSeed(database=database, upload=upload, data=data)
                )
            return upload
    except BaseException:
        await _drop(link, database, upload)
        raise


async def _drop(link: Link, database: str, upload: str | None) -> None:
    if upload is not None:
        with suppress(RoomClosedError, NotFoundError):
            await link.call(ops.DropUpload(database=database, upload=upload))
