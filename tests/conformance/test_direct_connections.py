"""DNS and TCP for clients that know no proxy, against servers on loopback."""

import socketserver
import threading

import pytest
from support import HOST, eventually

from sandroom import Denial, Network, Room, Secret

pytestmark = pytest.mark.not_in_cluster("the server must share the test's loopback")

TALK = """
import socket
def talk(host, port):
    try:
        with socket.create_connection((host, port), 20) as connection:
            greeting = connection.recv(99)
            connection.sendall(b"hello")
            connection.shutdown(socket.SHUT_WR)
            return (greeting + connection.makefile("rb").read()).decode()
    except socket.gaierror:
        return "no such name"
    except OSError:
        return ""
"""
ANSWER = "220 ready\r\nHELLO"


class Greeter(socketserver.StreamRequestHandler):
    """Speaks first, and answers only once the client has closed its half."""

    def handle(self):
        self.server.connections += 1
        self.wfile.write(b"220 ready\r\n")
        self.wfile.write(self.rfile.read().upper())


@pytest.fixture
def greeter(servers):
    server = servers.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Greeter))
    server.daemon_threads, server.connections = True, 0
    server.port = server.server_address[1]
    server.rule = f"{HOST}:{server.port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    servers.callback(server.shutdown)
    return server


@pytest.mark.vm_sample
def test_rules_reach_a_running_process_in_a_room_that_had_no_network(greeter, room):
    talk = f"talk({HOST!r}, {greeter.port})"
    room.run(TALK + f"own = socket.create_server(('0.0.0.0', {greeter.port}))")
    shut = room.run(talk)
    assert shut.value == "no such name" and "network is shut" in shut.denials[0].reason
    assert room.events(type="network.denied")[0].detail["target"] == HOST

    room.set_network(Network([greeter.rule, f"127.0.0.1:{greeter.port}"], max_requests=2))
    allowed = room.run(f"address = socket.gethostbyname({HOST!r}); {talk}")
    assert (allowed.value, allowed.denials) == (ANSWER, [])
    (done,) = eventually(lambda: room.events(type="network.tunnel.done"))
    assert done.detail["target"] == greeter.rule and done.detail["sent"] == len("hello")
    other_port = room.run(f"talk({HOST!r}, 9)")
    assert other_port.value == ""
    assert other_port.denials == [
        Denial(f"{HOST}:9", f"This room may not reach {HOST}:9.", f"{HOST}:9")
    ]
    assert room.run(talk).value == ANSWER
    spent = room.run(talk)
    assert spent.value == "" and "max_requests" in spent.denials[0].reason

    room.set_network(Network([greeter.rule]))
    room.run(f"held = socket.create_connection((address, {greeter.port}), 20); held.recv(99)")
    assert room.run(f"socket.gethostbyname({HOST!r}) == address").value
    room.set_network(Network())
    assert room.run(talk).value == "no such name"
    cut = "try: left = held.recv(99)\nexcept ConnectionError: left = b''\nleft"
    assert room.run(cut).value == b""
    stale = room.run(f"talk(address, {greeter.port})")
    assert stale.value == "" and stale.denials[0].rule == greeter.rule
    assert greeter.connections == 3


def test_an_address_stays_its_names_in_a_fork_and_after_a_restore(greeter, internet):
    internet.names["db.example.com"] = ["11.1.1.1"]
    with Room(network=Network([f"*.example.com:{greeter.port}"])) as room:
        address = room.run(
            TALK + f"held = socket.create_connection(('db.example.com', {greeter.port}))\n"
            "held.recv(99); held.getpeername()[0]"
        ).value
        talk = TALK + f"talk({address!r}, {greeter.port})"
        with room.fork() as fork:
            assert fork.run(talk).value == ANSWER
        snapshot = room.snapshot(files_only=True)
    with Room(network=Network([f"*.example.com:{greeter.port}"])) as other:
        assert "Look it up again" in other.run(talk).denials[0].reason
        other.restore(snapshot)
        assert other.run(talk).value == ANSWER
    assert set(internet.looked_up) == {"db.example.com"}


def test_direct_connections_work_again_after_a_sleep_on_disk(greeter):
    with Room(network=Network([greeter.rule])) as room:
        room.run(f"import socket; held = socket.create_connection(({HOST!r}, {greeter.port}))")
        room.sleep(to_disk=True)
        assert room.run(TALK + f"talk({HOST!r}, {greeter.port})").value == ANSWER


def test_lookups_leave_no_query_and_literal_addresses_obey_the_rules(greeter, internet):
    port = greeter.port
    internet.names |= {"10.0.0.5": ["10.0.0.5"], "inner.example.com": ["10.0.0.6"]}
    with Room(network=Network([f"*.example.com:{port}", f"10.0.0.5:{port}"])) as room:
        room.run(TALK)
        assert room.exec("getent ahostsv4 secret.example.com").ok
        denied = room.exec("getent ahosts secret.example.org")
        assert not denied.ok and [d.rule for d in denied.denials] == ["secret.example.org"]
        assert internet.looked_up == []
        for host, missing in [("10.0.0.7", "10.0.0.7"), ("inner.example.com", "10.0.0.6")]:
            cell = room.run(f"talk({host!r}, {port})")
            assert cell.value == "" and cell.denials[0].rule == f"{missing}:{port}"
        assert internet.dialled == []
        assert room.run(f"talk('10.0.0.5', {port})").value == ANSWER


