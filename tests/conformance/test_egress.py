"""The proxy, with real clients in a room and servers on loopback."""

import gzip
import io
import json
import os
import socket
import tarfile
import threading

import pytest
import trustme
from support import HOST, eventually, git, make_wheel, must, need, serve_folder
from support.packages import apt_repository
from websockets.sync.server import serve

import sandroom
from sandroom import Network, Room, Secret

pytestmark = [
    pytest.mark.host_side,
    pytest.mark.not_in_cluster("the server must share the test's loopback"),
]

RAW = """
import socket
def raw(data):
    with socket.create_connection(("127.0.0.1", 31280)) as s:
        s.sendall(data.encode()); s.shutdown(socket.SHUT_WR)
        return s.makefile(errors="replace").read()
"""


@pytest.fixture(params=["http", "tunnel", "inspected"])
def opened(request, servers):
    """Starts a server and a room that may reach it, in each way that the proxy carries traffic."""

    def start(respond=lambda request: b"hello", **options):
        server = servers.start(respond, tls=request.param != "http")
        rule = server.rule + "/*" * (request.param == "inspected")
        return server, servers.enter_context(Room(network=Network([rule]), **options))

    return start


def test_curl_and_urllib(opened):
    server, room = opened()
    assert room.exec(["curl", "-sS", server.url]).stdout == "hello"
    assert (
        room.run(f"import urllib.request as u; u.urlopen('{server.url}').read().decode()").value
        == "hello"
    )
    assert server.requests[0].headers["Host"] == server.rule
    assert "Proxy-Connection" not in server.requests[0].headers


def test_node_fetch(opened):
    need("node")
    server, room = opened()
    result = room.exec(
        ["node", "-e", f"fetch('{server.url}').then(r => r.text()).then(console.log)"]
    )
    assert result.stdout == "hello\n", result.stderr


def test_pip(opened, tmp_path):
    make_wheel(tmp_path / "index/tiny", "tiny")
    server, room = opened(serve_folder(tmp_path / "index"))
    trusted = f"--trusted-host {HOST}" * server.url.startswith("http:")  # pip's own rule for http
    result = room.exec(f"pip install -i {server.url} {trusted} tiny && python -c 'import tiny'")
    assert result.ok, result.stderr


def npm_registry(request):
    package = io.BytesIO()
    manifest = {"name": "tiny", "version": "1.0.0"}
    with tarfile.open(fileobj=package, mode="w") as archive:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(json.dumps(manifest))
        archive.addfile(entry, io.BytesIO(json.dumps(manifest).encode()))
    if request.path.endswith(".tgz"):
        return package.getvalue()
    version = manifest | {"dist": {"tarball": f"{request.handler.server.url}/tiny.tgz"}}
    index = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    return json.dumps(index).encode()


def test_npm(opened):
    need("npm")
    server, room = opened(npm_registry)
    result = room.exec(f"npm install --registry {server.url} tiny && ls node_modules")
    assert result.stdout.endswith("tiny\n"), result.stderr


def test_git(opened, tmp_path):
    git(tmp_path, "init", "-q", "work")
    git(tmp_path / "work", "commit", "--allow-empty", "-m", "the subject")
    git(tmp_path / "work", "update-server-info")
    server, room = opened(serve_folder(tmp_path / "work/.git"))
    result = room.exec(f"git clone -q {server.url}/ copy && git -C copy log --format=%s")
    assert result.stdout == "the subject\n", result.stderr


def test_apt(needs_root_user, opened, tmp_path):
    need("apt-get", "dpkg-deb")
    server, room = opened(apt_repository(tmp_path, "from-apt"))
    room.write_file("/etc/apt/sources.list", f"deb [trusted=yes] {server.url} ./", user="root")
    result = room.exec("apt-get update && apt-get install -y tiny && cat /from-apt", user="root")
    assert result.stdout.endswith("installed"), result.stderr


def test_with_registries_apt_installs_over_the_hosts_files(
    needs_root_user, servers, tmp_path, monkeypatch
):
    need("apt-get", "dpkg-deb")
    server = servers.start(apt_repository(tmp_path, "usr/bin/factor"))
    (tmp_path / "sources.list").write_text(
        f"deb [trusted=yes] http://127.0.0.1:{server.server_port} ./"
    )
    monkeypatch.setattr("sandroom.network.registries.APT_FOLDER", tmp_path)
    with Room(network=Network(registries=True)) as room:
        install = "apt-get update && apt-get install -y tiny && cat /usr/bin/factor"
        result = room.exec(install, user="root", timeout=200)
        assert result.stdout.endswith("installed"), result.stderr
    assert must("/usr/bin/factor", "6") == "6: 2 3\n"


