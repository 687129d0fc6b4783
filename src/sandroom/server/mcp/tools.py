"""The tools that a model gets. None takes an argument that could open a door."""

import base64
import codecs
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal

import mcp_types as types
import msgspec
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from sandroom.api import wire
from sandroom.api.databases import ColumnType, DatabaseError, DateOrder, DecimalMark, SeedFormat
from sandroom.api.declarations import describe
from sandroom.api.errors import (
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    SandroomError,
    suggestion,
)
from sandroom.api.json_encoder import PIECE, decoded
from sandroom.api.operations import databases as sql_ops
from sandroom.api.operations import rooms as ops
from sandroom.api.operations import table
from sandroom.api.operations.contexts import ExecInShell
from sandroom.api.results import Cell, CellEvent, describe_denials
from sandroom.api.slices import in_slices, list_in_slices
from sandroom.api.specs import RoomSpec
from sandroom.server.mcp import sql_files
from sandroom.server.mcp.excerpts import MAX_TEXT, Excerpt
from sandroom.server.mcp.workbench import Workbench, wall_of

Content = list[Any]
Path = Annotated[str, Meta(description="A relative one starts at /workspace.")]
Timeout = Annotated[float, Meta(gt=0, description="In seconds. It can only shorten the limit.")]
_MAX_IMAGE = 4 << 20
_MAX_IMAGES = 8
_VARIABLES_LOST = "[the interpreter restarted: variables are gone]"
_SHELL_LOST = "[the shell restarted: its folder, variables and functions are reset]"
_SEED_CHUNK = 2 << 20
_NO_SUCH_TABLE, _NO_SUCH_FILE = "42P01", "58P01"
_SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}


_LANGUAGE_NAMES = {"python": "Python", "javascript": "JavaScript"}
_HOST_IN_NODE = (
    "\nJavaScript has the same `host`. There, await each call, and pass keyword arguments as one "
    "last object. Dates, decimals and UUIDs are text."
)
_LANGUAGE_CHOICES = {  # by the wall's own language
    "python": {
        "type": "string",
        "enum": ["python", "javascript", "typescript", "r"],
        "description": "Python by default. JavaScript and TypeScript share variables, and run on "
        "Node, with top-level await and import. Node and R work where the sandbox has them.",
    },
    "javascript": {"type": "string", "enum": ["javascript", "typescript"]},
}


def _content(text: str) -> types.TextContent:
    return types.TextContent(text=text.encode(errors="backslashreplace").decode())


def _text(text: str) -> types.TextContent:
    excerpt = Excerpt()
    excerpt.add(text)
    return _content(excerpt.shown())


def _image(data: bytes) -> Content:
    kinds = [kind for start, kind in _SIGNATURES.items() if data.startswith(start)]
    return [types.ImageContent(data=base64.b64encode(data).decode(), mime_type=k) for k in kinds]


def _picture(bundle: dict[str, Any]) -> Content:
    for mime in _SIGNATURES.values():
        with suppress(ValueError):
            data = base64.b64decode(bundle.get(mime, "")[: 2 * _MAX_IMAGE])
            if len(data) <= _MAX_IMAGE and (image := _image(data)):
                return image
    return []


def _as_text(bundle: dict[str, Any]) -> str:
    """Gives the form that tells a model most. An object's default repr tells it nothing."""
    plain = bundle.get("text/plain", "")
    if plain and not (plain.startswith("<") and plain.endswith(">")):
        return str(plain)
    for mime in ("text/markdown", "text/latex", "application/json", "text/html"):
        if form := bundle.get(mime):
            return form if isinstance(form, str) else json.dumps(form, ensure_ascii=False)
    others = ", ".join(mime for mime in bundle if mime != "text/plain")
    return f"{plain} [an output of type {others}, not shown]".strip() if others else str(plain)


def _in_short_spans(cell: Cell) -> Iterator[CellEvent]:
    """Yields a cell's events, with a long text as several."""
    printed = {"stdout": cell.stdout_bytes, "stderr": cell.stderr_bytes}
    order = cell.order
    if order is None:
        yield from (CellEvent("stdout", text) for text in decoded(cell.stdout_bytes))
        yield from (CellEvent("stderr", text) for text in decoded(cell.stderr_bytes))
        yield from replace(cell, stdout_bytes=b"", stderr_bytes=b"").events
        return
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in printed}
    for span in order:
        if (data := printed.get(span.type)) is None:
            yield from replace(cell, order=[span]).events
            continue
        for start in range(span.start, span.end, PIECE):
            end = min(start + PIECE, span.end)
            yield CellEvent(
                span.type, decoders[span.type].decode(data[start:end], end == len(data))
            )


