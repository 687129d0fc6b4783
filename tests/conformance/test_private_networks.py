"""How compose services reach each other. `sandroom verify` checks what they cannot reach."""

import urllib.request

import pytest
from support import eventually

from sandroom import Compose, Network

pytestmark = pytest.mark.needs("private_networks")
# Answers HTTP with the client's address, and echoes it over UDP. 8001 is for the loopback only.
SERVER = """
import http.server, socket, threading
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.client_address[0].encode())
    def log_message(self, *_): pass
for address in (("", 80), ("127.0.0.1", 8001), (socket.gethostname(), 8002)):
    server = http.server.ThreadingHTTPServer(address, Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
echo = socket.socket(type=socket.SOCK_DGRAM)
echo.bind(("", 7))
def answer():
    while sender := echo.recvfrom(9)[1]:
        echo.sendto(sender[0].encode(), sender)
threading.Thread(target=answer, daemon=True).start()
"""
CLIENT = """
import socket, urllib.request
def exchange(protocol, data, port):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM, protocol) as client:
        client.sendto(data, ("api", port))
        return client.recvfrom(99)
def refusal(port):
    with socket.socket() as client:
        return client.connect_ex(("api", port))
[
    urllib.request.urlopen("http://api").read().decode(),
    exchange(socket.IPPROTO_UDP, b"?", 7)[0].decode(),
    exchange(socket.IPPROTO_ICMP, b"\\x08" + bytes(7), 0)[1][0],
    refusal(8001),
    refusal(9),
]
"""
WEB, API = "10.5.0.2", "10.5.0.7"
REFUSED = 111


def project(**api):
    place = {"default": {"ipv4_address": API, "aliases": ["db_1.internal"]}}
    return {
        "services": {"web": {"image": "host"}, "api": {"image": "host", "networks": place, **api}},
        "networks": {"default": {"ipam": {"config": [{"subnet": "10.5.0.0/24"}]}}},
    }


def serve(room):
    cell = room.run(SERVER)
    assert cell.ok, cell.error


def get(room, url, flags=""):
    return room.exec(f"curl -fsS {flags} {url}", timeout=120).stdout


def test_services_meet_as_in_docker_beside_a_way_out():
    file = project(hostname="node1", container_name="the-api")
    with Compose(file, network=Network(allow=["outside.invalid"])) as services:
        web, api = services.values()
        serve(api)
        assert web.run(CLIENT).value == [WEB, WEB, API, REFUSED, REFUSED]
        for host in ("db_1.internal", "node1", "the-api", API):
            assert get(web, host) == WEB
        assert [room.exec("hostname -i").stdout.strip() for room in (web, api)] == [WEB, API]
        assert get(api, "api") == API  # which is not redirected, though it is on the loopback

        # As for a client that does not read NO_PROXY.
        for flags in ("--noproxy ''", "--noproxy '' --proxytunnel"):
            assert get(web, "api", flags) == WEB
            assert get(api, "localhost:8001", flags) == "127.0.0.1"
        assert not web.events(type="network.denied")
        assert "502" in web.exec("curl -fsS --noproxy '' api:8001").stderr

        api.close()
        eventually(lambda: not web.exec("getent hosts api").ok)


def test_direct_connections_and_exposed_ports_still_work(servers):
    outside = servers.start(lambda _: b"outside")
    with Compose(project(), network=Network(allow=[outside.rule])) as services:
        serve(api := services["api"])
        assert get(api, outside.url, "--noproxy '*'") == "outside"
        with urllib.request.urlopen(api.expose(8002)) as reply:
            assert reply.read().decode() == API
        # A rule for the host's loopback keeps its meaning, though the room has a server there too.
        port = outside.server_port
        assert api.run(f"shadow = socket.create_server(('127.0.0.1', {port}))").ok
        api.set_network(Network(allow=[f"127.0.0.1:{port}"]))
        assert get(api, f"127.0.0.1:{port}", "--noproxy ''") == "outside"


def test_a_restored_service_keeps_its_place_and_a_fork_has_none():
    with Compose(project()) as services:
        web, api = services.values()
        # gVisor restores a socket only where it has its address.
        web.run("import socket; sock = socket.socket(2, 2); sock.connect(('api', 7))")
        before = api.snapshot()
        serve(api)
        assert web.run("held = socket.create_connection(('api', 80))").ok  # gVisor must reset it
        api.restore(before)
        serve(api)
        assert get(web, "api") == WEB
        with web.fork() as fork:
            assert not fork.exec("getent hosts api").ok
            assert not get(fork, API)
        assert get(web, "api") == WEB
