"""The connections of a pull. They are checked and dialled as a room's are."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import httpcore2
import httpx2

from sandroom.api.errors import ForbiddenError, InvalidRequestError
from sandroom.api.rules import WEB_PORTS, Rule
from sandroom.api.specs import Network
from sandroom.api.tenants import TenantPolicy
from sandroom.images.docker_daemon import DaemonConfig
from sandroom.linux.sockets import AsyncSocket
from sandroom.network.client_settings import ANY_HOST, RegistryHost
from sandroom.network.dialer import Dialer
from sandroom.network.policy import Destination, Policy, Refusal
from sandroom.network.trust import TrustStore

_TIMEOUTS = {"connect": 30.0, "read": 60.0, "write": 60.0}


@asynccontextmanager
async def _socket_errors(kind: type[Exception], timeout: float | None) -> AsyncIterator[None]:
    """Turns a socket's errors into httpcore's, which tells them from those of a full disk."""
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise httpcore2.TimeoutException from None
    except (ConnectionResetError, ssl.SSLEOFError) as error:  # which is worth another try
        raise httpcore2.ReadError(str(error)) from None
    except OSError as error:
        raise kind(str(error)) from None


class _Stream(httpcore2.AsyncNetworkStream):
    def __init__(self, sock: AsyncSocket) -> None:
        self._sock = sock

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        async with _socket_errors(httpcore2.ReadError, timeout):
            return await self._sock.receive(max_bytes)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        async with _socket_errors(httpcore2.WriteError, timeout):
            await self._sock.send(buffer)

    async def aclose(self) -> None:
        self._sock.close()

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore2.AsyncNetworkStream:
        assert server_hostname
        try:
            async with _socket_errors(httpcore2.ConnectError, timeout):
                await self._sock.start_tls(ssl_context, server_hostname)
        except BaseException:
            self._sock.close()
            raise
        return self

    def get_extra_info(self, info: str) -> Any:
        return not self._sock.is_idle() if info == "is_readable" else None


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: httpcore2.Response) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.aiter_stream()

    async def aclose(self) -> None:
        await self._response.aclose()


class _Backend(httpcore2.AsyncNetworkBackend):
    """Connects to one registry host, directly or through the host's proxy."""

    def __init__(self, dialer: Dialer, rules: Policy, host: RegistryHost) -> None:
        self._dialer = dialer
        self._rules = rules
        self._host = host

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore2.AsyncNetworkStream:
        to, will_verify = Destination(host, port), self._host.is_https and self._host.is_verified
        try:
            async with _socket_errors(httpcore2.ConnectError, timeout):
                route = await self._dialer.route(
                    self._rules, to, self._host, tunnel=True, will_verify=will_verify
                )
                return _Stream(route.sock)
        except Refusal:
            raise ForbiddenError(
                f"This tenant may not pull from {to}, which is not at a public address.",
                "Ask the operator, or import the image from an archive.",
            ) from None


def _destination(url: httpx2.URL) -> Destination:
    return Destination(url.raw_host.decode(), url.port or WEB_PORTS.get(url.scheme, 0))


class Connections:
    """Sends requests, and follows no redirect.

    Under a tenant's policy, a name is judged before it is looked up, and a direct connection goes
    to an address that was checked, so that a second lookup cannot change it.
    """

    def __init__(
        self, trust: TrustStore, policy: TenantPolicy | None, docker: DaemonConfig
    ) -> None:
        self._trust = trust
        self._docker = docker
        self._dialer = Dialer(trust)
        self._policy = policy if policy and not policy.host_access else None
        self._rules = Policy(Network(allow=self._policy.allow).rules()) if self._policy else None
        self._pools: dict[tuple[str, Destination], httpcore2.AsyncConnectionPool] = {}

    def _check_name(self, to: Destination) -> None:
        try:
            if self._policy:
                self._policy.check_rule(f"GET {to}")
        except (ForbiddenError, InvalidRequestError):
            raise ForbiddenError(
                f"This tenant may not pull from {to}.",
                f"Ask the operator to allow {to.as_rule!r}, or import the image from an archive.",
            ) from None

    async def is_insecure(self, url: httpx2.URL) -> bool:
        """Whether Docker's settings let the host go without a trusted certificate, or TLS."""
        to, ranges = _destination(url), self._docker.insecure_ranges
        if self._docker.names_as_insecure(to):
            return True
        if ranges:
            self._check_name(to)
            with suppress(socket.gaierror, UnicodeError):
                addresses = await self._dialer.resolve(to.host)
                return all(any(address in each for each in ranges) for address in addresses)
        return False

    def _new_pool(self, url: httpx2.URL, is_insecure: bool) -> httpcore2.AsyncConnectionPool:
        """Blocks. The host's client certificate is a login, so a tenant's pull goes without."""
        to = _destination(url)
        client = self._docker.client_for(to, self._trust)
        client = client.without_login() if self._policy else client
        client = replace(client, unverified=frozenset([ANY_HOST] if is_insecure else []))
        host = RegistryHost(*to, is_https=url.scheme == "https", client=client)
        rules = self._rules or Policy([Rule(to.host, None, any_address=True)])
        return httpcore2.AsyncConnectionPool(
            client.context(self._trust, verifies=not is_insecure),
            network_backend=_Backend(self._dialer, rules, host),
        )

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        """Returns once the head has come. The caller closes the response."""
        url = request.url
        self._check_name(to := _destination(url))
        if not (pool := self._pools.get((url.scheme, to))):
            async with _socket_errors(httpcore2.ConnectError, None):
                made = await asyncio.to_thread(self._new_pool, url, await self.is_insecure(url))
            pool = self._pools.setdefault((url.scheme, to), made)
        target = httpcore2.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        )
        sent = httpcore2.Request(
            request.method,
            target,
            headers=request.headers.raw,
            content=request.read(),
            extensions={"timeout": _TIMEOUTS},
        )
        answer = await pool.handle_async_request(sent)
        return httpx2.Response(answer.status, headers=answer.headers, stream=_Body(answer))

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()
