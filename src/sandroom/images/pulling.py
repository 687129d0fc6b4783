"""Pulls images from an OCI registry. Content is trusted only once its digest is checked."""

import asyncio
import base64
import hashlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import IO, TypeVar

import httpcore2
import httpx2
import msgspec

from sandroom.api.errors import ForbiddenError, ImageError, NotFoundError, SandroomError
from sandroom.api.operations.images import Login
from sandroom.api.settings import printable
from sandroom.api.tenants import TenantPolicy
from sandroom.images import oci
from sandroom.images.connections import Connections
from sandroom.images.docker_daemon import DaemonConfig, read_daemon_config
from sandroom.images.oci import Descriptor, Manifest
from sandroom.images.rate_limits import in_words, read_busy
from sandroom.images.references import DOCKER_HUB, Reference
from sandroom.network.proxy_settings import is_loopback
from sandroom.network.trust import host_trust

T = TypeVar("T")
_DOCUMENT_TIMEOUT = 120
_MAX_REDIRECTS = 10
_ATTEMPTS = 5  # in a row that bring nothing new
_FIRST_PAUSE = 0.5  # seconds, which double after each such attempt
_LONGEST_PAUSE = 120  # a registry that asks for more gets no other attempt
_HEADERS = {
    "Accept": ", ".join([*oci.MANIFEST_TYPES, "*/*"]),
    "Accept-Encoding": "identity",
    "User-Agent": "sandroom",
}
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_BEARER = re.compile(r"(?:^|,)\s*bearer\s(.*)", re.IGNORECASE)
_PARAMETER = re.compile(r'(\w{1,40})=(?:"([^"]*)"|([^\s,]+))')
_MANIFEST = "its manifest"
_RETRY_HINT = "Check the reference and the connection. Layers that have arrived are kept."
_TLS_HINT = (
    "A login is sent only over verified TLS, whatever insecure-registries says. Put the "
    "registry's authority in Docker's certs.d."
)


