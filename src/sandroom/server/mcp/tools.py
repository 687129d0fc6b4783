"""The tools that a model gets. None takes an argument that could open a door."""

import asyncio
import base64
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import mcp_types as types
import msgspec
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from sandroom.api import wire
from sandroom.api.databases import ColumnType, DatabaseError, DateOrder, DecimalMark, SeedFormat
from sandroom.api.errors import (
    InvalidRequestError,
    NotFoundError,
    RoomClosedError,
    SandroomError,
    suggestion,
)
from sandroom.api.limits import Limits
from sandroom.api.operations import databases as sql_ops
from sandroom.api.operations import rooms as ops
from sandroom.api.operations import table
from sandroom.api.results import Cell, Result
from sandroom.api.specs import RoomSpec

Call = Callable[[ops.Operation[Any]], Awaitable[Any]]
Content = list[Any]
Path = Annotated[str, Meta(description="A relative one starts at /workspace.")]
Timeout = Annotated[float, Meta(gt=0, description="In seconds. It can only shorten the limit.")]
_MAX_TEXT = 30_000
_MAX_IMAGE = 4 << 20
_MAX_IMAGES = 8
_SEED_CHUNK = 2 << 20
_SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}


def _text(text: str) -> types.TextContent:
    if (extra := len(text) - _MAX_TEXT) > 0:
        half = _MAX_TEXT // 2
        text = f"{text[:half]}\n[{extra:,} characters left out]\n{text[-half:]}"
    return types.TextContent(text=text.encode(errors="backslashreplace").decode())


def _image(data: bytes) -> Content:
    kinds = [kind for start, kind in _SIGNATURES.items() if data.startswith(start)]
    return [types.ImageContent(data=base64.b64encode(data).decode(), mime_type=k) for k in kinds]


def _report(result: Result) -> types.CallToolResult:
    lines, images = [result.stdout, result.stderr and f"[stderr]\n{result.stderr}"], []
    if isinstance(result, Cell):
        lines += [
            result.text or "",
            result.error.traceback or result.error.message if result.error else "",
        ]
        lines += ["[the interpreter restarted: variables are gone]" * result.state_lost]
        for output in result.outputs:
            with suppress(ValueError):
                data = base64.b64decode(output.get("image/png") or output.get("image/jpeg", ""))
                images += _image(data) if len(data) <= _MAX_IMAGE else []
    lines += [f"[stopped by {result.stopped_by}]" if result.stopped_by else ""]
    lines += [
        f"[exit code {result.exit_code}]" * bool(result.exit_code),
        "[output was cut]" * result.truncated,
    ]
    text = "\n".join(line.removesuffix("\n") for line in lines if line) or "[no output]"
    return types.CallToolResult(
        content=[_text(text), *images[:_MAX_IMAGES]], is_error=not result.ok
    )


class Workbench:
    """One client's room and databases, each started on first use."""

    def __init__(self, spec: RoomSpec, call: Call) -> None:
        self.call = call
        self._spec = spec
        self._open: dict[str, Any] = {}  # "room", or an engine's name
        self._starting = asyncio.Lock()

    async def _started(self, name: str, start: ops.Operation[Any]) -> Any:
        async with self._starting:
            if name not in self._open:
                self._open[name] = await self.call(start)
            return self._open[name]

    async def _use(
        self, name: str, start: ops.Operation[Any], work: Callable[[Any], ops.Operation[Any]]
    ) -> Any:
        info = await self._started(name, start)
        try:
            return await self.call(work(info))
        except (RoomClosedError, NotFoundError) as error:
            if self._open.get(name) is info:
                del self._open[name]
            raise RoomClosedError(error.message, "The next call gets a new, empty one.") from None

    async def in_room(self, kind: type[ops.OnRoom[Any]], **fields: Any) -> Any:
        def work(info: Any) -> ops.Operation[Any]:
            if (wanted := fields.get("timeout")) and info.enforced.timeout:
                fields["timeout"] = min(wanted, info.enforced.timeout)
            return kind(room=info.id, **fields)

        return await self._use("room", ops.CreateRoom(spec=self._spec), work)

    async def in_database(self, engine: str, op: sql_ops.OnDatabase[Any]) -> Any:
        """`op` gets the database's id here."""
        wall = None if self._spec.wall == "isolate" else self._spec.wall
        limits = self._spec.limits if wall == self._spec.wall else Limits()
        start = sql_ops.CreateDatabase(engine=engine, wall=wall, limits=limits)
        return await self._use(engine, start, lambda info: replace(op, database=info.id))

    async def drop_upload(self, engine: str, upload: str) -> None:
        if info := self._open.get(engine):
            with suppress(RoomClosedError, NotFoundError):
                await self.call(sql_ops.DropUpload(database=info.id, upload=upload))

    async def clear(self) -> None:
        while self._open:
            with suppress(NotFoundError):
                await self.call(ops.CloseRoom(room=self._open.popitem()[1].id))


