"""The host's proxies, certificates and redirecting registries serve rooms with nothing more set."""

import asyncio
import base64
import io
import json
import os
import ssl
import tarfile

import pytest
import trustme
from support import eventually, make_wheel, need, serve_folder
from support.proxies import PASSWORD, USER, Microsocks, Tinyproxy, tunnels_to

from sandroom import Client, Network, Room, Secret, UnauthorizedError
from sandroom.api.rules import parse_rule
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import Tenant, TenantPolicy
from sandroom.images.tools import conda
from sandroom.network import conda_settings, proxy_settings, registries, tool_settings
from sandroom.network.client_settings import ANY_HOST, ClientSettings
from sandroom.network.dialer import Dialer
from sandroom.network.egress import Egress
from sandroom.network.policy import Destination, Policy, Refusal
from sandroom.network.trust import host_trust
from sandroom.rooms.resolve import resolve
from sandroom.storage.bucket import Bucket
from sandroom.walls.catalog import BASE

LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


@pytest.fixture(scope="module")
def socks():
    with Microsocks() as started:
        yield started


@pytest.fixture(scope="module")
def tiny():
    with Tinyproxy() as started:
        yield started


@pytest.fixture
def host(servers, tmp_path, monkeypatch):
    """Empties the tools' settings. It gives a function that chooses which tools are read."""
    for name in list(os.environ):
        if name.lower().startswith(("pip_", "uv_", "npm_config_", "ssl_client_cert")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("npm_config_userconfig", str(tmp_path / "npmrc"))
    monkeypatch.setenv("npm_config_globalconfig", str(tmp_path / "global-npmrc"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))

    def read_only(*names, **others):
        tools = {name: tool_settings._TOOLS[name] for name in names}
        monkeypatch.setattr(tool_settings, "_TOOLS", tools | others)

    return read_only


@pytest.fixture
def company(tmp_path):
    """An authority that only the tools' own settings can name."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "company.pem")
    issued = authority.issue_cert("developer.test")
    issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    return authority


def local(servers, respond=lambda _: b"hello", **options):
    return servers.start(respond, name="127.0.0.1", **options)


def ask_for_certificates(server, authority):
    authority.configure_trust(server.socket.context)
    server.socket.context.verify_mode = ssl.CERT_OPTIONAL


def remembering_clients(respond):
    def remember(request):
        request.has_certificate = bool(request.handler.connection.getpeercert())
        return respond(request)

    return remember


def curl(room, *arguments):
    return room.exec(["curl", "-sS", *arguments]).stdout


def all_that_is_seen(room):
    inside = room.exec("env; grep -rs '' /.sandroom/config").stdout
    return inside + json.dumps([event.detail for event in room.events()])


def test_pip_with_a_proxy_certificates_and_files_elsewhere(host, servers, company, tiny, tmp_path):
    name = f"tiny{os.urandom(4).hex()}"
    wheel = make_wheel(tmp_path / "index" / name, name, "answer = 42")
    secure = {"tls": True, "authority": company}
    files = local(servers, remembering_clients(lambda _: wheel.read_bytes()), **secure)

    def respond(request):
        if not (request.headers["Authorization"] == f"Basic {LOGIN}" and request.has_certificate):
            return 401, {}, b""
        if request.path.endswith(".whl"):
            return 302, {"Location": f"{files.url}/blob?signature=CANARY"}, b""
        return serve_folder(tmp_path / "index")(request)

    index = local(servers, remembering_clients(respond), **secure)
    for server in (index, files):
        ask_for_certificates(server, company)
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login {USER} password {PASSWORD}")
    (tmp_path / "pip.conf").write_text(
        f"[global]\nproxy = http://127.0.0.1:9\n"
        f"cert = {tmp_path}/company.pem\nclient-cert = {tmp_path}/client.pem\n"
        f"[install]\nproxy = {tiny.url('http')}\nindex-url = {index.url}/\n"
        f"extra-index-url = {index.url}/\nfind-links = {tmp_path}/absent\n"  # not the machine's
    )
    host("pip")
    with Room(packages=[name], network=Network(registries=True)) as room:
        assert room.run(f"import {name}; {name}.answer").value == 42
        result = room.exec(f"pip download --disable-pip-version-check {name}", timeout=240)
        assert result.ok, result.stderr
        assert "CANARY" not in all_that_is_seen(room)
    eventually(lambda: tiny.has_led_to(index.rule) and tiny.has_led_to(files.rule))
    assert files.requests
    assert not any(r.headers["Authorization"] or r.has_certificate for r in files.requests)


def test_npm_with_socks_a_scope_and_a_token(host, servers, company, socks, tmp_path):
    need("npm")
    manifest, package = {"name": "@own/tiny", "version": "1.0.0"}, io.BytesIO()
    with tarfile.open(fileobj=package, mode="w") as archive:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(json.dumps(manifest))
        archive.addfile(entry, io.BytesIO(json.dumps(manifest).encode()))

    def respond(request):
        if request.headers["Authorization"] != "Bearer token-CANARY":
            return 401, {}, b""
        if request.path.endswith(".tgz"):
            return package.getvalue()
        version = manifest | {"dist": {"tarball": f"{registry.url}/npm/tiny.tgz"}}
        return json.dumps(manifest | {"versions": {"1.0.0": version}}).encode()

    registry = local(servers, respond, tls=True, authority=company)
    (tmp_path / "npmrc").write_text(
        f"@own:registry={registry.url}/npm/\n//{registry.rule}/:_authToken=token-CANARY\n"
        f"https-proxy={socks.url('socks5h')}\nca={json.dumps(company.cert_pem.bytes().decode())}\n"
        f"registry={local(servers).url}\n"
    )
    host("npm")
    with Room(network=Network(registries=True)) as room:
        result = room.exec(["sh", "-c", "npm install @own/tiny@1.0.0"], timeout=240)
        assert result.ok, result.stderr
        seen = all_that_is_seen(room)
        assert "_authToken" in seen and "CANARY" not in seen
    eventually(lambda: socks.has_led_to(registry.rule))


def test_apts_proxy_and_login(host, servers, tiny, tmp_path, monkeypatch):
    need("apt-config")
    source = local(servers)
    (tmp_path / "sources.list").write_text(f"deb {source.url} ./")
    (tmp_path / "apt.conf").write_text(f'Acquire::http::Proxy::127.0.0.1 "{tiny.url("http")}";')
    (tmp_path / "auth.conf").write_text(f"machine {source.url} login {USER} password {PASSWORD}")
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setattr(registries, "APT_FOLDER", tmp_path)
    host("apt")
    with Room(network=Network(registries=True)) as room:
        assert "CANARY" not in room.read_file("/etc/apt/sources.list").decode()
        url = "$(cut -d' ' -f2 /etc/apt/sources.list)/Release"
        assert room.exec(f"curl -s {url}").stdout == "hello"
    assert "tinyproxy" in source.requests[0].headers["Via"]
    assert source.requests[0].headers["Authorization"] == f"Basic {LOGIN}"


@pytest.mark.parametrize("setting", ["pip.conf", "npmrc"])
def test_a_tools_authority_is_trusted_in_any_room(
    host, servers, internet, company, tmp_path, monkeypatch, setting
):
    site = servers.start(tls=True, name="site.test", authority=company)
    proxy = local(servers, tunnels_to({"site.test:443": site.server_port}), tls=True)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    with Room(network=Network(["site.test"])) as room:
        assert room.exec("curl https://site.test").exit_code == 60
    damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    (tmp_path / "both.pem").write_text(damaged + (tmp_path / "company.pem").read_text())
    key = "[global]\ncert" if setting == "pip.conf" else "cafile"
    (tmp_path / setting).write_text(f"{key} = {tmp_path}/both.pem")
    for rule in ("site.test", "GET site.test"):
        with Room(network=Network([rule])) as room:
            assert curl(room, "https://site.test") == "hello"


@pytest.mark.parametrize("is_verified", [True, False])
def test_a_login_goes_only_to_its_registry_over_verified_tls(
    host, servers, internet, company, tmp_path, is_verified
):
    def respond(request):
        is_refused = request.path.endswith("private") and not request.headers["Authorization"]
        return (401, {}, b"") if is_refused else b"hello"

    name = "index.test" if is_verified else "other.test"
    index = servers.start(remembering_clients(respond), tls=True, name=name)
    ask_for_certificates(index, company)
    internet.names["index.test"], rule = ["11.0.0.1"], f"index.test:{index.server_port}"

    def add(found):
        own, unverified = (str(tmp_path / "client.pem"), None), [] if is_verified else [ANY_HOST]
        found.client = ClientSettings(certificate=own, unverified=frozenset(unverified))
        found.env["SITE"] = found.allow_url(f"https://{USER}:{PASSWORD}@{rule}/own")[:-4]

    host(own=add)
    secrets = {"KEY": Secret("the real value", hosts=[rule])}
    with Room(network=Network([rule], registries=True), secrets=secrets) as room:
        answers = room.exec("curl -s $SITE/own/a $SITE/other --next -d data $SITE/own/a").stdout
        assert answers == "hello" * 3
        sent = [(r.headers["Authorization"], r.has_certificate) for r in index.requests]
        login = f"Basic {LOGIN}" if is_verified else None
        assert sent == [(login, True), (None, True), (None, False)]
        assert "only under the path" in room.exec("curl -s $SITE/private").stdout
        private = room.exec("curl -s $SITE/own/private").stdout
        assert ("hello" if is_verified else "pip's cert or npm's cafile") in private
        with_key = room.exec('curl -sH "Key: $KEY" $SITE').stdout
        assert ("hello" if is_verified else "verified") in with_key


def test_a_room_cannot_steer_a_redirect(host, servers, internet):
    files, canary = servers.start(name="files.test"), servers.start(name="canary.test")
    inner = f"http://inner.test:{canary.server_port}/"
    files.respond = lambda r: (302, {"Location": canary.url}, b"") if "on" in r.path else b"file"

    def respond(request):
        chosen = request.path.partition("to=")[2] or request.headers["X-Forwarded-Host"]
        usual = inner if request.path == "/inner" else files.url + request.path
        return 302, {"Location": f"http://{chosen}/" if chosen else usual}, b""

    index, public = (servers.start(respond, name=name) for name in ("index.test", "public.test"))
    internet.names |= {f"{name}.test": ["11.0.0.1"] for name in ("files", "canary", "index")}
    internet.names |= {"public.test": ["11.0.0.1"], "inner.test": ["10.0.0.1"]}

    def add(found):
        found.allow_url(index.url)
        found.allow_url(public.url, is_default=True)

    host(own=add)
    with Room(network=Network(registries=True)) as room:
        assert curl(room, "-r", "1-2", "-A", "own", f"{index.url}/a") == "file"
        header = f"X-Forwarded-Host: {canary.rule}"
        assert "may not reach" in curl(room, "-L", "-H", header, f"{index.url}/a")
        steered = (f"{index.url}/b?to={canary.rule}", f"{index.url}/to={canary.rule}")
        for url in (*steered, f"{index.url}/on", f"{public.url}/c"):
            assert "may not reach" in curl(room, "-L", url)
        assert "not a public address" in curl(room, f"{index.url}/inner")
        assert "may not reach" in curl(room, f"{files.url}/a")
        targets = [event.detail["target"] for event in room.events(type="network.request")]
        assert f"GET {files.url}/a" in targets
    assert not canary.requests and "canary.test" not in internet.looked_up
    assert [request.path for request in files.requests] == ["/a", "/on"]
    assert {request.headers["User-Agent"] for request in files.requests} == {"sandroom"}
    assert set(files.requests[0].headers) == {"Host", "User-Agent", "Accept", "Accept-Encoding"}


@pytest.mark.parametrize("scheme", ["http", "socks5", "socks5h"])
def test_each_kind_of_proxy(servers, socks, tiny, monkeypatch, scheme):
    proxy = tiny if scheme == "http" else socks
    plain, secure = local(servers), local(servers, tls=True)
    monkeypatch.setattr("sandroom.network.dialer.is_loopback", lambda _: False)
    monkeypatch.setenv("ALL_PROXY", proxy.url(scheme))
    with Room(network=Network([plain.rule, secure.rule])) as room:
        assert curl(room, "--noproxy", "", plain.url, secure.url) == "hellohello"
    eventually(lambda: proxy.has_led_to(plain.rule) and proxy.has_led_to(secure.rule))
    monkeypatch.setenv("ALL_PROXY", proxy.url(scheme, "wrong-CANARY"))
    with Room(network=Network([secure.rule])) as room:
        error = room.exec(["curl", "-sv", "--noproxy", "", secure.url]).stderr
        assert "the host's proxy" in error and "CANARY" not in error + all_that_is_seen(room)


def test_a_socks_proxy_gets_the_address_that_was_checked(servers, internet, socks, monkeypatch):
    server = local(servers)
    internet.names["a.site.test"] = ["127.0.0.1"]
    monkeypatch.setenv("ALL_PROXY", socks.url("socks5h"))
    to, rules = Destination("a.site.test", server.server_port), [parse_rule("*.site.test:*")]

    async def reach():
        (await Dialer(host_trust()).open(Policy(rules), to, tls=False)).sock.close()

    with pytest.raises(Refusal, match="not a public address"):
        asyncio.run(reach())
    rules.append(parse_rule(server.rule))
    asyncio.run(reach())
    eventually(lambda: socks.has_led_to(server.rule))


def test_the_guard_holds_where_only_the_proxy_resolves_names(servers, internet, monkeypatch):
    real = servers.start(tls=True, name="real.test")
    ports = dict.fromkeys(["real.test:443", "pointed.test:443"], real.server_port)
    proxy = local(servers, tunnels_to(ports))
    monkeypatch.setenv("ALL_PROXY", proxy.url.replace("//", f"//{USER}:{PASSWORD}@"))
    refused = ["169.254.169.254", "10.0.0.1", "metadata.google.internal", "wiki", "a.corp"]
    with Room(network=Network(["*", "named.test", "metadata.google.internal"])) as room:
        urls = [f"http://{name}/" for name in (*refused, "pointed.test")]
        assert curl(room, *urls).count("Sandroom:") == len(urls)
        assert [request.path for request in proxy.requests] == ["pointed.test:443"]
        answers = curl(room, "http://real.test/", "http://named.test/", "https://real.test/")
        assert answers.count("forwarded") == 2 and answers.endswith("hello")
        assert "Proxy-Authorization" in answers and LOGIN.rstrip("=") not in answers
    assert not internet.dialled


def test_only_the_operator_vouches_for_a_tenants_names():
    tenant = Tenant("a", TenantPolicy(allow=("*", "listed.test")))
    egress = Egress(None, None, None)
    egress.operator_allow = resolve("id", tenant, RoomSpec(), BASE).operator_allow
    egress.set_network(Network(["listed.test", "own.test"]))
    assert egress.policy.vouches_for(Destination("listed.test", 80))
    assert not egress.policy.vouches_for(Destination("own.test", 80))


def test_a_bucket_through_socks(servers, socks, monkeypatch):
    store = local(servers, lambda _: b"stored")
    monkeypatch.setattr(proxy_settings, "is_loopback", lambda _: False)
    monkeypatch.setenv("ALL_PROXY", socks.url("socks5h"))
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up")
    bucket = Bucket(f"{store.url}/rooms")
    assert [b"".join(bucket.read(name)) for name in "ab"] == [b"stored"] * 2
    eventually(lambda: socks.has_led_to(store.rule))


def test_the_remote_client_through_socks(servers, socks, monkeypatch):
    error = {"code": "unauthorized", "message": "It has arrived.", "hint": ""}
    server = local(servers, lambda _: (401, {}, json.dumps({"error": error}).encode()), tls=True)
    monkeypatch.setattr(proxy_settings, "is_loopback", lambda _: False)
    monkeypatch.setenv("ALL_PROXY", socks.url("socks5"))
    with Client(server.url, "made-up") as client, pytest.raises(UnauthorizedError, match="arrived"):
        client.rooms()
    eventually(lambda: socks.has_led_to(server.rule))


def test_sandrooms_own_downloads_use_pips_proxy_and_authority(
    host, servers, company, tmp_path, monkeypatch
):
    name = conda_settings.conda_forge_url().split("/")[2]
    channel = servers.start(lambda _: (404, {}, b""), tls=True, name=name, authority=company)
    proxy = local(servers, tunnels_to({f"{name}:443": channel.server_port}), tls=True)
    monkeypatch.setattr(conda_settings, "_config_files", list)
    settings = f"[global]\nproxy = {proxy.url}\ncert = {tmp_path}/company.pem"
    (tmp_path / "pip.conf").write_text(settings)
    (tmp_path / "prefix").mkdir()
    assert asyncio.run(conda.install(tmp_path / "prefix", "absent"))
    assert channel.requests[0].path.startswith("/conda-forge/")
