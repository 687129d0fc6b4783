"""The tools of an MCP server as host functions."""

import asyncio
import keyword
import os
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any

import httpx2
from mcp import Client, ClientSession, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import CallToolResult, PaginatedRequestParams, TextContent, Tool

from sandroom.api import inputs
from sandroom.api.calls import BadArguments
from sandroom.api.diagnostics import logger
from sandroom.api.errors import FunctionError, InvalidRequestError, SandroomError, suggestion
from sandroom.api.specs import Function, check_function_name, checked
from sandroom.network.trust import system_context
from sandroom.network.upstream_adapter import http_proxy_for
from sandroom.sdk.functions import shared_loop

_MAX_TOOLS = 10_000  # a server's pages may never end
_OpenClient = Client | ClientSession


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]+", "_", text).lstrip("_")
    if not name[:1].isalpha():
        return f"tool_{name}"
    is_reserved = keyword.iskeyword(name) or name in ("then", "Error")  # which `host` itself has
    return f"{name}_" if is_reserved else name


def function_names(tools: Collection[str]) -> dict[str, str]:
    """Gives each tool a name that code can write. One that has such a name keeps it."""
    wanted = {tool: ".".join(map(_identifier, tool.split("."))) for tool in tools}
    names = {tool: name for tool, name in wanted.items() if tool == name}
    taken = set(names)
    for tool in sorted(wanted.keys() - names.keys()):
        name, count = wanted[tool], 1
        while name in taken:
            count += 1
            name = f"{wanted[tool]}_{count}"
        names[tool] = name
        taken.add(name)
    return names


def _value_of(result: CallToolResult) -> Any:
    texts = [block.text for block in result.content if isinstance(block, TextContent)]
    if result.is_error:
        raise FunctionError("\n".join(texts)[:10_000] or "The tool failed.")
    if result.structured_content is not None:
        return result.structured_content
    if len(texts) == len(result.content):
        return "\n".join(texts)
    return [
        each.model_dump(mode="json", by_alias=True, exclude_none=True) for each in result.content
    ]