class Tool(Struct, forbid_unknown_fields=True):
    """Its fields are the arguments, and its `use` gives a result, content or text."""


class RunCode(Tool):
    """Run {language} in a sandbox. Variables and files last between calls. You get what it prints,
    the value of its last expression, and any matplotlib figure as an image."""

    code: str
    timeout: Timeout | None = None

    async def use(self, workbench: Workbench) -> types.CallToolResult:
        return _report(await workbench.in_room(ops.RunCell, code=self.code, timeout=self.timeout))


class RunCommand(Tool):
    """Run a bash command in the sandbox, starting in /workspace. Files and background processes
    last between calls; the shell's variables and folder do not."""

    command: str
    stdin: str = ""
    timeout: Timeout | None = None

    async def use(self, workbench: Workbench) -> types.CallToolResult:
        fields = {"command": self.command, "stdin": self.stdin.encode(), "timeout": self.timeout}
        return _report(await workbench.in_room(ops.Exec, **fields))


class ReadFile(Tool):
    """Read a text file of the sandbox, 30,000 bytes at a time, or look at a PNG, JPEG or GIF."""

    path: Path
    offset: Annotated[int, Meta(ge=0, description="In bytes.")] = 0

    async def use(self, workbench: Workbench) -> Content | str:
        data = await workbench.in_room(
            ops.ReadFile, path=self.path, offset=self.offset, length=_MAX_IMAGE
        )
        if image := _image(data):
            return image if len(data) < _MAX_IMAGE else "The image is over 4 MiB. Shrink it first."
        more = f"[there is more, from offset {self.offset + _MAX_TEXT}]"
        return [
            _text(data[:_MAX_TEXT].decode(errors="replace")),
            *[_text(more)] * (len(data) > _MAX_TEXT),
        ]


class WriteFile(Tool):
    """Write a text file in the sandbox, replacing it and making its folders."""

    path: Path
    content: str

    async def use(self, workbench: Workbench) -> str:
        await workbench.in_room(ops.WriteFile, path=self.path, data=(data := self.content.encode()))
        return f"Wrote {len(data):,} bytes."


class ListFiles(Tool):
    """List a folder of the sandbox, with each entry's type and size in bytes."""

    path: Path = "."
    recursive: bool = False

    async def use(self, workbench: Workbench) -> str:
        files = await workbench.in_room(ops.ListFiles, path=self.path, recursive=self.recursive)
        return "\n".join(f"{f.type}\t{f.size}\t{f.name}" for f in files) or "[empty]"