class _Transcript:
    """What a model is shown of a result: texts, with an image between each two."""

    def __init__(self) -> None:
        self.images: Content = []
        self.texts = [Excerpt()]
        self._ends_line = False  # a newline is held back, since a text does not end in one

    def _extend(self, text: str) -> None:
        self.texts[-1].add("\n" * self._ends_line + text.removesuffix("\n"))
        self._ends_line = text.endswith("\n")

    def add_line(self, text: str) -> None:
        if text:
            self._ends_line |= bool(self.texts[-1].length)
            self._extend(text)

    async def add_events(self, events: Iterable[CellEvent]) -> None:
        stream, is_open = "stdout", False
        async for (event,) in in_slices(events, 1):
            if event.type not in ("stdout", "stderr"):
                is_open = False
                self._add_display(event.data)
            elif event.text and event.type == stream and is_open:
                self._extend(event.text)
            elif event.text:
                self.add_line(
                    event.text if event.type == stream else f"[{event.type}]\n{event.text}"
                )
                stream, is_open = event.type, True

    def _add_display(self, bundle: dict[str, Any]) -> None:
        if len(self.images) < _MAX_IMAGES and (image := _picture(bundle)):
            self.images += image
            self.texts.append(Excerpt())
            self._ends_line = False
        else:
            self.add_line(_as_text(bundle))


async def _report(result: Cell, if_lost: str = _VARIABLES_LOST) -> types.CallToolResult:
    """Renders a command's or a cell's result for a model, with each image in its place."""
    shown = _Transcript()
    await shown.add_events(_in_short_spans(result))
    if result.error:
        shown.add_line(result.error.traceback or result.error.message)
    if result.state_lost:
        shown.add_line(if_lost)
    if result.background:
        shown.add_line("[from threads or processes of earlier cells]")
        await shown.add_events(result.background)
    if result.denials:
        shown.add_line(f"[network denied]\n{describe_denials(result.denials)}")
    if result.stopped_by == "host_memory":
        shown.add_line("[stopped by host_memory: the host ran out, not the room. Try again.]")
    elif result.stopped_by:
        shown.add_line(f"[stopped by {result.stopped_by}]")
    if result.exit_code:
        shown.add_line(f"[exit code {result.exit_code}]")
    if result.truncated:
        shown.add_line("[output was cut]")
    texts, images = shown.texts, shown.images
    if not texts[0].length:  # clients expect text first
        texts[0].add("[image]" if images else "[no output]")
    lengths = [text.length for text in texts if text.length]
    share = MAX_TEXT if sum(lengths) <= MAX_TEXT else MAX_TEXT // len(lengths)
    content: Content = []
    for number, text in enumerate(texts):
        content += [_content(text.shown(share))] if text.length else []
        content += images[number : number + 1]
    return types.CallToolResult(content=content, is_error=not result.ok)


class Tool(Struct, forbid_unknown_fields=True):
    """Its fields are the arguments, and its `use` gives a result, content or text."""

    is_read_only: ClassVar[bool] = False
    needs_programs: ClassVar[bool] = False  # it is offered only on a wall that runs them


class RunCode(Tool):
    """Run {language} in a sandbox. Variables and files last between calls. You get what it prints,
    the value of its last expression, and any figure or picture that it shows as an image."""

    code: str
    language: str | None = None  # `_describe` lists the wall's choices
    inputs: Annotated[dict[str, Any], Meta(description="Each becomes a variable.")] = {}
    timeout: Timeout | None = None

    async def use(self, workbench: Workbench) -> types.CallToolResult:
        return await _report(await workbench.in_room(ops.RunCell, **asdict(self)))


class RunCommand(Tool):
    """Run a bash command in the sandbox. All calls share one shell, which starts in /workspace
    and keeps its folder, variables, functions and background jobs."""

    needs_programs = True
    command: str
    stdin: str = ""
    timeout: Timeout | None = None

    async def use(self, workbench: Workbench) -> types.CallToolResult:
        fields = {"command": self.command, "stdin": self.stdin.encode(), "timeout": self.timeout}
        return await _report(await workbench.in_room(ExecInShell, **fields), _SHELL_LOST)


class ReadFile(Tool):
    """Read a text file of the sandbox, 30,000 bytes at a time, or look at a PNG, JPEG or GIF."""

    is_read_only = True
    path: Path
    offset: Annotated[int, Meta(ge=0, description="In bytes.")] = 0

    async def use(self, workbench: Workbench) -> Content | str:
        data = await workbench.in_room(
            ops.ReadFile, path=self.path, offset=self.offset, length=_MAX_IMAGE
        )
        if image := _image(data):
            return image if len(data) < _MAX_IMAGE else "The image is over 4 MiB. Shrink it first."
        content = [_text(data[:MAX_TEXT].decode(errors="replace"))]
        if len(data) > MAX_TEXT:
            content.append(_text(f"[there is more, from offset {self.offset + MAX_TEXT}]"))
        return content


class WriteFile(Tool):
    """Write a text file in the sandbox, replacing it and making its folders."""

    path: Path
    content: str

    async def use(self, workbench: Workbench) -> str:
        data = self.content.encode()
        await workbench.in_room(ops.WriteFile, path=self.path, data=data)
        return f"Wrote {len(data):,} bytes."


