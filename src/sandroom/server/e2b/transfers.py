"""Uploads and downloads of files' contents, a chunk at a time."""

import posixpath
import zlib
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request
from starlette.responses import Response

from sandroom.api.errors import InvalidRequestError, TooLargeError
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.base import Operation
from sandroom.api.transfers import Call, Download, Upload
from sandroom.server.e2b.entries import METADATA_PREFIX, metadata_of
from sandroom.server.e2b.files import path_fields
from sandroom.server.e2b.sandbox import AuthorizedSandbox, unsupported
from sandroom.server.http.replies import file_reply, json_reply, read_up_to

_CHUNK = 2 << 20
_MAX_FILES = 10_000
_MAX_HEAD = 16 << 10
Piece = str | bytes  # the name that starts a file, or some of its contents


def _rechecking(sandbox: AuthorizedSandbox) -> Call:
    """A long transfer must not outlast its key, or wake a sandbox that has been paused."""

    async def call(op: Operation[Any]) -> Any:
        if isinstance(op, ops.FilePart) and op.transfer:
            await sandbox.check_again()
        return await sandbox.call(op)

    return call


async def download(sandbox: AuthorizedSandbox, request: Request) -> Response:
    at = path_fields(sandbox, request, request.query_params.get("path", ""))
    return await file_reply(Download(_rechecking(sandbox), ops.ReadFile(**at, length=_CHUNK)))


async def _body(request: Request) -> AsyncIterator[bytes]:
    encoding, more = request.headers.get("content-encoding", "identity").lower(), True
    if encoding not in ("identity", "gzip"):
        raise unsupported(f"the encoding {encoding!r:.40}")
    inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
    while more:
        data, more = await read_up_to(request, _CHUNK)
        if encoding == "identity":
            yield data
            continue
        while piece := inflater.decompress(data, _CHUNK):
            yield piece
            data = inflater.unconsumed_tail
        if inflater.unused_data or not (more or inflater.eof):
            raise zlib.error("it is not one whole gzip stream")


class _Form:
    """Parses multipart/form-data as it arrives, into file names and chunks of their contents."""

    def __init__(self, boundary: bytes) -> None:
        self.pieces: list[Piece] = []
        self.ended = False
        self._head = bytearray()
        callbacks: Any = {
            "on_header_field": self._on_head,
            "on_header_value": self._on_head,
            "on_header_end": lambda: self._head.append(0),
            "on_headers_finished": self._on_file,
            "on_part_data": lambda data, start, end: self.pieces.append(bytes(data[start:end])),
            "on_end": lambda: setattr(self, "ended", True),
        }
        self.parser = MultipartParser(boundary, callbacks)

    def _on_head(self, data: bytes, start: int, end: int) -> None:
        self._head += data[start:end]
        if len(self._head) > _MAX_HEAD:
            raise TooLargeError("A part's headers are too long.", "Use a shorter path.")

    def _on_file(self) -> None:
        lines, self._head = self._head.split(b"\0"), bytearray()
        line = next((h for h in lines if h.lower().startswith(b"content-disposition")), b"")
        name = parse_options_header(bytes(line))[1].get(b"filename", b"")
        self.pieces.append(name.decode(errors="surrogateescape").replace("%22", '"'))


async def _pieces(request: Request) -> AsyncIterator[Piece]:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data":
        yield ""
        async for chunk in _body(request):
            yield chunk
        return
    form = _Form(options.get(b"boundary", b""))
    async for chunk in _body(request):
        form.parser.write(chunk)
        pieces, form.pieces = form.pieces, []
        for piece in pieces:
            yield piece
    if not form.ended:
        raise FormParserError("it is cut short")


async def upload(sandbox: AuthorizedSandbox, request: Request) -> Response:
    """Each file is written once all of it has arrived, with only the request's metadata."""
    metadata = metadata_of(request)
    attributes = "".join(f"{name}={value}\n" for name, value in metadata.items())
    paths: list[str] = []
    current: Upload | None = None
    unwritten = bytearray()

    def take() -> bytes:
        data = bytes(unwritten)
        unwritten.clear()
        return data

    try:
        async with AsyncExitStack() as uploads:
            async for piece in _pieces(request):
                if isinstance(piece, bytes):
                    unwritten += piece
                    if current and len(unwritten) >= _CHUNK:
                        await current.write(take())
                    continue
                if current:
                    await current.finish(take())
                if not (path := request.query_params.get("path") or piece):
                    raise InvalidRequestError("A file has no path.")
                if len(paths) >= _MAX_FILES:
                    raise TooLargeError(f"A request takes {_MAX_FILES} files.", "Send several.")
                op = ops.WriteFile(
                    **path_fields(sandbox, request, path),
                    data=b"",
                    attribute_prefix=METADATA_PREFIX,
                    attributes=attributes,
                )
                current = await uploads.enter_async_context(Upload(_rechecking(sandbox), op))
                paths.append(op.path)
            if current:
                await current.finish(take())
    except (FormParserError, zlib.error) as error:
        raise InvalidRequestError(f"The upload is malformed: {error}.") from None
    common = {"type": "file", "metadata": metadata} if metadata else {"type": "file"}
    return json_reply([{"name": posixpath.basename(p), "path": p, **common} for p in paths])


ROUTES = {"GET /files": download, "POST /files": upload}
