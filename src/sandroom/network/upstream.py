"""Connects through one of the host's proxies: HTTP, HTTPS or SOCKS.

The result is a plain socket whatever the kind, so that a caller can start TLS on it.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from sandroom.api.rules import join_authority
from sandroom.linux.sockets import AsyncSocket
from sandroom.network import http1
from sandroom.network.proxy_settings import Proxy, ProxyError

# Gives the context that verifies an https:// proxy. Making one is slow, and few proxies need it.
GetContext = Callable[[], ssl.SSLContext]
_decrypting: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


@contextmanager
def closing_on_error(sock: AsyncSocket | socket.socket) -> Iterator[None]:
    try:
        yield
    except BaseException:
        sock.close()
        raise


async def _dial(proxy: Proxy) -> socket.socket:
    loop, failure = asyncio.get_running_loop(), OSError()
    found = await loop.getaddrinfo(proxy.host, proxy.port, type=socket.SOCK_STREAM)
    for family, *_, address in found:
        try:
            with closing_on_error(sock := socket.socket(family)):
                sock.setblocking(False)
                await loop.sock_connect(sock, address)
                return sock
        except OSError as error:
            failure = error
    raise failure


async def _copy(source: AsyncSocket, sink: AsyncSocket) -> None:
    with suppress(OSError):
        await source.copy_to(sink, lambda _: None)
    sink.end_sending()


async def _decrypt(plain: AsyncSocket, encrypted: AsyncSocket) -> None:
    """Relays both ways, until the proxy has ended or the caller has closed its socket."""
    with closing(plain), closing(encrypted), suppress(OSError):
        answers = asyncio.create_task(_copy(encrypted, plain))
        try:
            await _copy(plain, encrypted)
            while not answers.done():
                plain.socket.send(b"")  # this fails unless the caller has only ended its sending
                await asyncio.wait([answers], timeout=1)
        finally:
            answers.cancel()
            await asyncio.wait([answers])


async def connect_to_proxy(proxy: Proxy, get_context: GetContext) -> socket.socket:
    """Gives a socket on which to speak HTTP to the proxy."""
    try:
        sock = await _dial(proxy)
        if proxy.scheme == "http":
            return sock
        with closing_on_error(encrypted := AsyncSocket(sock)):
            await encrypted.start_tls(get_context(), proxy.host)
            # Python cannot start TLS on a socket that has it already.
            ours, theirs = map(AsyncSocket, socket.socketpair())
    except ssl.SSLCertVerificationError as error:
        raise ProxyError(f"has an untrusted certificate ({error.verify_message})") from None
    except OSError as error:
        raise ProxyError(f"does not answer ({type(error).__name__})") from None
    task = asyncio.create_task(_decrypt(ours, encrypted))
    _decrypting.add(task)
    task.add_done_callback(_decrypting.discard)
    return theirs.socket


async def _request_tunnel(sock: socket.socket, proxy: Proxy, target: bytes) -> None:
    loop, head = asyncio.get_running_loop(), bytearray()
    headers = [(b"Host", target), *proxy.headers]
    await loop.sock_sendall(sock, http1.write_head(b"CONNECT %b HTTP/1.1" % target, headers))
    try:
        while not (answer := http1.take_response(head, "CONNECT")):
            if not (byte := await loop.sock_recv(sock, 1)):  # what follows the head is the tunnel's
                raise ProxyError("hung up")
            head += byte
    except http1.Malformed:
        raise ProxyError("does not speak HTTP") from None
    if answer.status in (401, 407):
        raise ProxyError("refused its login" if proxy.username else "needs a login")
    if answer.status // 100 != 2:
        raise ProxyError(f"refused it, with status {answer.status}")


async def _through_socks(proxy: Proxy, host: str, port: int) -> socket.socket:
    import python_socks
    from python_socks.async_.asyncio import Proxy as SocksProxy

    kinds = python_socks.ProxyType
    kind = kinds.SOCKS4 if proxy.scheme.startswith("socks4") else kinds.SOCKS5
    login = proxy.username or None, proxy.password or None
    try:
        # It must not look a name up itself, since the caller has checked the addresses.
        return await SocksProxy(kind, proxy.host, proxy.port, *login, rdns=True).connect(host, port)
    except python_socks.ProxyError as error:
        raise ProxyError(f"refused it ({error})") from None
    except ValueError:  # its message could quote the login
        raise ProxyError("does not speak SOCKS, or its login is too long or not ASCII") from None
    except (OSError, python_socks.ProxyConnectionError, python_socks.ProxyTimeoutError):
        raise ProxyError("does not answer") from None


async def open_tunnel(proxy: Proxy, host: str, port: int, get_context: GetContext) -> socket.socket:
    """Gives a socket that leads to the host, which is a name or an address."""
    if proxy.is_socks:
        return await _through_socks(proxy, host, port)
    with closing_on_error(sock := await connect_to_proxy(proxy, get_context)):
        await _request_tunnel(
            sock, proxy, join_authority(host.encode("idna").decode(), port).encode()
        )
        return sock


async def open_unchecked(
    proxy: Proxy, host: str, port: int, get_context: GetContext
) -> socket.socket:
    """Like `open_tunnel`, for a server that the user has named: any of its addresses will do."""
    if not proxy.resolves_names:
        with suppress(socket.gaierror):  # the proxy may know it all the same
            found = await asyncio.get_running_loop().getaddrinfo(host, port)
            host = str(min(found, key=lambda entry: entry[0])[4][0])  # IPv4 first
    return await open_tunnel(proxy, host, port, get_context)
