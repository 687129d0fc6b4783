"""Pulls from a stand-in for Docker Hub: a real registry, with a token service and a CDN.

The resolver and the dialler are stand-ins too, so every connection goes to loopback.
"""

import base64
import ipaddress
import json
import os
import socket
import ssl
import threading
from types import SimpleNamespace

import httpx2
import pytest
from support.images import Blobs, TokenIssuer, call, entry, registry, tar
from support.proxies import tunnels_to

import sandroom
from sandroom import Compose, Image, ImageError, NotFoundError, Room
from sandroom.api.errors import ForbiddenError
from sandroom.api.operations.images import PullImage
from sandroom.api.tenants import TenantPolicy
from sandroom.images import connections, docker_daemon, pulling
from sandroom.network.dialer import Dialer

pytestmark = pytest.mark.family("image")

API, AUTH, CDN, MIRROR = "registry-1.docker.io", "auth.docker.io", "cdn.test", "mirror.test"
BASIC = f"Basic {base64.b64encode(b'bot:made-up').decode()}"
PASSED_BACK = ("WWW-Authenticate", "Docker-Content-Digest", "Content-Range", "Content-Type")
LOOPBACK = ipaddress.ip_address("127.0.0.1")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Two registries on one storage. Only `locked` needs a token."""
    folder = tmp_path_factory.mktemp("hub")
    issuer = TokenIssuer(folder, BASIC)
    with (
        registry(folder / "storage") as plain,
        registry(folder / "storage", issuer.auth(f"https://{AUTH}/token")) as locked,
        httpx2.Client(trust_env=False) as client,
    ):
        yield SimpleNamespace(plain=plain, locked=locked, issuer=issuer, client=client)


class Hub:
    """The servers by name, and the made-up public address of each. A test can wrap one."""

    def __init__(self, real, servers):
        self.real, self.looked_up, self.dialled = real, [], []
        answers = {API: self._api, AUTH: real.issuer, CDN: self._plain, MIRROR: self._plain}
        self.servers = {n: servers.start(a, tls=True, name=n) for n, a in answers.items()}
        self.addresses = {name: f"1.2.3.{number}" for number, name in enumerate(answers, 1)}
        self.ports = {self.addresses[name]: s.server_port for name, s in self.servers.items()}

    def _forward(self, address, request):
        names = ("Accept", "Authorization", "Range")
        headers = {name: request.headers[name] for name in names if name in request.headers}
        url = f"http://{address}{request.path}"
        got = self.real.client.request(request.method, url, headers=headers)
        kept = {name: got.headers[name] for name in PASSED_BACK if name in got.headers}
        return got.status_code, kept, got.content

    def _plain(self, request):
        return self._forward(self.real.plain, request)

    def _api(self, request):
        answer = self._forward(self.real.locked, request)
        if "/blobs/" in request.path and answer[0] in (200, 206):
            return 307, {"Location": f"https://{CDN}{request.path}"}, b""
        return answer

    def wrap(self, name, change):
        """`change` gets each request with the server's answer, and returns what is sent."""
        respond = self.servers[name].respond
        self.servers[name].respond = lambda request: change(request, respond(request))

    def requests(self, name):
        return self.servers[name].requests

    def sent(self, name, header):
        return {request.headers[header] for request in self.requests(name)}

    @property
    def counted_pulls(self):
        return sum(r.method == "GET" and "/manifests/" in r.path for r in self.requests(API))

    def push(self, name, size=8):
        """Pushes a new image, and returns what its /text holds."""
        blobs, text = Blobs(), os.urandom(size)
        blobs.push(self.real.plain, *name.split(":"), blobs.image(tar(entry("text", text))))
        return text


@pytest.fixture
def hub(real, servers, monkeypatch, restart, docker_folder):
    hub, connect = Hub(real, servers), Dialer.connect

    async def resolve(_, host):
        hub.looked_up.append(host)
        if host not in hub.addresses:
            raise socket.gaierror(socket.EAI_NONAME, "unknown name")
        return [ipaddress.ip_address(hub.addresses[host])]

    async def dial(dialer, address, port):
        hub.dialled.append(str(address))
        assert port == 443
        return await connect(dialer, LOOPBACK, hub.ports[str(address)])

    monkeypatch.setattr(Dialer, "resolve", resolve)
    monkeypatch.setattr(Dialer, "connect", dial)
    monkeypatch.setattr(Dialer, "is_own", lambda _, address: False)
    monkeypatch.setattr(pulling, "_FIRST_PAUSE", 0.001)
    restart(registry="")
    return hub


def text_of(image):
    with Room(image=image) as room:
        return room.read_file("/text")


