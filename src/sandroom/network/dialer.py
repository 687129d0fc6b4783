"""Opens connections for a room: directly to a checked address, or through the host's own proxy."""

import asyncio
import base64
import ipaddress
import itertools
import socket
import ssl
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from sandroom.api.rules import HOST_LOOPBACK
from sandroom.linux.sockets import AsyncSocket
from sandroom.network import http1
from sandroom.network.http1 import Headers
from sandroom.network.policy import Address, Destination, Policy, Refusal, without_dns64
from sandroom.network.trust import TrustStore

_TIMEOUT = 30
_HEAD_START = 0.1  # of an address over the next one: the least that RFC 8305 recommends
_LOOPBACK = [ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1")]
_MAX_LOOKUPS = 2  # they take threads that every room shares


class Route(NamedTuple):
    """An open connection that leads to a destination."""

    sock: AsyncSocket
    proxy_headers: Headers | None  # if set, requests go to a proxy, in absolute form


@contextmanager
def _closing_on_error(sock: AsyncSocket | socket.socket) -> Iterator[None]:
    try:
        yield
    except BaseException:
        sock.close()
        raise


class Dialer:
    """Resolves names, checks their addresses and connects.

    Tests replace `resolve`, `is_own` and `connect`, so that nothing leaves the machine.
    """

    def __init__(self, trust: TrustStore) -> None:
        self._trust = trust
        self._proxies = urllib.request.getproxies_environment()
        self._lookups = asyncio.Semaphore(_MAX_LOOKUPS)

    async def resolve(self, host: str) -> list[Address]:
        async with self._lookups:
            found = await asyncio.get_running_loop().getaddrinfo(
                host, None, type=socket.SOCK_STREAM
            )
        return list(dict.fromkeys(ipaddress.ip_address(entry[4][0]) for entry in found))

    def is_own(self, address: Address) -> bool:
        """Whether the address is this host's. It asks the routing table, and sends nothing."""
        try:
            with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
                probe.connect((str(address), 9))
                return ipaddress.ip_address(probe.getsockname()[0]) == address
        except OSError:
            return False  # no route at all

    async def connect(self, address: Address, port: int) -> AsyncSocket:
        connection = socket.socket(_family(address), socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        with _closing_on_error(connection):
            connection.setblocking(False)
            await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
            return AsyncSocket(connection)

    async def open(
        self, policy: Policy, to: Destination, *, tls: bool, tunnel: bool = False
    ) -> Route:
        """Connects to `to`, whose name the policy must have allowed already, or raises Refusal."""
        try:
            async with asyncio.timeout(_TIMEOUT):
                route = await self._route(policy, to, tls or tunnel)
                if tls:
                    with _closing_on_error(route.sock):
                        await route.sock.start_tls(self._trust.context, to.host)
                return route
        except ssl.SSLCertVerificationError as error:
            reason = f"The certificate of {to} is not trusted: {error.verify_message}."
        except (OSError, http1.Malformed) as error:
            reason = f"{to} cannot be reached: {getattr(error, 'strerror', None) or 'no answer'}."
        raise Refusal(reason, status=502)

    async def _route(self, policy: Policy, to: Destination, tunnel: bool) -> Route:
        if to.host == HOST_LOOPBACK:
            return Route(await self.connect_to_first(_LOOPBACK, to.port), None)
        proxy = self.proxy_for(to, tunnel)
        addresses = await self.checked_addresses(policy, to, has_proxy=bool(proxy))
        if proxy:
            return await self._through_proxy(proxy, to, tunnel)
        return Route(await self.connect_to_first(addresses, to.port), None)

    async def checked_addresses(
        self, policy: Policy, to: Destination, *, has_proxy: bool
    ) -> list[Address]:
        """Looks a name up, and raises Refusal unless the policy allows all of its addresses."""
        try:
            addresses = without_dns64(await self.resolve(to.host))
        except socket.gaierror:
            if not has_proxy:
                raise
            addresses = []  # behind a proxy, outside names often do not resolve
        for address in addresses:
            policy.check_address(to, address, self.is_own)
        return addresses

    async def connect_to_first(self, addresses: list[Address], port: int) -> AsyncSocket:
        """Races the addresses, as in Happy Eyeballs, so that a dead one costs only a moment."""
        if len(addresses) == 1:
            return await self.connect(addresses[0], port)
        waiting = _alternating(addresses)
        attempts: list[asyncio.Task[AsyncSocket]] = []
        try:
            while waiting or not all(attempt.done() for attempt in attempts):
                if waiting:
                    attempts.append(asyncio.create_task(self.connect(waiting.pop(0), port)))
                await asyncio.wait(
                    [attempt for attempt in attempts if not attempt.done()],
                    timeout=_HEAD_START if waiting else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for attempt in attempts:
                    if attempt.done() and not attempt.exception():
                        attempts.remove(attempt)
                        return attempt.result()
            return attempts[0].result()  # which raises its error
        finally:
            for attempt in attempts:
                attempt.cancel()
                attempt.add_done_callback(_close_loser)

    def proxy_for(self, to: Destination, tunnel: bool) -> str | None:
        bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        if to.is_host_loopback or bypass(str(to), self._proxies):
            return None
        return self._proxies.get("https" if tunnel else "http") or self._proxies.get("all")

    async def _through_proxy(self, proxy: str, to: Destination, tunnel: bool) -> Route:
        url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if url.scheme != "http" or not url.hostname:
            raise Refusal("The host's proxy is not an http:// one.", status=502)
        headers: Headers = []
        if url.username:
            login = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
            headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(login)))
        sock = await self.connect_to_first(await self.resolve(url.hostname), url.port or 80)
        if not tunnel:
            return Route(sock, headers)
        with _closing_on_error(sock):
            headers.append((b"Host", str(to).encode()))
            await sock.send(http1.write_head(f"CONNECT {to} HTTP/1.1".encode(), headers))
            head = bytearray()  # read a byte at a time: what follows it is the tunnel's
            while not (answer := http1.take_response(head, "CONNECT")) and (
                byte := await sock.receive(1)
            ):
                head += byte
            if not answer or answer.status // 100 != 2:
                raise Refusal(f"The host's proxy refused {to}.", status=502)
        return Route(sock, None)


def _alternating(addresses: list[Address]) -> list[Address]:
    """Takes the two IP versions in turn, beginning with that of the first address."""
    first = [address for address in addresses if address.version == addresses[0].version]
    other = [address for address in addresses if address.version != addresses[0].version]
    return [address for pair in itertools.zip_longest(first, other) for address in pair if address]


def _close_loser(attempt: "asyncio.Task[AsyncSocket]") -> None:
    if not (attempt.cancelled() or attempt.exception()):
        attempt.result().close()


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET6 if address.version == 6 else socket.AF_INET