def test_a_host_with_a_secret_or_a_path_rule_is_inspected_without_the_proxy(servers, greeter):
    secure, plain = servers.start(tls=True), servers.start()
    network = Network([secure.rule, f"GET {plain.rule}/v1/*", greeter.rule])
    with Room(network=network, secrets={"KEY": Secret("the-real-value", [HOST])}) as room:
        curl = "curl -sS --noproxy '*' -H \"X-Key: $KEY\""
        assert room.exec(f"{curl} {secure.url} {plain.url}/v1/a").stdout == "hellohello"
        assert {s.requests[0].headers["X-Key"] for s in (secure, plain)} == {"the-real-value"}
        denied = room.exec(f"{curl} {plain.url}/v2")
        assert denied.denials[0].rule == f"GET {plain.rule}/v2"
        assert denied.denials[0].rule in denied.stdout
        other_name = f"--connect-to ::{secure.rule} https://other.example"
        assert not room.exec(f"{curl} -k {other_name}").ok
        assert len(secure.requests) == len(plain.requests) == 1
        # The secret covers every port, but a server that greets first is not one for HTTP.
        assert room.run(TALK + f"talk({HOST!r}, {greeter.port})").value == ANSWER
        late = room.run(
            "import http.client, os, time\n"
            f"client = http.client.HTTPConnection({HOST!r}, {secure.server_port})\n"
            "client.connect(); time.sleep(0.3); import ssl\n"
            "wrap = ssl.create_default_context().wrap_socket\n"
            "client.sock = wrap(client.sock, server_hostname=client.host)\n"
            "client.request('GET', '/', headers={'X-Key': os.environ['KEY']})\n"
            "client.getresponse().status"
        )
        assert late.value == 200 and secure.requests[1].headers["X-Key"] == "the-real-value"


@pytest.mark.parametrize("network", [Network(), None], ids=["network", "none"])
def test_a_room_reaches_itself_by_each_of_its_names(network):
    with Room(network=network) as room:
        room.run(
            "import http.server as h, threading\n"
            "server = h.HTTPServer(('0.0.0.0', 8000), h.SimpleHTTPRequestHandler)\n"
            "threading.Thread(target=server.serve_forever, daemon=True).start()"
        )
        own = "localhost $(hostname) app.localhost localhost.localdomain 127.0.0.2 0.0.0.0"
        own += " 198.18.0.1" * bool(network)
        result = room.exec(f"for name in {own}; do curl -sSf $name:8000 || exit; done")
        assert result.ok and not result.denials, result.stderr
        with_own_dns = room.run(
            "import socket\n"
            "own = socket.socket(type=socket.SOCK_DGRAM)\n"
            "own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)\n"
            "own.bind(('0.0.0.0', 53))\n"
            "socket.gethostbyname('app.localhost')"
        )
        assert with_own_dns.value == "127.0.0.1", with_own_dns.error


def test_another_host_does_not_seem_to_answer_a_ping():
    with Room(network=Network()) as room:
        room.run(
            "import socket\n"
            "def ping(address, patience):\n"
            "    with socket.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP) as icmp:\n"
            "        icmp.settimeout(patience)\n"
            "        icmp.sendto(b'\\x08' + bytes(7), (address, 0))\n"
            "        return icmp.recv(99)"
        )
        assert room.run("ping('198.18.0.1', 20)").ok
        assert room.run("ping('198.51.100.1', 0.2)").error.name in (
            "PermissionError",
            "TimeoutError",
        )


def test_the_rooms_root_cannot_change_its_network(needs_root_user):
    change = """
import errno, socket, struct
with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as routes:
    address = struct.pack("4BIHH4B", socket.AF_INET, 32, 0, 0, 1, 8, 2, 198, 18, 0, 9)
    routes.send(struct.pack("IHHII", 16 + len(address), 20, 0x405, 0, 0) + address)
    print(-struct.unpack_from("i", routes.recv(999), 16)[0] in (errno.EPERM, errno.EACCES))
try:  # IPT_SO_GET_INFO, which needs the same rights as a change of the rules
    socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_ICMP).getsockopt(0, 64, 84)
except OSError as error:
    print(errno.errorcode[error.errno] in ("EPERM", "ENOPROTOOPT"))
bounding = int(open("/proc/self/status").read().split("CapBnd:")[1].split()[0], 16)
print(bounding >> 12 & 1)  # CAP_NET_ADMIN
"""
    with Room(network=Network()) as room:
        assert room.exec(["python", "-c", change], user="root").stdout == "True\nTrue\n0\n"
