"""The connections of a pull. They are checked and dialled as a room's are."""

import asyncio
import ipaddress
import ssl
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpcore2
import httpx2

from sandroom.api.errors import ForbiddenError, ImageError, InvalidRequestError
from sandroom.api.rules import WEB_PORTS
from sandroom.api.specs import Network
from sandroom.api.tenants import TenantPolicy
from sandroom.linux.sockets import AsyncSocket
from sandroom.network.dialer import Dialer
from sandroom.network.policy import Address, Destination, Policy, Refusal
from sandroom.network.trust import TrustStore

_TIMEOUTS = {"connect": 30.0, "read": 60.0, "write": 60.0}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.rstrip(".") == "localhost"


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


class Connections(httpcore2.AsyncNetworkBackend):
    """Sends requests, directly or through the host's proxy, and follows no redirect.

    Under a tenant's policy, a name is judged before it is looked up, and a direct connection goes
    to an address that was checked, so that a second lookup cannot change it.
    """

    def __init__(self, trust: TrustStore, policy: TenantPolicy | None) -> None:
        self._trust = trust
        self._dialer = Dialer(trust)
        self._policy = policy if policy and not policy.host_access else None
        self._pools: dict[str | None, httpcore2.AsyncConnectionPool] = {}  # by proxy

    def _check_name(self, to: Destination) -> None:
        try:
            if self._policy:
                self._policy.check_rule(f"GET {to}")
        except (ForbiddenError, InvalidRequestError):
            raise ForbiddenError(
                f"This tenant may not pull from {to}.",
                f"Ask the operator to allow {to.as_rule!r}, or import the image from an archive.",
            ) from None

    async def _addresses(self, to: Destination, *, has_proxy: bool) -> list[Address]:
        if not self._policy:
            return [] if has_proxy else await self._dialer.resolve(to.host)
        rules = Policy(Network(allow=self._policy.allow).rules())
        try:
            return await self._dialer.checked_addresses(rules, to, has_proxy=has_proxy)
        except Refusal:
            raise ForbiddenError(
                f"This tenant may not pull from {to}, which is not at a public address.",
                "Ask the operator, or import the image from an archive.",
            ) from None

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore2.AsyncNetworkStream:
        """httpcore calls this for each direct connection."""
        async with _socket_errors(httpcore2.ConnectError, timeout):
            addresses = await self._addresses(Destination(host, port), has_proxy=False)
            return _Stream(await self._dialer.connect_to_first(addresses, port))

    def _new_pool(self, proxy: str | None) -> httpcore2.AsyncConnectionPool:
        context = self._trust.context
        if not proxy:
            return httpcore2.AsyncConnectionPool(context, network_backend=self)
        try:
            parsed = httpx2.Proxy(proxy if "://" in proxy else f"http://{proxy}")
            if parsed.url.scheme not in WEB_PORTS:
                raise ValueError
        except (ValueError, httpx2.InvalidURL):
            raise ImageError(
                "The host's proxy is not an http:// or https:// one.",
                "Set HTTPS_PROXY to one, or list the registry in NO_PROXY.",
            ) from None
        own_context = context if parsed.url.scheme == "https" else None
        through = httpcore2.Proxy(str(parsed.url), parsed.raw_auth, ssl_context=own_context)
        return httpcore2.AsyncConnectionPool(context, proxy=through)

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        """Returns once the head has come. The caller closes the response."""
        url = request.url
        to = Destination(url.raw_host.decode(), url.port or WEB_PORTS[url.scheme])
        self._check_name(to)
        proxy = None if is_loopback(to.host) else self._dialer.proxy_for(to, tunnel=True)
        if proxy:
            await self._addresses(to, has_proxy=True)
        if proxy not in self._pools:
            self._pools[proxy] = self._new_pool(proxy)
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
        answer = await self._pools[proxy].handle_async_request(sent)
        return httpx2.Response(answer.status, headers=answer.headers, stream=_Body(answer))

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()
