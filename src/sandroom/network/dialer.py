"""Opens connections for a room or a pull: to a checked address, or through the host's proxy."""

import asyncio
import ipaddress
import itertools
import socket
import ssl
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple
from urllib.parse import quote

from sandroom.api.rules import HOST_LOOPBACK
from sandroom.linux.sockets import AsyncSocket
from sandroom.network import http1
from sandroom.network.client_settings import ClientSettings, RegistryHost
from sandroom.network.policy import Address, Destination, Policy, Refusal, without_dns64
from sandroom.network.proxy_settings import Proxies, Proxy, ProxyError, is_loopback
from sandroom.network.requests import Origin, Outbound
from sandroom.network.trust import TrustStore
from sandroom.network.upstream import closing_on_error, connect_to_proxy, open_tunnel

_TIMEOUT = 30
_HEAD_START = 0.1  # of an address over the next one: the least that RFC 8305 recommends
_LOOPBACK = [ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1")]
_MAX_LOOKUPS = 2  # they take threads that every room shares
_MAX_PROVEN = 4096


class Route(NamedTuple):
    """An open connection that leads to a destination."""

    sock: AsyncSocket
    # If it leads to an HTTP proxy that forwards each request: that, and the origin to ask it for.
    forwarder: tuple[Proxy, Origin] | None = None

    def head(self, method: str, request: Outbound) -> bytes:
        proxy, prefix = self.forwarder or (None, "")
        host = (b"Host", request.origin.authority.encode())
        headers = [host, *request.headers, *(proxy.headers if proxy else ())]
        return http1.write_head(f"{method} {prefix}{request.target} HTTP/1.1".encode(), headers)

    @property
    def secrets(self) -> list[bytes]:
        """The proxy's login, which its error pages and its answer to TRACE can quote."""
        login = self.forwarder[0].basic_login.rstrip(b"=") if self.forwarder else b""
        return [login, quote(login, safe="").encode()] if login else []


class Dialer:
    """Resolves names, checks their addresses and connects.

    Tests replace `resolve`, `is_own` and `connect`, so that nothing leaves the machine.
    """

    def __init__(self, trust: TrustStore) -> None:
        self._trust = trust
        self._proxies = Proxies.from_environment()
        self._proven: set[str] = set()  # see _prove_public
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
        connection = socket.socket(_family(address), socket.SOCK_STREAM)
        with closing_on_error(connection):
            connection.setblocking(False)
            await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
            return AsyncSocket(connection)

    async def open(
        self,
        policy: Policy,
        to: Destination,
        *,
        tls: bool,
        tunnel: bool = False,
        registry: RegistryHost | None = None,
    ) -> Route:
        """Connects to `to`, whose name the policy must have allowed already, or raises Refusal."""
        host = registry or RegistryHost(to.host, to.port, tls)
        try:
            async with asyncio.timeout(_TIMEOUT):
                context = (
                    host.client.context(self._trust, verifies=host.is_verified) if tls else None
                )
                route = await self.route(
                    policy,
                    to,
                    host,
                    tunnel=tls or tunnel,
                    will_verify=tls and host.is_verified,
                )
                if context:
                    with closing_on_error(route.sock):
                        await route.sock.start_tls(context, host.name)
                return route
        except ssl.SSLCertVerificationError as error:
            reason = f"The certificate of {to} is not trusted: {error.verify_message}."
        except OSError as error:
            reason = f"{to} cannot be reached: {error.strerror or 'no answer'}."
        raise Refusal(reason, status=502)

    def _proxy_for(self, host: RegistryHost, tunnel: bool) -> Proxy | None:
        if own := host.client.proxies:  # which its tool uses even for loopback
            return own.proxy_for(host.name, host.port, tls=tunnel)
        if host.name == HOST_LOOPBACK or is_loopback(host.name):
            return None
        return self._proxies.proxy_for(host.name, host.port, tls=tunnel)

    async def route(
        self,
        policy: Policy,
        to: Destination,
        host: RegistryHost,
        *,
        tunnel: bool,
        will_verify: bool,
    ) -> Route:
        """Raises Refusal or OSError. With `will_verify`, the caller checks the server's name."""
        proxy, is_local = self._proxy_for(host, tunnel), to.host == HOST_LOOPBACK
        if not proxy:
            addresses = _LOOPBACK if is_local else await self._checked_addresses(policy, to)
            return Route(await self.connect_to_first(addresses, to.port))
        addresses = []
        if not (is_local or (proxy.resolves_names and policy.allows_any_address(to))):
            try:
                addresses = await self._checked_addresses(policy, to)
            except socket.gaierror:  # behind a proxy, outside names often do not resolve
                policy.check_unresolved(to)
                if not (will_verify or policy.vouches_for(to)):
                    await self._prove_public(to, host.client)
        # A SOCKS proxy takes the address that was checked. An HTTP one's rules need the name.
        if not proxy.is_socks or (proxy.resolves_names and policy.vouches_for(to)):
            addresses = []
        if tunnel or proxy.is_socks:
            targets = [str(each) for each in sorted(addresses, key=lambda each: each.version)]
            return Route(await self._tunnel(proxy, targets or [host.name], to.port, host.client))
        sock = await connect_to_proxy(proxy, lambda: self._verifying(host.client))
        return Route(AsyncSocket(sock), (proxy, Origin(Destination(host.name, to.port), tls=False)))

    def _verifying(self, client: ClientSettings) -> ssl.SSLContext:
        return client.without_login().context(self._trust)

    async def _tunnel(
        self, proxy: Proxy, targets: Sequence[str], port: int, client: ClientSettings
    ) -> AsyncSocket:
        async def to(target: str) -> AsyncSocket:
            return AsyncSocket(
                await open_tunnel(proxy, target, port, lambda: self._verifying(client))
            )

        for target in targets[:-1]:
            with suppress(ProxyError):
                return await to(target)
        return await to(targets[-1])

    async def _prove_public(self, to: Destination, client: ClientSettings) -> None:
        """Requires a trusted certificate of a name whose addresses the host cannot see.

        Anybody can point a name of theirs at an inner address, but the server there will have no
        certificate for that name.
        """
        if to.host in self._proven:
            return
        refusal = (
            f"This host cannot resolve {to.host} to check its address, and it shows no trusted "
            "certificate on port 443."
        )
        if not (proxy := self._proxy_for(RegistryHost(to.host, 443, True, client=client), True)):
            raise Refusal(refusal, to.as_rule)
        try:
            with closing(await self._tunnel(proxy, [to.host], 443, client)) as sock:
                await sock.start_tls(self._verifying(client), to.host)
        except OSError as error:
            cause = f" There, {error}." if isinstance(error, ProxyError) else ""
            raise Refusal(refusal + cause, to.as_rule) from None
        if len(self._proven) >= _MAX_PROVEN:
            self._proven.clear()
        self._proven.add(to.host)

    async def _checked_addresses(self, policy: Policy, to: Destination) -> list[Address]:
        """Looks a name up, and raises Refusal unless the policy allows all of its addresses."""
        try:
            addresses = [ipaddress.ip_address(to.host)]
        except ValueError:
            addresses = without_dns64(await self.resolve(to.host))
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