class ListFiles(Tool):
    """List a folder of the sandbox, with each entry's type and size in bytes."""

    is_read_only = True
    path: Path = "."
    recursive: bool = False

    async def use(self, workbench: Workbench) -> str:
        files = await workbench.in_room(ops.ListFiles, path=self.path, recursive=self.recursive)
        lines = await list_in_slices(f"{f.type}\t{f.size}\t{f.name}" for f in files)
        return "\n".join(lines) or "[empty]"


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
    """Run SQL in a scratch database, which starts empty and lasts between calls. `FROM 'a.csv'`
    reads a CSV or Parquet file of the sandbox as it is now. To keep and change its rows, or to say
    how it is read, load it with `seed`. You get the last statement's first 200 rows, as JSON."""

    sql: str
    engine: Literal["sqlite", "postgres", "duckdb"] = "sqlite"
    params: Annotated[list[Any], Meta(description="For ? placeholders, or $1 in postgres.")] = []
    seed: Seed | None = None

    async def _query(self, workbench: Workbench, sql: str, params: list[Any] | None = None) -> Any:
        query = sql_ops.QueryDatabase(database="", sql=sql, params=params or [], max_rows=200)
        return await workbench.in_database(self.engine, query)

    async def _file_named(self, workbench: Workbench, written: str) -> str | None:
        """Gives the file in /workspace that a name stands for, if no table has that name."""
        try:
            await self._query(workbench, f"SELECT 1 FROM {written} LIMIT 0")
        except DatabaseError as error:
            if error.sqlstate == _NO_SUCH_TABLE:
                with suppress(ForbiddenError):  # the token may have only the scope for databases
                    files = await workbench.in_room(ops.ListFiles, path=".")
                    return sql_files.file_for(written.strip('"'), [file.name for file in files])
        return None

    async def _load_files(self, workbench: Workbench) -> str:
        """Loads each file that the SQL reads anew, and gives the SQL with their tables instead."""
        sources = sql_files.sources(self.sql)
        names = dict.fromkeys(source.text for source in sources if not source.is_path)
        files = {name: await self._file_named(workbench, name) for name in names}
        paths = {s: path for s in sources if (path := s.text if s.is_path else files[s.text])}
        for path in dict.fromkeys(paths.values()):
            name = sql_files.table_for(path)
            await self._query(workbench, f"DROP TABLE IF EXISTS {name}")
            try:
                await Seed(path, table=name).load(workbench, self.engine)
            except (DatabaseError, InvalidRequestError) as error:
                error.hint += f" Options for {path} go in `seed`."
                raise
        return sql_files.rewrite(self.sql, paths)

    async def use(self, workbench: Workbench) -> str:
        async with workbench.querying:
            if self.seed:
                await self.seed.load(workbench, self.engine)
            try:
                page = await self._query(workbench, await self._load_files(workbench), self.params)
            except (DatabaseError, InvalidRequestError) as error:
                if self.seed:
                    error.hint += " The seed was loaded, so leave it out of the next call."
                elif getattr(error, "sqlstate", "") in (_NO_SUCH_TABLE, _NO_SUCH_FILE):
                    error.hint += " To read a file of the sandbox, use FROM 'a.csv', or `seed`."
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
    if "language" in schema["properties"]:
        schema["properties"]["language"] = _LANGUAGE_CHOICES[wall_of(spec).language]
    text = " ".join(schema.pop("description").split())
    text = text.format(language=_LANGUAGE_NAMES[wall_of(spec).language])
    if kind is RunCode and wall_of(spec).runs_programs:
        text += " Python runs as a Jupyter cell does, with magics and ! commands."
    if spec.functions and kind is RunCode:
        declarations = describe(spec.functions, wall_of(spec).language)
        text += f" The code can call these host functions:\n\n{declarations}"
        if wall_of(spec).runs_programs:
            text += _HOST_IN_NODE
    elif spec.functions and kind is RunCommand:
        text += " `host NAME VALUE KEY=VALUE` calls a host function that run_code declares."
    return types.Tool(
        name=name,
        description=text,
        input_schema=schema,
        annotations=types.ToolAnnotations(
            read_only_hint=kind.is_read_only, open_world_hint=bool(spec.network)
        ),
    )


def mcp_server(
    spec: RoomSpec, workbench_of: Callable[[ServerRequestContext[Any]], Workbench]
) -> Server[Any]:
    """Makes an MCP server for rooms of this spec. `workbench_of` finds a request's workbench."""
    kinds: list[type[Tool]] = [RunCode, RunCommand, ReadFile, WriteFile, ListFiles, RunSql, Reset]
    if not wall_of(spec).runs_programs:
        kinds = [kind for kind in kinds if not kind.needs_programs]
    tools = {table.name_of(kind): kind for kind in kinds}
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
    if spec.mounts:  # a model is not told the host's paths
        doors["mounts"] = [mount.target for mount in spec.mounts]
    return Server(
        "sandroom",
        version=version("sandroom"),
        instructions="A disposable sandbox. It has no network and none of the user's files, "
        f"but for what the operator has set up, which you cannot change: {json.dumps(doors)}",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
