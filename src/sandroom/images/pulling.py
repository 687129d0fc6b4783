"""Pulls images from an OCI registry. Content is trusted only once its digest is checked."""

import asyncio
import base64
import hashlib
import ipaddress
import re
import socket
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import IO, TypeVar

import httpx2
import msgspec

from sandroom.api.errors import ForbiddenError, ImageError, NotFoundError, SandroomError
from sandroom.api.operations.images import Login
from sandroom.api.rules import WEB_PORTS
from sandroom.api.settings import printable
from sandroom.api.specs import Network
from sandroom.api.tenants import TenantPolicy
from sandroom.images import oci
from sandroom.images.oci import Descriptor, Manifest, Reference
from sandroom.network.dialer import Dialer
from sandroom.network.policy import Destination, Policy, Refusal
from sandroom.network.trust import host_trust

T = TypeVar("T")
_TIMEOUT = 60
_DOCUMENT_TIMEOUT = 120
_MAX_REDIRECTS = 5
_ATTEMPTS = 3
_PARAMETER = re.compile(r'(\w{1,40})=(?:"([^"]*)"|([^\s,]+))')
_RETRY_HINT = "Check the reference and the connection. Layers that have arrived are kept."


class _Token(msgspec.Struct):
    token: str = ""
    access_token: str = ""


class _RegistryBusy(httpx2.TransportError):
    pass


class _RateLimited(_RegistryBusy):
    pass


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.rstrip(".") == "localhost"


def check_route(registry: httpx2.URL, url: httpx2.URL) -> None:
    """Refuses an unsafe URL that a registry gave for a token or a blob."""
    is_local = is_loopback(url.host)
    is_secure = url.scheme == "https" or (url.scheme == "http" and is_local)
    if not is_secure or (is_local and not is_loopback(registry.host)):
        raise ImageError(
            f"The registry leads to {url.scheme:.10}://{url.host:.200}, which is refused.",
            "A registry that is not on loopback must stay on HTTPS, and off loopback.",
        )