async def _list_tools(client: _OpenClient) -> dict[str, Tool]:
    session = client.session if isinstance(client, Client) else client
    tools: dict[str, Tool] = {}
    cursor = None
    for _ in range(_MAX_TOOLS):
        page = await session.list_tools(params=PaginatedRequestParams(cursor=cursor))
        tools |= {tool.name: tool for tool in page.tools}
        if len(tools) > _MAX_TOOLS:
            break
        if not (cursor := page.next_cursor):
            return tools
    raise SandroomError(f"The MCP server lists over {_MAX_TOOLS:,} tools.")


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class McpTools:
    """Turns the tools of an MCP server into host functions.

    Use it in a `with` or `async with` block, which gives a dict to pass as `functions=` to a `Room`
    or an `Isolate`.

    Args:
        server: A command as a list, a URL, or an open `mcp.Client` or `ClientSession`. A command
            runs on the host, outside any room, until the block ends. An open client needs `async
            with`, and is left open.
        prefix: A name to put the tools under, so that code calls `host.PREFIX.TOOL(...)`.
        only: The tools to grant, by the server's names for them. The default is all.
        approval: The tools whose calls need approval, by the server's names, or `True` for all.
        timeout: The seconds that the server may take to start, and to answer each call.
        env, cwd: Environment variables and a working folder for a command.
        headers: HTTP headers to send to a URL.
    """

    def __init__(
        self,
        server: "str | Sequence[str | os.PathLike[str]] | Client | ClientSession",
        *,
        prefix: str | None = None,
        only: Collection[str] | None = None,
        approval: Collection[str] | bool = False,
        timeout: float = 60,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        is_url = isinstance(server, str) and server.lower().startswith(("http://", "https://"))
        is_command = isinstance(server, list | tuple) and len(server) > 0
        if not (is_url or is_command or isinstance(server, _OpenClient)):
            raise InvalidRequestError(
                "McpTools takes a command as a list, an HTTP URL, or an open client.",
                'Try McpTools(["python", "server.py"]).',
            )
        if (headers and not is_url) or ((env or cwd) and not is_command):
            raise InvalidRequestError("headers is for a URL, and env and cwd are for a command.")
        if prefix is not None:
            check_function_name(checked("prefix", prefix, str))
        self._server: Any = server
        self._prefix = f"{prefix}." if prefix else ""
        self._only = None if only is None else checked("only", only, set[str])
        self._approval = (
            approval if isinstance(approval, bool) else checked("approval", approval, set[str])
        )
        self._timeout = Function(print, timeout=timeout).timeout
        self._env, self._cwd, self._headers = env, cwd, headers
        self._connection: _Connection | None = None

    async def _connect(self, stack: AsyncExitStack) -> _OpenClient:
        if isinstance(self._server, _OpenClient):
            return self._server
        if isinstance(self._server, str):
            timeout = httpx2.Timeout(self._timeout, read=None)  # each call has its own deadline
            through = httpx2.AsyncHTTPTransport(
                system_context(), proxy=http_proxy_for(self._server)
            )
            http = httpx2.AsyncClient(headers=self._headers, timeout=timeout, transport=through)
            transport = streamable_http_client(
                self._server, http_client=await stack.enter_async_context(http)
            )
        else:
            program, *words = map(os.fspath, self._server)
            env, cwd = dict(self._env or {}), os.fspath(self._cwd) if self._cwd else None
            command = StdioServerParameters(command=program, args=words, env=env, cwd=cwd)
            # The process's own stderr, since a notebook's `sys.stderr` has no descriptor.
            transport = stdio_client(command, stack.enter_context(open(2, "w", closefd=False)))  # noqa: SIM115
        return await stack.enter_async_context(Client(transport))

    def _functions(self, connection: "_Connection", tools: dict[str, Tool]) -> dict[str, Function]:
        marked = set(tools) if self._approval is True else self._approval or set()
        # A misspelt name must not leave a tool without the approval that it was meant to have.
        for name in sorted({*(self._only or ()), *marked} - tools.keys()):
            raise InvalidRequestError(
                f"The MCP server has no tool {name!r}.", suggestion(name, tools)
            )
        names = function_names(tools)
        functions = {}
        for name, tool in tools.items():
            if self._only is not None and name not in self._only:
                continue
            functions[self._prefix + names[name]] = Function(
                connection.caller(name),
                timeout=self._timeout,
                approval=name in marked,
                description=tool.description or tool.title or "",
                input_schema=tool.input_schema,
                output_schema=tool.output_schema,
            )
        return functions

    def _open(self, loop: asyncio.AbstractEventLoop) -> "_Connection":
        if self._connection:
            raise InvalidRequestError("These tools are open already.", "Make another McpTools.")
        self._connection = _Connection(loop, self._connect, self._timeout)
        return self._connection

    def _close(self) -> Future[None]:
        connection, self._connection = self._connection, None
        assert connection
        return connection.close()

    def __enter__(self) -> dict[str, Function]:
        if isinstance(self._server, _OpenClient):
            raise InvalidRequestError("An open client needs its event loop.", "Use `async with`.")
        connection = self._open(shared_loop(os.getpid()))
        try:
            return self._functions(connection, connection.tools.result())
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._close().result()

    async def __aenter__(self) -> dict[str, Function]:
        is_callers = isinstance(self._server, _OpenClient)
        connection = self._open(
            asyncio.get_running_loop() if is_callers else shared_loop(os.getpid())
        )
        try:
            return self._functions(connection, await asyncio.wrap_future(connection.tools))
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        await asyncio.wrap_future(self._close())


class _Connection:
    """Holds a client in one task, since the library must close it in the task that opened it."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        connect: Callable[[AsyncExitStack], Awaitable[_OpenClient]],
        timeout: float,
    ) -> None:
        self.tools: Future[dict[str, Tool]] = Future()
        self._ended: Future[None] = Future()
        for future in (self.tools, self._ended):  # so that a cancelled wait cannot cancel them
            future.set_running_or_notify_cancel()
        self._loop = loop
        self._client: _OpenClient | None = None
        self._start: asyncio.Timeout | None = None
        self._is_closing = asyncio.Event()
        self._task = asyncio.run_coroutine_threadsafe(self._hold(connect, timeout), loop)

    async def _hold(
        self, connect: Callable[[AsyncExitStack], Awaitable[_OpenClient]], timeout: float
    ) -> None:
        problem = "it was closed"
        try:
            async with asyncio.timeout(0 if self._is_closing.is_set() else timeout) as self._start:
                async with AsyncExitStack() as stack:
                    self._client = await connect(stack)
                    tools = await _list_tools(self._client)
                    self._start.reschedule(None)
                    self.tools.set_result(tools)
                    await self._is_closing.wait()
        except TimeoutError:
            problem = f"it did not answer within {timeout:g} s"
        except Exception as error:
            problem = f"{type(_cause(error)).__name__}: {_cause(error)}"
            logger.info("The connection to an MCP server failed", exc_info=error)
        finally:
            self._client = None
            if not self.tools.done():
                message = f"The MCP server's tools cannot be listed: {problem}."
                self.tools.set_exception(SandroomError(message, "Check its command or URL."))
            self._ended.set_result(None)

    def close(self) -> Future[None]:
        """Starts to close it. The future is done once a server's process has ended."""

        def stop() -> None:
            self._is_closing.set()
            if self._start and not (self.tools.done() or self._start.expired()):
                self._start.reschedule(self._loop.time())

        self._loop.call_soon_threadsafe(stop)
        return self._ended

    async def _call(self, tool: str, arguments: dict[str, Any]) -> Any:
        if not self._client or self._is_closing.is_set():
            raise FunctionError("The connection to the MCP server is closed.")
        try:
            return _value_of(await self._client.call_tool(tool, arguments))
        except MCPError as error:
            raise FunctionError(str(error)[:10_000]) from None

    def caller(self, tool: str) -> Callable[..., Awaitable[Any]]:
        """Makes a tool's function, which can be called on any event loop."""

        async def call(**arguments):  # type: ignore[no-untyped-def]  # the server's schema has the types
            try:
                data = inputs.as_json(arguments)
            except TypeError as error:
                raise BadArguments(f"the arguments must be JSON, but {error}") from None
            work = asyncio.run_coroutine_threadsafe(self._call(tool, data), self._loop)
            return await asyncio.wrap_future(work)

        return call