def pulled(name, **login):
    return text_of(Image.from_registry(name, **login))


def is_layer(answer):
    return answer[2].startswith(b"\x1f\x8b")


def test_the_suite_cannot_reach_docker_hub_by_accident():
    for name in ("python:3.12", "docker.io/python"):
        with pytest.raises(sandroom.InvalidRequestError, match="none-in-tests"):
            Image.from_registry(name).build()


def test_each_of_dockers_spellings_is_one_pull(hub, tmp_path):
    text = hub.push("library/snake:3.12")
    (tmp_path / "Dockerfile").write_text(f"FROM --platform=linux/{os.uname().machine} snake:3.12")
    assert text_of(Image.from_dockerfile(tmp_path)) == text
    asked = len(hub.requests(API))
    names = ("docker.io/snake", "index.docker.io/library/snake", f"{API}/library/snake")
    assert len({Image.from_registry(f"{name}:3.12").build().id for name in names}) == 1
    service = {"image": "snake:3.12", "platform": f"linux/{os.uname().machine}"}
    with Compose({"services": {"a": service | {"network_mode": "none"}}}) as services:
        assert services["a"].read_file("/text") == text
    assert len(hub.requests(API)) == asked and hub.counted_pulls == 1
    (for_token,) = hub.requests(AUTH)
    scopes = httpx2.URL(for_token.path).params.get_list("scope")
    assert scopes == ["repository:library/snake:pull"]
    assert hub.sent(CDN, "Authorization") == {None}


def test_looking_again_spends_a_pull_only_if_the_tag_has_moved(hub):
    hub.push("library/moving:1")
    image = Image.from_registry("moving:1")
    assert image.build() == image.build(rebuild=True) and hub.counted_pulls == 1
    text = hub.push("library/moving:1")
    assert text_of(image.build(rebuild=True).id) == text and hub.counted_pulls == 2


def test_a_registry_that_knows_no_head_is_asked_with_get(hub):
    text = hub.push("library/headless:1")
    hub.wrap(API, lambda request, answer: (405, {}, b"") if request.method == "HEAD" else answer)
    assert pulled("headless:1") == text


def test_dockers_media_types_and_an_attestation(hub):
    blobs, docker = Blobs(), "application/vnd.docker"
    image = blobs.image(tar(entry("text", text := os.urandom(8))))
    manifest = json.loads(blobs[image["digest"]])
    manifest["mediaType"] = f"{docker}.distribution.manifest.v2+json"
    manifest["config"]["mediaType"] = f"{docker}.container.image.v1+json"
    manifest["layers"][0]["mediaType"] = f"{docker}.image.rootfs.diff.tar.gzip"
    image = blobs.add("", manifest, platform=image["platform"], mediaType=manifest["mediaType"])
    provenance = blobs.image(tar(entry("text", "provenance")))
    provenance["platform"] = {"os": "unknown", "architecture": "unknown"}
    kind = f"{docker}.distribution.manifest.list.v2+json"
    top = blobs.add("", {"schemaVersion": 2, "mediaType": kind, "manifests": [provenance, image]})
    blobs.push(hub.real.plain, "library/listed", "1", top)
    assert pulled("listed:1") == text


def test_a_token_that_expires_during_a_pull_is_renewed(hub):
    text, respond = hub.push("library/slow:1"), hub.servers[API].respond
    expired = hub.real.issuer.token("repository:library/slow:pull", lifetime=-3600)

    def outlasts_the_first_token(request):
        if hub.requests(CDN) and len(hub.requests(AUTH)) == 1:
            request.headers.replace_header("Authorization", f"Bearer {expired}")
        return respond(request)

    hub.servers[API].respond = outlasts_the_first_token
    assert pulled("slow:1") == text and len(hub.requests(AUTH)) == 2


@pytest.mark.parametrize("cdn", ["resumes", "ignores ranges", "sends another range"])
def test_a_broken_download_goes_on(hub, cdn):
    text, starts = hub.push(f"library/broken:{cdn[0]}", size=8000), []
    respond = hub.servers[CDN].respond

    def breaks(request):
        start = request.headers["Range"]
        if cdn == "ignores ranges":
            del request.headers["Range"]
        elif cdn == "sends another range" and start:
            request.headers.replace_header("Range", "bytes=1-")
        status, headers, body = answer = respond(request)
        if not (start or is_layer(answer)):
            return answer
        starts.append(start)
        if len(body) <= 1000 or (cdn != "resumes" and len(starts) > 1):
            return answer
        request.handler.close_connection = True
        return status, headers | {"Content-Length": len(body)}, body[:1000]

    hub.servers[CDN].respond = breaks
    assert pulled(f"broken:{cdn[0]}") == text
    expected = [None, "bytes=1000-", None][: 2 if cdn == "ignores ranges" else 3]
    if cdn == "resumes":  # which takes more attempts than a download that gets nowhere has
        expected = [None, *(f"bytes={n}000-" for n in range(1, 9))]
    assert starts == expected