async def enforce_policy(policy: TenantPolicy, request: httpx2.Request) -> None:
    """Checks a request's host and addresses against a tenant's policy.

    It then points the request at a checked address, so that a second lookup cannot change it.
    """
    url, dialer = request.url, Dialer(host_trust())
    to = Destination(url.raw_host.decode(), url.port or WEB_PORTS[url.scheme])
    policy.check_rule(f"GET {to}")
    has_proxy = bool(urllib.request.getproxies_environment().keys() & {"https", "all"})
    try:
        addresses = await dialer.resolve(to.host)
        for address in addresses:
            Policy(Network(allow=policy.allow).rules()).check_address(to, address, dialer.is_own)
    except Refusal:
        raise ForbiddenError(
            f"This tenant may not pull from {to}, which is not at a public address.",
            "Ask the operator, or import the image from an archive.",
        ) from None
    except socket.gaierror as error:
        if not has_proxy:  # behind one, outside names often do not resolve
            raise httpx2.ConnectError(str(error)) from None
    if not has_proxy:
        request.url = url.copy_with(host=str(min(addresses, key=lambda found: found.version)))
        request.extensions["sni_hostname"] = to.host
        request.headers["Connection"] = "close"  # or another name could get this connection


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
        client: httpx2.AsyncClient,
        reference: Reference,
        login: Login | None,
        policy: TenantPolicy | None,
    ) -> None:
        self._policy = policy
        self._client = client
        self._reference = reference
        self._root = httpx2.URL(f"https://{reference.registry}/v2/")
        self._authorization = ""
        self._login = login
        self._basic = ""
        if login:
            pair = f"{login.username}:{login.password}".encode()
            self._basic = f"Basic {base64.b64encode(pair).decode()}"

    async def _send(
        self, url: httpx2.URL, authorization: str, form: dict[str, str] | None = None
    ) -> tuple[httpx2.Response, bool]:
        """Sends a GET, or posts a form, and follows redirects.

        Also returns whether they left the first origin. Neither `authorization` nor `form` is ever
        sent to another origin.
        """
        origin = (url.scheme, url.host, url.port)
        for _ in range(_MAX_REDIRECTS + 1):
            check_route(self._root, url)
            headers = {"Accept": ", ".join([*oci.MANIFEST_TYPES, "*/*"]), "User-Agent": "sandroom"}
            has_left = (url.scheme, url.host, url.port) != origin
            if has_left:  # for good, so that the other origin cannot choose where they go
                authorization, form = "", None
            if authorization:
                headers["Authorization"] = authorization
            request = httpx2.Request("POST" if form else "GET", url, headers=headers, data=form)
            request.extensions["timeout"] = httpx2.Timeout(_TIMEOUT).as_dict()
            if self._policy and not self._policy.host_access:
                await enforce_policy(self._policy, request)
            response = await self._client.send(request, stream=True)
            if not response.has_redirect_location:
                return response, has_left
            await response.aclose()
            url = url.join(response.headers["Location"])
        raise ImageError(f"{self._reference.registry} redirects without end.", _RETRY_HINT)

    def _refusal(self, error: SandroomError) -> SandroomError:
        """Marks an error that a login might avoid, so that the caller can look for one."""
        vars(error)["refused"] = str(self._reference)
        return error

    def _access_denied(self) -> SandroomError:
        cause = "this login may not pull it" if self._login else "needs a login"
        hint = (
            f"Check the name. Log in to {self._reference.registry} with `docker login`, or pass "
            "username= and password= (or --username)."
        )
        return self._refusal(ForbiddenError(f"{self._reference} does not exist, or {cause}.", hint))

    async def _log_in(self, challenge: str) -> None:
        """Answers a WWW-Authenticate challenge, with the login or with a token got for it."""
        scheme, _, rest = challenge[:4096].partition(" ")
        asked = {name.lower(): quoted or bare for name, quoted, bare in _PARAMETER.findall(rest)}
        if scheme.lower() != "bearer" or "realm" not in asked:
            self._authorization = self._basic
            return
        query = {"scope": f"repository:{self._reference.repository}:pull"}
        if "service" in asked:
            query["service"] = asked["service"]
        realm = httpx2.URL(asked["realm"])
        if refresh_token := self._login and self._login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": refresh_token}
            response, _ = await self._send(realm, "", query | grant | {"client_id": "sandroom"})
        else:
            response, _ = await self._send(realm.copy_merge_params(query), self._basic)
        try:
            if refresh_token and response.status_code == 400:  # OAuth 2's answer to a bad token
                raise self._access_denied()
            self._check_status(response, "its token")
            found = oci.decode(await _read(response), _Token, "The registry's token")
        finally:
            await response.aclose()
        token = found.token or found.access_token
        if not re.fullmatch(r"[!-~]+", token):
            raise self._access_denied()
        self._authorization = f"Bearer {token}"

    def _check_status(self, response: httpx2.Response, what: str) -> None:
        status = response.status_code
        if status in (401, 403):
            raise self._access_denied()
        if status == 404 and what == "its manifest":
            # Some registries hide a private image in this way.
            message = f"There is no image {self._reference}."
            raise self._refusal(NotFoundError(message, "Check its name and tag."))
        if status in (429, 500, 502, 503, 504):
            kind = _RateLimited if status == 429 else _RegistryBusy
            raise kind(f"it answers {status} {response.reason_phrase:.40} for {what}")
        if status != 200:
            raise ImageError(
                f"{self._reference}: the registry answers {status} for {what}.", _RETRY_HINT
            )

    @asynccontextmanager
    async def _get(self, path: str, what: str) -> AsyncIterator[httpx2.Response]:
        url = self._root.join(f"{self._reference.repository}/{path}")
        response, has_left = await self._send(url, self._authorization)
        # A token can expire. A challenge from where a redirect led is not the registry's.
        if response.status_code == 401 and not has_left:
            await response.aclose()
            await self._log_in(response.headers.get("WWW-Authenticate", ""))
            response, _ = await self._send(url, self._authorization)
        try:
            self._check_status(response, what)
            yield response
        finally:
            await response.aclose()

    async def _with_retries(self, work: Callable[[], Awaitable[T]]) -> T:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return await work()
            except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
                is_transient = isinstance(
                    error, _RegistryBusy | httpx2.ReadError | httpx2.RemoteProtocolError
                )
                if attempt == _ATTEMPTS or not is_transient:
                    cause = printable(str(error) or "no answer")[:300]
                    failed = ImageError(
                        f"{self._reference} cannot be pulled: {cause}.", _RETRY_HINT
                    )
                    if isinstance(error, _RateLimited):  # a login often has a higher limit
                        self._refusal(failed)
                    raise failed from None
            await asyncio.sleep(attempt / 4)
        raise AssertionError

    async def choose_scheme(self) -> None:
        """Switches to plain HTTP for a registry on loopback that does not speak TLS."""
        if is_loopback(self._root.host):
            try:
                response, _ = await self._send(self._root, "")
                await response.aclose()
            except httpx2.HTTPError as error:
                if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                    self._root = self._root.copy_with(scheme="http", port=self._root.port)

    async def document(self, path: str, what: str) -> bytes:
        async def fetch() -> bytes:
            async with self._get(path, what) as response:
                return await _read(response)

        return await self._with_retries(fetch)

    async def manifest(self) -> Manifest:
        """Returns the manifest for this machine's platform, following indexes."""
        label, version = str(self._reference), self._reference.version
        for _ in range(oci.MAX_NESTING):
            data = await self.document(f"manifests/{version}", "its manifest")
            digest = version if ":" in version else None
            found = oci.decode(data, Manifest, f"The manifest of {label}", digest)
            if found.manifests is None:
                return found
            version = oci.choose(found.manifests, oci.this_architecture(), label).digest
        raise ImageError(f"The indexes of {label} nest too deeply.")

    async def download(self, layer: Descriptor, file: IO[bytes]) -> None:
        name = f"layer {oci.hex_of(layer.digest):.12}"

        async def fetch() -> None:
            digest = hashlib.sha256()
            file.seek(0)
            file.truncate()
            async with self._get(f"blobs/{layer.digest}", name) as response:
                async for chunk in response.aiter_raw():
                    digest.update(chunk)
                    if file.tell() + len(chunk) > layer.size:
                        break
                    file.write(chunk)
            if digest.hexdigest() != oci.hex_of(layer.digest):
                raise ImageError(
                    f"The {name} of {self._reference} is damaged: its hash does not match."
                )

        await self._with_retries(fetch)


@asynccontextmanager
async def connect(
    reference: Reference, login: Login | None, policy: TenantPolicy | None
) -> AsyncIterator[Registry]:
    context = await asyncio.to_thread(lambda: host_trust().context)
    uses_proxy = not is_loopback(httpx2.URL(f"https://{reference.registry}").host)
    async with httpx2.AsyncClient(verify=context, trust_env=uses_proxy) as client:
        registry = Registry(client, reference, login, policy)
        await registry.choose_scheme()
        yield registry
