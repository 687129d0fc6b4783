"""The deadline for a request's head."""

import asyncio
import socket
import ssl
from contextlib import asynccontextmanager
from unittest import mock

import trustme

from sandroom.server.http import listener


@asynccontextmanager
async def connection_to(app):
    ours, theirs = socket.socketpair()
    (served := listener.Listener()).prepare(app)
    await served.adopt(theirs)
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        yield reader, writer
    finally:
        writer.close()
        await served.close()


def test_a_connection_that_sends_no_head_is_cut(monkeypatch):
    monkeypatch.setattr(listener, "_HEAD_TIMEOUT", 0.01)

    async def main():
        async with connection_to(None) as (reader, _):
            return await reader.read()

    assert asyncio.run(main()) == b""


def test_a_long_request_is_not_cut_but_the_silence_after_it_is():
    transport, deadlines = mock.Mock(), []

    async def app(scope, receive, send):
        deadlines.append(scope["state"][listener._DEADLINE])
        for _ in range(3):
            deadlines[0].check(transport)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def main():
        async with connection_to(app) as (reader, writer):
            writer.write(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
            assert b" 204 " in await reader.readline() and not transport.abort.called
        deadlines[0].check(transport)
        assert transport.abort.called

    asyncio.run(main())


def test_it_closes_though_a_tls_connection_is_closing_already():
    authority = trustme.CA()
    ours, theirs = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    authority.configure_trust(theirs)

    async def main():
        served, bound = listener.Listener(), listener.bind("127.0.0.1", 0)
        await served.start(None, bound, ours)
        plain = socket.create_connection(bound.getsockname())
        with await asyncio.to_thread(theirs.wrap_socket, plain, server_hostname="127.0.0.1"):
            while not served.has_connections:
                await asyncio.sleep(0.01)
            (connection,) = served._state.connections
            connection.transport.close()
            connection.transport.close()
            await served.close()
            assert bound.fileno() == -1

    asyncio.run(main())