class Seed(Struct, forbid_unknown_fields=True):
    """A .csv, .sql or .parquet file of the sandbox to load first. Loading it again adds its rows
    again. Most files need only `path`; an error names any other option that one needs."""

    path: Path
    table: Annotated[str, Meta(description="By default, the file's name.")] | None = None
    format: SeedFormat | None = None
    encoding: str | None = None
    delimiter: str | None = None
    skip: int | None = None
    skip_footer: int | None = None
    header: bool | None = None
    columns: list[str] | None = None
    fill: bool | None = None
    trim: bool | None = None
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    null: list[str] | None = None
    types: dict[str, ColumnType] | None = None

    async def load(self, workbench: Workbench, engine: str) -> None:
        options = asdict(self)
        request = sql_ops.SeedDatabase.for_file(PurePosixPath(options.pop("path")), options)
        upload, offset, is_whole = None, 0, False
        try:
            while not is_whole:
                data = await workbench.in_room(
                    ops.ReadFile, path=self.path, offset=offset, length=_SEED_CHUNK
                )
                piece = sql_ops.UploadSeed(database="", upload=upload, data=data)
                upload = await workbench.in_database(engine, piece)
                offset, is_whole = offset + len(data), len(data) < _SEED_CHUNK
        except BaseException:
            if upload is not None:
                await workbench.drop_upload(engine, upload)
            raise
        await workbench.in_database(engine, replace(request, upload=upload))


class RunSql(Tool):
    """Run SQL in a scratch database, which starts empty, lasts between calls, and sees only the
    files that you load with `seed`. You get the last statement's first 200 rows, as JSON."""

    sql: str
    engine: Literal["sqlite", "postgres", "duckdb"] = "sqlite"
    params: Annotated[list[Any], Meta(description="For ? placeholders, or $1 in postgres.")] = []
    seed: Seed | None = None

    async def use(self, workbench: Workbench) -> str:
        if self.seed:
            await self.seed.load(workbench, self.engine)
        query = sql_ops.QueryDatabase(database="", sql=self.sql, params=self.params, max_rows=200)
        try:
            page = await workbench.in_database(self.engine, query)
        except (DatabaseError, InvalidRequestError) as error:
            if self.seed:
                error.hint += " The seed was loaded, so leave it out of the next call."
            raise
        shown = ("columns", "rows", "rowcount", "truncated")
        return json.dumps({name: getattr(page, name) for name in shown}, ensure_ascii=False)


class Reset(Tool):
    """Destroy the sandbox and the databases, with all their data. The next call starts afresh."""

    async def use(self, workbench: Workbench) -> str:
        await workbench.clear()
        return "Done."


def _describe(name: str, kind: type[Tool], spec: RoomSpec) -> types.Tool:
    definitions = msgspec.json.schema(kind)["$defs"]
    schema = definitions.pop(kind.__name__)
    if "Seed" in definitions:  # written in place, since some clients follow no $ref
        schema["properties"]["seed"] = definitions["Seed"]
    text = " ".join(schema.pop("description").split())
    return types.Tool(
        name=name,
        description=text.format(language="JavaScript" if spec.wall == "isolate" else "Python"),
        input_schema=schema,
        annotations=types.ToolAnnotations(
            read_only_hint=kind in (ReadFile, ListFiles), open_world_hint=bool(spec.network)
        ),
    )


def mcp_server(
    spec: RoomSpec, workbench_of: Callable[[ServerRequestContext[Any]], Workbench]
) -> Server[Any]:
    kinds: list[type[Tool]] = [RunCode, RunCommand, ReadFile, WriteFile, ListFiles, RunSql, Reset]
    tools = {table.name_of(k): k for k in kinds if not (k is RunCommand and spec.wall == "isolate")}
    listed = [_describe(name, kind, spec) for name, kind in tools.items()]

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            if params.name not in tools:
                raise NotFoundError("There is no such tool.", suggestion(params.name[:80], tools))
            found = await wire.convert(params.arguments or {}, tools[params.name]).use(
                workbench_of(context)
            )
        except (SandroomError, UnicodeError) as error:
            return types.CallToolResult(content=[_text(str(error))], is_error=True)
        if isinstance(found, types.CallToolResult):
            return found
        return types.CallToolResult(content=[_text(found)] if isinstance(found, str) else found)

    doors = {name: value for name, value in spec.doors().items() if name != "mounts"}
    doors |= {"mounts": [mount.target for mount in spec.mounts]} if spec.mounts else {}
    return Server(
        "sandroom",
        version=version("sandroom"),
        instructions="A disposable sandbox. It has no network and none of the user's files, "
        f"but for what the operator has set up, which you cannot change: {json.dumps(doors)}",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