class _Token(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


class _RegistryBusy(Exception):
    def __init__(self, response: httpx2.Response, what: str) -> None:
        self.status = response.status_code
        self.stated = read_busy(response.headers, time.time())
        super().__init__(f"it answers {self.status} {response.reason_phrase} for {what}")


_TRANSIENT_ERRORS = (
    _RegistryBusy,
    TimeoutError,
    httpcore2.TimeoutException,
    httpcore2.ReadError,
    httpcore2.WriteError,
    httpcore2.RemoteProtocolError,
)
_NETWORK_ERRORS = (
    *_TRANSIENT_ERRORS,
    httpcore2.ConnectError,
    httpcore2.LocalProtocolError,
    httpx2.InvalidURL,
)


def pause_after(error: Exception, failures: int) -> float | None:
    """Returns how long to wait after that many failures in a row, or None to give up."""
    if failures >= _ATTEMPTS or not isinstance(error, _TRANSIENT_ERRORS):
        return None
    pause: float = _FIRST_PAUSE * 2 ** max(failures - 1, 0)
    if isinstance(error, _RegistryBusy):
        if error.stated.retry_after is not None:
            pause = max(pause, error.stated.retry_after)
        elif error.status == 429 and error.stated.is_spent:
            return None
    return pause if pause <= _LONGEST_PAUSE else None


def _cause(error: Exception) -> str:
    return printable(str(error) or "no answer")[:300]


def check_route(registry: httpx2.URL, url: httpx2.URL, *, may_be_plain: bool = False) -> None:
    """Refuses an unsafe URL that a registry gave for a token or a blob."""
    is_local = is_loopback(url.host)
    is_secure = url.scheme == "https" or (url.scheme == "http" and (is_local or may_be_plain))
    if not is_secure or (is_local and not is_loopback(registry.host)):
        raise ImageError(
            f"The registry leads to {url.scheme:.10}://{url.host:.200}, which is refused.",
            "A registry that is not on loopback must stay off it, and on HTTPS unless Docker's "
            "daemon.json lists the host in insecure-registries.",
        )


async def _read(response: httpx2.Response) -> bytes:
    data = bytearray()
    async with asyncio.timeout(_DOCUMENT_TIMEOUT):
        async for chunk in response.aiter_raw():  # raw, so that nothing can expand
            data += chunk
            if len(data) > oci.MAX_DOCUMENT:
                break
    return bytes(data)


class Registry:
    """A client for one image reference. Get one from `connect`."""

    def __init__(
        self,
        connections: Connections,
        reference: Reference,
        login: Login | None,
        say: Callable[[str], None],
        is_mirror: bool,
    ) -> None:
        self._connections = connections
        self._say = say
        self._is_mirror = is_mirror
        self._reference = reference
        self._root = httpx2.URL(f"https://{reference.registry}/v2/")
        self._authorization = ""
        self._login = login
        self._basic = ""
        if login:
            pair = f"{login.username}:{login.password}".encode()
            self._basic = f"Basic {base64.b64encode(pair).decode()}"

    async def _send(
        self,
        method: str,
        url: httpx2.URL,
        authorization: str,
        *,
        form: dict[str, str] | None = None,
        start: int = 0,
    ) -> tuple[httpx2.Response, str]:
        """Sends a request for the bytes from `start` on, and follows redirects.

        Also returns the host that answered, if they left the first origin. Neither `authorization`
        nor `form` is ever sent to another origin.
        """
        origin = (url.scheme, url.host, url.port)
        for _ in range(_MAX_REDIRECTS + 1):
            may_be_plain = url.scheme == "http" and await self._connections.is_insecure(url)
            check_route(self._root, url, may_be_plain=may_be_plain)
            has_left = (url.scheme, url.host, url.port) != origin
            if has_left:  # for good, so that the other origin cannot choose where they go
                authorization, form = "", None
            headers = dict(_HEADERS)
            if authorization:
                headers["Authorization"] = authorization
            if start:
                headers["Range"] = f"bytes={start}-"
            request = httpx2.Request("POST" if form else method, url, headers=headers, data=form)
            response = await self._connections.send(request)
            if not response.has_redirect_location:
                return response, url.host if has_left else ""
            await response.aclose()
            url = url.join(response.headers["Location"])
        raise ImageError(f"{self._reference.registry} redirects without end.", _RETRY_HINT)

    def _refusal(self, error: SandroomError) -> SandroomError:
        """Marks an error that a login might avoid, so that the caller can look for one."""
        vars(error)["refused"] = str(self._reference)
        return error

    @property
    def _docker_login(self) -> str:
        registry = self._reference.registry
        return "`docker login`" if registry == DOCKER_HUB else f"`docker login {registry}`"

    def _access_denied(self) -> SandroomError:
        cause = "this login may not pull it" if self._login else "needs a login"
        hint = (
            f"Check the name. Log in with {self._docker_login}, or pass username= and password= "
            "(or --username)."
        )
        return self._refusal(ForbiddenError(f"{self._reference} does not exist, or {cause}.", hint))

    def _failure(self, error: Exception) -> SandroomError:
        message = f"{self._reference} cannot be pulled: {_cause(error)}."
        if not isinstance(error, _RegistryBusy):
            lacks_tls = self._login and "[SSL" in str(error)
            return ImageError(message, _TLS_HINT if lacks_tls else _RETRY_HINT)
        wait = error.stated.retry_after
        when = f" It says to try again in {in_words(wait)}." if wait else ""
        if error.status != 429:
            return ImageError(message + when, _RETRY_HINT)
        is_hub = self._reference.registry == DOCKER_HUB
        limit = f"{'Docker Hub' if is_hub else 'The registry'}'s pull limit"
        limit += f" of {error.stated.limit}" if error.stated.limit else ""
        whose = "this login" if self._login else "pulls with no login"
        account = "an account with a higher limit" if self._login else "an account"
        hint = f"Wait, or log in to {account} with {self._docker_login}."
        hint += " SANDROOM_REGISTRY_MIRRORS can name a mirror." if is_hub else ""
        return self._refusal(ImageError(f"{message} {limit} is reached for {whose}.{when}", hint))

    async def _log_in(self, challenge: str) -> None:
        """Answers a WWW-Authenticate challenge, with the login or with a token got for it."""
        bearer = _BEARER.search(challenge[:4096])
        parameters = _PARAMETER.findall(bearer[1] if bearer else "")
        # Reversed, so that a later challenge in the header does not replace this one's values.
        asked = {name.lower(): quoted or bare for name, quoted, bare in reversed(parameters)}
        if "realm" not in asked:
            self._authorization = self._basic
            return
        # A registry that rewrites paths knows the repository by another name, and asks for that.
        stated = [scope for scope in asked.get("scope", "").split() if scope.endswith(":pull")]
        scopes = list(dict.fromkeys([f"repository:{self._reference.repository}:pull", *stated]))
        query = {"service": asked["service"]} if "service" in asked else {}
        realm = httpx2.URL(asked["realm"])
        if refresh_token := self._login and self._login.identity_token:
            query |= {"grant_type": "refresh_token", "refresh_token": refresh_token}
            query |= {"scope": " ".join(scopes), "client_id": "sandroom"}
            response, _ = await self._send("GET", realm, "", form=query)
        else:
            url = realm.copy_merge_params({**query, "scope": scopes})
            response, _ = await self._send("GET", url, self._basic)
        try:
            if refresh_token and response.status_code == 400:  # OAuth 2's answer to a bad token
                raise self._access_denied()
            self._check_status(response, "its token")
            found = oci.decode(await _read(response), _Token, "The registry's token")
        finally:
            await response.aclose()
        token = found.token or found.access_token or ""
        if not re.fullmatch(r"[!-~]+", token):
            raise self._access_denied()
        self._authorization = f"Bearer {token}"

    def _check_status(self, response: httpx2.Response, what: str, other_host: str = "") -> None:
        status = response.status_code
        if status in (401, 403) and not other_host:  # which no login would reach
            raise self._access_denied()
        if status == 404 and what == _MANIFEST:
            # Some registries hide a private image in this way.
            message = f"There is no image {self._reference}."
            raise self._refusal(NotFoundError(message, "Check its name and tag."))
        if status in _BUSY_STATUSES:
            raise _RegistryBusy(response, what)
        if status != 200:
            who = other_host[:200] or "the registry"
            raise ImageError(f"{self._reference}: {who} answers {status} for {what}.", _RETRY_HINT)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, start: int = 0
    ) -> AsyncIterator[tuple[httpx2.Response, str]]:
        """Gives what `_send` does, after logging in if the registry asks for that."""
        url = self._root.join(f"{self._reference.repository}/{path}")
        response, other_host = await self._send(method, url, self._authorization, start=start)
        # A token can expire. A challenge from where a redirect led is not the registry's.
        if response.status_code == 401 and not other_host:
            await response.aclose()
            await self._log_in(response.headers.get("WWW-Authenticate", ""))
            response, other_host = await self._send(method, url, self._authorization, start=start)
        async with aclosing(response):
            yield response, other_host

    async def _with_retries(
        self, work: Callable[[], Awaitable[T]], progress: Callable[[], int] = lambda: 0
    ) -> T:
        """An attempt that gets further than any before it does not count as a failure."""
        failures = furthest = 0
        while True:
            try:
                return await work()
            except _NETWORK_ERRORS as error:
                failures = 0 if progress() > furthest else failures + 1
                furthest = max(furthest, progress())
                pause = pause_after(error, failures)
                if pause is None or (self._is_mirror and failures):  # the next source is quicker
                    raise self._failure(error) from None
                self._say(f"  {_cause(error)}; trying again in {in_words(pause)}")
            await asyncio.sleep(pause)

    async def choose_scheme(self) -> None:
        """Switches to plain HTTP for a registry without TLS, if it is on loopback or insecure."""
        if is_loopback(self._root.host) or await self._connections.is_insecure(self._root):
            try:
                response, _ = await self._send("GET", self._root, "")
                await response.aclose()
            except _NETWORK_ERRORS as error:
                if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                    self._root = self._root.copy_with(scheme="http", port=self._root.port)

    async def document(self, path: str, what: str) -> bytes:
        async def fetch() -> bytes:
            async with self._request("GET", path) as (response, other_host):
                self._check_status(response, what, other_host)
                return await _read(response)

        return await self._with_retries(fetch)

    async def resolve(self) -> str:
        """Returns the digest that the reference stands for, or its tag if the registry gives none.

        It asks with HEAD, which Docker Hub does not count against the pull limit.
        """
        version = self._reference.version

        async def ask() -> str:
            async with self._request("HEAD", f"manifests/{version}") as (response, other_host):
                await _read(response)  # to its end, so that the connection can be used again
                if response.status_code in (400, 405, 501):  # it knows only GET
                    return ""
                self._check_status(response, _MANIFEST, other_host)
                return str(response.headers.get("Docker-Content-Digest", ""))

        digest = await self._with_retries(ask)
        is_usable = re.fullmatch("sha256:[0-9a-f]{64}", digest) and not self._reference.is_pinned
        return digest if is_usable else version

    async def manifest(self, version: str) -> Manifest:
        """Returns the manifest for this machine's platform, following indexes."""
        label = str(self._reference)
        for _ in range(oci.MAX_NESTING):
            data = await self.document(f"manifests/{version}", _MANIFEST)
            digest = version if ":" in version else None
            found = oci.decode(data, Manifest, f"The manifest of {label}", digest)
            if found.manifests is None:
                return found
            version = oci.choose(found.manifests, oci.this_architecture(), label).digest
        raise ImageError(f"The indexes of {label} nest too deeply.")

    async def download(self, layer: Descriptor, file: IO[bytes]) -> None:
        """Writes a layer to an empty file. A download that breaks goes on from where it stopped."""
        name, digest = f"layer {oci.hex_of(layer.digest):.12}", hashlib.sha256()

        def is_whole() -> bool:
            return digest.hexdigest() == oci.hex_of(layer.digest)

        async def fetch() -> None:
            nonlocal digest
            if (start := file.tell()) and is_whole():  # it broke after the last byte
                return
            async with self._request("GET", f"blobs/{layer.digest}", start) as answer:
                response, other_host = answer
                is_ranged = start and response.status_code in (206, 416)
                if not is_ranged:
                    self._check_status(response, name, other_host)
                if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                    digest = hashlib.sha256()
                    file.seek(0)
                    file.truncate()
                    if is_ranged:
                        raise httpcore2.RemoteProtocolError(f"it cannot resume {name}")
                async for chunk in response.aiter_raw():
                    digest.update(chunk)
                    if file.tell() + len(chunk) > layer.size:
                        return
                    file.write(chunk)
            if file.tell() < layer.size and not is_whole():
                raise httpcore2.RemoteProtocolError(f"its {name} ends early")

        await self._with_retries(fetch, file.tell)
        if not is_whole():
            raise ImageError(
                f"The {name} of {self._reference} is damaged: its hash does not match."
            )


@asynccontextmanager
async def connect(
    reference: Reference,
    login: Login | None,
    policy: TenantPolicy | None,
    say: Callable[[str], None],
    *,
    is_mirror: bool,
) -> AsyncIterator[Registry]:
    """A mirror never gets the login, which is the registry's own."""
    trust = await asyncio.to_thread(host_trust)
    await asyncio.to_thread(lambda: trust.context)  # the first use reads files
    docker = await asyncio.to_thread(read_daemon_config)
    login = None if is_mirror else login
    if login and not is_loopback(httpx2.URL(f"https://{reference.registry}").host):
        # Even its first answer must be verified, since that says where the login goes.
        docker = DaemonConfig(proxies=docker.proxies)
    async with aclosing(Connections(trust, policy, docker)) as connections:
        registry = Registry(connections, reference, login, say, is_mirror)
        await registry.choose_scheme()
        yield registry