def test_a_registry_that_stalls_is_asked_again(hub, servers, monkeypatch):
    text, has_ended = hub.push("library/stalling:1"), threading.Event()
    servers.callback(has_ended.set)
    usual, respond = connections._TIMEOUTS, hub.servers[API].respond

    def recovers(error, failures, pause_after=pulling.pause_after):
        monkeypatch.setattr(connections, "_TIMEOUTS", usual)
        hub.servers[API].respond = respond
        return pause_after(error, failures)

    hub.servers[API].respond = lambda request: has_ended.wait(200) and None
    monkeypatch.setattr(connections, "_TIMEOUTS", usual | {"read": 0.05})
    monkeypatch.setattr(pulling, "pause_after", recovers)
    assert pulled("stalling:1") == text


def test_a_short_retry_after_is_waited_for(hub, capfd, monkeypatch):
    monkeypatch.delenv("SANDROOM_QUIET", raising=False)
    text, busy = hub.push("library/busy:1"), [(429, {"Retry-After": "1"}, b"")]
    hub.wrap(AUTH, lambda request, answer: busy.pop() if busy else answer)
    assert pulled("busy:1") == text
    assert "429 Too Many Requests for its token; trying again in 1 s" in capfd.readouterr().err


def test_a_spent_pull_limit_is_named_and_dockers_login_gets_past_it(hub, tmp_path, monkeypatch):
    text = hub.push("library/limited:1")
    spent = {"Retry-After": 19800, "RateLimit-Limit": "100;w=21600"}

    def limits(request, answer):
        is_anonymous = BASIC not in hub.sent(AUTH, "Authorization")
        return (429, spent, b"") if is_anonymous and request.method == "GET" else answer

    hub.wrap(API, limits)
    words = r"Docker Hub's pull limit of 100 pulls in 6 hours .* 5\.5 hours\.\n.*`docker login`"
    with pytest.raises(ImageError, match=words):
        pulled("limited:1")
    assert hub.counted_pulls == 1
    logins = {"auths": {"https://index.docker.io/v1/": {"auth": BASIC[6:]}}}
    (tmp_path / "config.json").write_text(json.dumps(logins))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    assert pulled("limited:1") == text and hub.sent(CDN, "Authorization") == {None}


def test_mirrors_come_first_and_get_no_login(hub, restart):
    restart(registry_mirrors=f"https://gone.test/, {MIRROR}")
    text = hub.push("library/mirrored:1")
    assert pulled("mirrored:1") == text and API not in hub.looked_up
    text, login = hub.push("team/private:1"), {"username": "bot", "password": "made-up"}
    hub.wrap(MIRROR, lambda *_: (401, {"WWW-Authenticate": "Basic"}, b""))
    with pytest.raises(ForbiddenError, match=r"needs a login.* gone\.test failed.* mirror\.test"):
        pulled("team/private:1")
    assert pulled("team/private:1", **login) == text
    assert hub.sent(MIRROR, "Authorization") == {None}


@pytest.fixture
def docker_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(docker_daemon, "SYSTEM_FOLDER", tmp_path)
    return tmp_path


def test_dockers_own_mirrors_are_used(hub, docker_folder):
    text = hub.push("library/of-daemon:1")
    stated = {"registry-mirrors": [f"https://{MIRROR}"]}
    (docker_folder / "daemon.json").write_text(json.dumps(stated))
    assert pulled("of-daemon:1") == text and not hub.requests(API)


@pytest.mark.parametrize("how", ["certs.d", "untrusted", "plain", "range"])
def test_a_company_registry_as_docker_is_set_up_for_it(real, servers, internet, docker_folder, how):
    import trustme

    hub, company = Hub(real, servers), trustme.CA()
    text, tls = hub.push(f"team/app:{how}"), how in ("certs.d", "untrusted")
    server = servers.start(hub._plain, tls=tls, name="own.test", authority=company)
    internet.names["own.test"], name = ["10.0.0.1"], f"{server.rule}/team/app:{how}"
    with pytest.raises(sandroom.ImageError, match="SSL"):
        pulled(name)
    if how == "certs.d":
        (folder := docker_folder / "certs.d" / server.rule).mkdir(parents=True)
        company.cert_pem.write_to_path(folder / "ca.crt")
        issued = company.issue_cert("developer.test")
        issued.cert_chain_pems[0].write_to_path(folder / "client.cert")
        issued.private_key_pem.write_to_path(folder / "client.key")
        company.configure_trust(server.socket.context)
        server.socket.context.verify_mode = ssl.CERT_REQUIRED
        with pytest.raises(sandroom.ImageError):
            call("hal", PullImage(reference=name), TenantPolicy(allow=("*:*", "10.0.0.1:*")))
        assert not server.requests
    else:
        stated = {"insecure-registries": ["10.0.0.0/8" if how == "range" else server.rule]}
        (docker_folder / "daemon.json").write_text(json.dumps(stated))
        with pytest.raises(sandroom.ImageError, match="only over verified TLS"):
            pulled(name, username="bot", password="made-up")
        assert not server.requests
    assert pulled(name) == text


