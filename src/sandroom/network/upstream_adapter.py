"""Lets a library that knows only http:// proxies use any of the host's, as boto3 and rattler do.

It is an HTTP proxy on loopback, with a password of its own, that passes each connection on.
"""

import asyncio
import functools
import hmac
import os
import secrets
import socket
import threading
from contextlib import closing

from sandroom.linux.sockets import AsyncSocket, Server, relay
from sandroom.network import http1
from sandroom.network.exchange import BufferedSocket
from sandroom.network.inside import ESTABLISHED
from sandroom.network.policy import Refusal
from sandroom.network.proxy_settings import Proxies, Proxy, ProxyError, proxy_for_url
from sandroom.network.requests import parse_request, target_of
from sandroom.network.trust import system_context
from sandroom.network.upstream import open_unchecked

_MAX_CONNECTIONS = 256
_TIMEOUT = 30


async def _answer(sock: AsyncSocket, status: int, reason: object) -> None:
    start = f"HTTP/1.1 {status} {reason}".encode("ascii", "replace")
    await sock.send(http1.write_head(start, [(b"Content-Length", b"0"), (b"Connection", b"close")]))


async def _serve(own: Proxy, upstream: Proxy, sock: AsyncSocket) -> None:
    client = BufferedSocket(sock)
    try:
        async with asyncio.timeout(_TIMEOUT):
            request = await client.head(http1.take_request)
            login = request.fields.get(b"proxy-authorization", b"")
            if not hmac.compare_digest(login, b"Basic " + own.basic_login):
                return await _answer(sock, 407, "Proxy Authentication Required")
            if not (to := target_of(request)):
                return await _answer(sock, 400, "Bad Request")
            outbound = None if request.method == "CONNECT" else parse_request(request, None)
            server = AsyncSocket(await open_unchecked(upstream, *to, system_context))
    except (ProxyError, Refusal, http1.Malformed) as error:
        return await _answer(sock, 502, error)
    with closing(server):
        if outbound:
            headers = [(b"Host", outbound.origin.authority.encode()), *outbound.headers]
            headers.append((b"Connection", b"close"))  # the next request may be for another host
            start = f"{request.method} {outbound.target} HTTP/1.1".encode()
            await server.send(http1.write_head(start, headers))
        else:
            await sock.send(ESTABLISHED)
        await server.send(bytes(client.unread))
        await relay(sock, server, lambda _: None, lambda _: None)


@functools.cache
def _start(upstream: Proxy, pid: int) -> Proxy:
    """It lasts as long as the process. A forked child lacks the thread, and starts its own."""
    listener = socket.create_server(("127.0.0.1", 0))
    own = Proxy("http", "127.0.0.1", listener.getsockname()[1], "sandroom", secrets.token_hex(16))
    loop = asyncio.SelectorEventLoop()
    loop.call_soon(Server, listener, functools.partial(_serve, own, upstream), _MAX_CONNECTIONS)
    threading.Thread(target=loop.run_forever, name="sandroom-proxy", daemon=True).start()
    return own


def http_proxy_for(url: str, proxies: Proxies | None = None) -> str | None:
    """Gives the http:// proxy, with its login, for a server. It can raise ProxyError."""
    if not (proxy := proxy_for_url(url, proxies)):
        return None
    return (proxy if proxy.scheme == "http" else _start(proxy, os.getpid())).url