@pytest.mark.vm_sample
def test_large_and_chunked_bodies_arrive_whole(opened):
    server, room = opened(lambda request: request.body)
    data = os.urandom(5 << 20)
    for framing in ([], ["-H", "Transfer-Encoding: chunked"]):
        command = ["curl", "-sS", "--data-binary", "@-", *framing, server.url]
        assert room.exec(command, stdin=data).stdout_bytes == data


@pytest.mark.parametrize(
    ("response", "body"),
    [
        (
            b"HTTP/1.1 200\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n2\r\nbc\r\n0\r\n\r\n",
            "abc",
        ),
        (b"HTTP/1.0 200 OK\r\n\r\nuntil the end", "until the end"),
        (b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 204 Nothing\r\n\r\n", ""),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut", None),
        (b"HTTP/1.1 101 Unasked\r\nUpgrade: h2c\r\n\r\n", None),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("tls", [False, True])
def test_each_way_that_a_response_ends(servers, tls, response, body):
    server = servers.start(lambda request: request.handler.connection.sendall(response), tls=tls)
    with Room(network=Network([server.rule + "/*"])) as room:
        for version in ("--http1.1", "--http1.0"):
            result = room.exec(["curl", "-sSf", version, server.url])
            assert (result.stdout if result.ok else None) == body, result.stderr


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("inspected", [False, True])
def test_websockets(servers, tls, inspected):
    import websockets

    def echo(connection):
        for message in connection:
            connection.send(message.upper())

    context = servers.tls_context() if tls else None
    server = servers.enter_context(serve(echo, "127.0.0.1", 0, ssl=context))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"{HOST}:{server.socket.getsockname()[1]}"
    client = sandroom.Mount(os.path.dirname(websockets.__file__), "websockets")
    with Room(network=Network([address + "/chat" * inspected]), mounts=[client]) as room:
        # The sync client uses one TLS connection from two threads, which can hang OpenSSL.
        cell = room.run(
            "from websockets.asyncio.client import connect\n"
            f"async with connect('ws{'s' * tls}://{address}/chat') as c:\n"
            "    await c.send('hi'); print(await c.recv())"
        )
        assert cell.stdout == "HI\n", cell.error


@pytest.mark.vm_sample
def test_a_refusal_names_the_missing_rule_and_the_server_sees_nothing(servers):
    plain, secure = servers.start(), servers.start(tls=True)
    with Room(network=Network()) as room:
        assert f"missing rule is '{plain.rule}'" in room.exec(["curl", "-s", plain.url]).stdout
        refused = room.run(f"import urllib.request as u; u.urlopen('{secure.url}')")
        assert f"missing rule is '{secure.rule}'" in refused.error.message
        assert not plain.requests and not secure.requests
        room.set_network(Network([plain.rule]))
        assert room.exec(["curl", "-s", plain.url]).stdout == "hello"
        assert not room.exec(["curl", "-s", secure.url]).ok
        assert not room.exec(f"curl -s --noproxy '*' http://127.0.0.1:{plain.server_port}").ok


def test_the_network_can_be_opened_after_the_start(servers, room):
    server = servers.start(tls=True)
    room.run("import urllib.request")
    room.set_network(Network([f"GET {server.rule}"]))
    assert room.run(f"urllib.request.urlopen('{server.url}').status").value == 200


@pytest.mark.parametrize("tls", [False, True])
def test_rules_by_method_and_path(servers, tls):
    server = servers.start(tls=tls)
    with Room(network=Network([f"GET {server.rule}/v1/*"])) as room:

        def status(path, *flags):
            report = ["-so", "/dev/null", "-w", "%{http_code}", "--path-as-is"]
            return room.exec(["curl", *report, *flags, server.url + path]).stdout

        assert status("/v1/items?q=1") == status("/v1/a", "-p") == "200"
        for path in (
            "/v2",
            "/v1",
            "/v1/../admin",
            "/v1/%2e%2e/admin",
            "/v1/..;/admin",
            "/v1/.%09./a",
            "/v1/%25252e%25252e/a",
        ):
            assert status(path) == status(path, "-p") == "403"
        assert status("/v1/items", "-XPOST") == "403"
        assert status("/v1/items", "-H", "Host: other.example") == "421"
    assert len(server.requests) == 2


def test_narrowing_the_rules_cuts_what_is_open(opened):
    release = threading.Event()
    server, room = opened(lambda request: release.wait(30) and b"late")
    waiting = room.spawn(["curl", "-s", server.url])
    eventually(lambda: server.requests)
    room.set_network(Network())
    assert not waiting.wait(20).ok
    release.set()


def test_abandoned_requests_do_not_block_later_ones(servers, monkeypatch):
    monkeypatch.setattr("sandroom.rooms.doors.proxy._MAX_CONNECTIONS", 3)
    release = threading.Event()
    stalled, healthy = servers.start(lambda request: release.wait(60) and b""), servers.start()
    with Room(network=Network([stalled.rule, healthy.rule])) as room:
        room.exec(f"for n in 1 2 3; do curl -m 0.5 {stalled.url}; done")
        assert room.exec(["curl", "-m", "20", healthy.url]).stdout == "hello"
    release.set()


def test_budgets(servers):
    server = servers.start(lambda request: bytes(1 << 20), tls=True)
    with Room(network=Network([server.rule + "/*"], max_requests=2)) as room:
        result = room.exec(f"curl -so /dev/null -w '%{{http_code}} ' '{server.url}/[1-3]'")
        assert result.stdout == "200 200 429 " and len(server.requests) == 2
    for rule in (server.rule, server.rule + "/*"):
        with Room(network=Network([rule], max_bytes="1.5MiB")) as room:
            assert room.exec(["curl", "-s", server.url]).ok
            cut = room.exec(["curl", "-s", server.url])
            assert not cut.ok and len(cut.stdout_bytes) <= 1 << 19


def test_a_malformed_request_is_refused_and_opens_nothing(servers):
    server = servers.start()
    start = f"POST {server.url}/ HTTP/1.1\r\nHost: {server.rule}\r\n"
    with Room(network=Network([server.rule])) as room:
        room.run(RAW)
        for request in (
            "nonsense\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a\r\n\r\n",
            f"GET ftp://{server.rule}/ HTTP/1.1\r\nHost: a\r\n\r\n",
            f"GET http://{server.rule}@other.example/ HTTP/1.1\r\nHost: a\r\n\r\n",
            f"CONNECT {HOST} HTTP/1.1\r\nHost: a\r\n\r\n",
            start + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
            start + "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
            start + f"Host: {server.rule}\r\n\r\n",
            start + "X: " + "a" * 200_000,
        ):
            assert room.run(f"raw({request!r})").value.startswith("HTTP/1.1 4"), request[:80]
        assert not server.requests
        assert room.run(f"raw({start + chr(13) + chr(10)!r})").value.endswith("hello")


def test_a_tunnel_can_follow_a_plain_request_on_one_connection(servers):
    plain, secure = (servers.start(lambda request: b"hello", tls=tls) for tls in (False, True))
    code = f"""
import http.client, ssl
client = http.client.HTTPConnection("127.0.0.1", 31280)
client.request("GET", "{plain.url}")
first = client.getresponse().read()
client.sock.sendall(b"CONNECT {secure.rule} HTTP/1.1\\r\\n\\r\\n")
client.sock.recv(99)
client.sock = ssl.create_default_context().wrap_socket(client.sock, server_hostname="{HOST}")
client.request("GET", "/", headers={{"Host": "{secure.rule}"}})
(first + client.getresponse().read()).decode()
"""
    with Room(network=Network([plain.rule, f"{secure.rule}/*"])) as room:
        assert room.run(code).value == "hellohello"


def test_an_untrusted_or_misnamed_certificate_is_refused(servers):
    good = servers.start(tls=True)
    bad = [
        servers.start(tls=True, authority=trustme.CA()),
        servers.start(tls=True, name="other.example"),
    ]
    urls = [f"https://{HOST}:{server.server_port}/*" for server in (good, *bad)]
    with Room(network=Network(urls)) as room:
        answers = [room.exec(["curl", "-sk", url]).stdout for url in urls]
    assert answers[0] == "hello" and all("not trusted" in answer for answer in answers[1:])
    assert not any(server.requests for server in bad)


def test_strict_tls_settings_accept_the_proxy(servers):
    server = servers.start(tls=True)
    with Room(network=Network([server.rule + "/*"])) as room:
        cell = room.run(  # the defaults of Python 3.13
            "import ssl, urllib.request; context = ssl.create_default_context()\n"
            "context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN\n"
            f"urllib.request.urlopen('{server.url}', context=context).status"
        )
        assert cell.value == 200, cell.error


def test_names_are_judged_before_lookup_and_addresses_before_dialling(servers, internet):
    port = servers.start().server_port
    internet.names |= {"a.example.com": ["11.1.1.1"], "b.example.com": ["11.1.1.1", "10.0.0.1"]}
    with Room(network=Network([f"*.example.com:{port}"])) as room:

        def get(name):
            return room.exec(f"curl -s http://{name}:{port}").stdout

        assert "may not reach" in get("example.org") and internet.looked_up == []
        assert f"'10.0.0.1:{port}'" in get("b.example.com") and internet.dialled == []
        assert get("A.Example.COM.") == "hello" and internet.dialled == ["11.1.1.1"]
        room.set_network(Network([f"*.example.com:{port}", f"10.0.0.1:{port}"]))
        assert get("b.example.com") == "hello"


def test_a_secret_is_not_sent_in_clear_to_an_outside_host(servers, internet):
    plain, secure = (servers.start(tls=tls, name="api.example.com") for tls in (False, True))
    internet.names["api.example.com"] = ["11.1.1.1"]
    secrets = {"KEY": Secret("real-value", ["api.example.com"])}
    with Room(network=Network([plain.rule, secure.rule]), secrets=secrets) as room:
        for tunnelled in ("", "-p"):
            assert "HTTPS" in room.exec(f'curl -s {tunnelled} -H "X: $KEY" {plain.url}').stdout
        room.exec(f'curl -s -H "X: $KEY" {secure.url}')
    assert not plain.requests and secure.requests[0].headers["X"] == "real-value"


def test_the_hosts_own_proxy_is_used(servers, internet, monkeypatch):
    target = servers.start(tls=True, name="api.example.com")

    def proxy(request):
        if request.method != "CONNECT":
            return b"from the proxy"
        client = request.handler.connection
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(("127.0.0.1", target.server_port)) as server:
            back = threading.Thread(
                target=lambda: [client.sendall(d) for d in iter(lambda: server.recv(9999), b"")]
            )
            back.start()
            for data in iter(lambda: client.recv(9999), b""):
                server.sendall(data)
            server.shutdown(socket.SHUT_WR)
            back.join()

    upstream = servers.start(proxy)
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://me:word@127.0.0.1:{upstream.server_port}")
    with Room(network=Network([target.rule, "www.example.com"])) as room:
        assert room.exec(["curl", "-s", target.url]).stdout == "hello"
        assert room.exec("curl -s http://www.example.com/a").stdout == "from the proxy"
        assert "word" not in room.exec("env").stdout
    assert [request.path for request in upstream.requests] == [
        target.rule,
        "http://www.example.com/a",
    ]
    assert {r.headers["Proxy-Authorization"] for r in upstream.requests} == {"Basic bWU6d29yZA=="}


def test_registries_are_the_hosts_and_read_only(servers, tmp_path, monkeypatch):
    need("npm")
    make_wheel(tmp_path / "index/tiny", "tiny")
    index, npm = servers.start(serve_folder(tmp_path / "index")), servers.start(npm_registry)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://localhost:{index.server_port}/")
    monkeypatch.setenv("npm_config_registry", f"http://127.0.0.1:{npm.server_port}/")
    with Room(network=Network(registries=True)) as room:
        result = room.exec("pip install tiny && npm install tiny", timeout=240)
        assert result.ok, result.stderr
        assert "not with PUT" in room.exec(["curl", "-s", "-XPUT", npm.url]).stdout


@pytest.mark.parametrize("tls", [False, True])
def test_a_wildcard_does_not_open_a_private_registry_to_writes(servers, internet, monkeypatch, tls):
    mirror = servers.start(tls=tls, name="mirror.example.com")
    internet.names["mirror.example.com"] = ["10.0.0.1"]
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"{mirror.url}/simple/")
    with Room(network=Network(["*:*"], registries=True)) as room:
        printed = room.exec(
            f"curl -s {mirror.url}/simple/ --next -XPUT {mirror.url}/simple/"
        ).stdout
        assert printed.startswith("hello") and "not a public address" in printed
        assert len(mirror.requests) == 1
        room.set_network(Network([f"10.0.0.1:{mirror.server_port}"]), extend=True)
        assert room.exec(f"curl -s -XPUT {mirror.url}/simple/").stdout == "hello"


def test_a_gzip_post_to_a_host_with_a_secret_is_untouched(servers):
    server, body = servers.start(tls=True), gzip.compress(os.urandom(9999))
    with Room(
        network=Network([server.rule]), secrets={"T": Secret("real-value", [server.rule])}
    ) as room:
        room.exec(
            f'curl -H "X: $T" -H "Content-Encoding: gzip" --data-binary @- {server.url}', stdin=body
        )
    assert server.requests[0].body == body
    assert server.requests[0].headers["Content-Encoding"] == "gzip"