def test_a_mirror_with_a_damaged_layer_is_passed_over(hub, restart):
    restart(registry_mirrors=MIRROR)
    text = hub.push("library/damaged:1")
    hub.wrap(MIRROR, lambda _, answer: answer[2][::-1] if is_layer(answer) else answer)
    assert pulled("damaged:1") == text and hub.counted_pulls == 1


def test_a_stored_image_wins_and_a_slip_in_its_name_pulls_nothing(hub, tmp_path):
    def start_from(name):
        (tmp_path / "Dockerfile").write_text(f"FROM {name}")
        return text_of(Image.from_dockerfile(tmp_path))

    (tmp_path / "text").write_text("own")
    Image("scratch").copy(tmp_path / "text", "/text").build("docker.io/acme/tools:1")
    strangers = {name: hub.push(name) for name in ("acme/tools:1", "acme/tool:1", "acme/db:1")}
    assert start_from("acme/tools:1") == b"own"
    for slip in ("acme/tool:1", "acme/tools:2"):
        with pytest.raises(NotFoundError, match=r"line 1: .*'docker.io/acme/tools:1' was built"):
            start_from(slip)
    assert not hub.looked_up
    assert start_from("docker.io/acme/tool:1") == strangers["acme/tool:1"]
    assert start_from("acme/tool:1") == strangers["acme/tool:1"]  # now that it was asked for
    Image.from_registry("acme/db:1").build("acme/db:2")  # which was not built here
    text = hub.push("acme/db:3")
    assert start_from("acme/db:3") == text
    Image.remove("acme/db:2")
    Image.remove("acme/tools:1")
    assert start_from("acme/tools:1") == strangers["acme/tools:1"]


def test_a_tenant_needs_every_host_of_the_pull(hub, restart):
    restart(registry_mirrors=MIRROR)
    hub.push("library/terms:1")
    pull, allowed = PullImage(reference="terms:1"), ()
    for host in (API, AUTH, CDN):
        with pytest.raises(ForbiddenError, match=f"allow '{host}'"):
            call("gil", pull, TenantPolicy(allow=allowed))
        assert set(hub.looked_up) == set(allowed)
        allowed += (host,)
    public, hub.addresses[CDN] = hub.addresses[CDN], "10.0.0.1"
    with pytest.raises(ForbiddenError, match="not at a public address"):
        call("gil", pull, TenantPolicy(allow=allowed))
    assert "10.0.0.1" not in hub.dialled
    hub.addresses[CDN] = public
    assert call("gil", pull, TenantPolicy(allow=allowed)).base == "own"


@pytest.mark.parametrize("tls", [False, True])
def test_behind_a_proxy_a_host_in_no_proxy_is_dialled_at_its_checked_address(
    hub, servers, monkeypatch, tls
):
    tunnel = tunnels_to({f"{name}:443": each.server_port for name, each in hub.servers.items()})
    hub.push(f"library/proxied:{tls}")
    proxy = servers.start(tunnel, name="127.0.0.1", tls=tls)
    monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//bot:made-up@"))
    monkeypatch.setenv("no_proxy", CDN)
    pull = PullImage(reference=f"proxied:{tls}")
    hub.addresses[AUTH] = "10.0.0.1"
    with pytest.raises(ForbiddenError, match=f"{AUTH}.* not at a public address"):
        call("hal", pull, TenantPolicy())
    assert [request.path for request in proxy.requests] == [f"{API}:443"]
    del hub.addresses[AUTH]  # behind a proxy, outside names often do not resolve
    assert call("hal", pull, TenantPolicy()).base == "own"
    assert {request.path for request in proxy.requests} == {f"{API}:443", f"{AUTH}:443"}
    assert {request.headers["Proxy-Authorization"] for request in proxy.requests} == {BASIC}
    assert hub.dialled == [hub.addresses[CDN]] * hub.looked_up.count(CDN) != []
