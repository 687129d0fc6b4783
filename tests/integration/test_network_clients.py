"""Real clients that know no proxy, the room's DNS server, and who is told of a denial."""

import socket
import subprocess
import threading

from support import HOST, cli, eventually, git, need
from support.images import busybox_layer, entry, layout, tar

import sandroom
from sandroom import Image, Network, Room, Secret
from sandroom.linux import redirect


def listen(servers, serve):
    """Serves one connection on loopback, and gives the port."""
    listener = servers.enter_context(socket.create_server(("127.0.0.1", 0)))

    def accept():
        with listener.accept()[0] as connection:
            serve(connection)

    threading.Thread(target=accept, daemon=True).start()
    return listener.getsockname()[1]


def test_git_ssh_psql_and_node(servers, tmp_path):
    need("git", "ssh", "psql", "node")
    git(tmp_path, "init", "-q", "work")
    git(tmp_path / "work", "commit", "--allow-empty", "-m", "the subject")
    daemon = ["git", "daemon", "--inetd", "--export-all", f"--base-path={tmp_path}"]
    received = []

    def sshd(connection):
        connection.sendall(b"SSH-2.0-StandIn\r\n")
        with connection.makefile("rb") as client:
            received.extend([client.readline(), client.read(6)])

    def postgres(connection):
        connection.recv(999)
        fields = b"SFATAL\0Mno such database here\0\0"
        connection.sendall(b"E" + (4 + len(fields)).to_bytes(4) + fields)

    git_port = listen(servers, lambda c: subprocess.run(daemon, stdin=c, stdout=c))
    ssh_port, sql_port, web = listen(servers, sshd), listen(servers, postgres), servers.start()
    rules = [f"{HOST}:{port}" for port in (git_port, ssh_port, sql_port, web.server_port)]
    secrets = {"TOKEN": Secret("the-real-value", [f"{HOST}:{ssh_port}"])}  # as for a git host
    with Room(network=Network(rules), secrets=secrets) as room:
        clone = room.exec(f"git clone -q git://{rules[0]}/work && git -C work log --format=%s")
        assert clone.stdout == "the subject\n", clone.stderr
        assert "software version StandIn" in room.exec(f"ssh -v -p {ssh_port} {HOST}").stderr
        assert received[0].startswith(b"SSH-2.0-OpenSSH") and received[1][5] == 20  # KEXINIT
        psql = room.exec(f"psql 'host={HOST} port={sql_port} sslmode=disable gssencmode=disable'")
        assert "no such database here" in psql.stderr
        get = f"http.get('{web.url}', (r) => r.pipe(process.stdout))"
        assert room.exec(["node", "-e", get], env={"NODE_USE_ENV_PROXY": ""}).stdout == "hello"
        opened = [event for event in room.events() if event.type == "network.tunnel"]
        assert [event.detail["target"] for event in opened] == rules
        eventually(lambda: len(room.events(type="network.tunnel.done")) == len(rules))


def test_java_trusts_the_proxy_once_a_secret_needs_that(servers):
    need("java", "javac")
    server = servers.start(tls=True)
    source = """class Get { public static void main(String[] args) throws Exception {
        var connection = new java.net.URL(args[0]).openConnection();
        connection.setRequestProperty("X-Key", System.getenv("KEY"));
        connection.getInputStream().transferTo(System.out);
    } }"""
    with Room(network=Network([server.rule])) as room:
        room.set_secret("KEY", Secret("the-real-value", [server.rule]))
        room.write_file("Get.java", source)
        result = room.exec(f"java -Xshare:auto -XX:TieredStopAtLevel=1 Get.java {server.url}")
    assert (result.stdout, result.stderr) == ("hello", "")
    assert server.requests[0].headers["X-Key"] == "the-real-value"


def test_an_image_gets_the_rooms_resolver_and_its_java_a_store(servers, tmp_path):
    stale = tar(entry("etc/resolv.conf", "nameserver 192.0.2.1\n"))
    image = Image.from_oci(layout(tmp_path / "oci", busybox_layer(), stale))
    server = servers.start()
    network = Network([f"GET {server.rule}"])
    with Room(image=image, network=network, env={"JAVA_HOME": "/opt/java"}) as room:
        assert room.exec(f"wget -Y off -qO- {server.url}").stdout == "hello"
        assert room.exec('test -s "${JAVA_TOOL_OPTIONS#*trustStore=}"').ok


def test_a_kept_room_keeps_its_addresses(servers, internet, new_home):
    port = servers.start().server_port
    internet.names["api.example.com"] = ["11.1.1.1"]
    room = Room(keep=True, network=Network([f"*.example.com:{port}"]))
    address = room.exec("getent ahostsv4 api.example.com").stdout.split()[0]
    sandroom.shutdown()
    again = Room.connect(room.id)
    assert again.exec(f"curl -s --noproxy '*' {address}:{port}").stdout == "hello"
    again.close()


def test_an_ipv6_address_that_a_rule_names(servers, internet):
    port = servers.start().server_port
    internet.names["fd00::5"] = ["fd00::5"]
    with Room(network=Network([f"[fd00::5]:{port}"])) as room:
        assert room.exec(f"curl -s --noproxy '*' 'http://[fd00::5]:{port}'").stdout == "hello"
        denied = room.exec(f"curl -s --noproxy '*' 'http://[fd00::6]:{port}'")
        assert denied.denials[0].rule == f"[fd00::6]:{port}"
    assert internet.dialled == ["fd00::5"]


def test_without_nat_in_the_kernel_only_the_proxy_is_left(servers, monkeypatch):
    expression = redirect._expression
    monkeypatch.setattr(
        redirect, "_expression", lambda name, *data: expression(name.replace("redir", "cmp"), *data)
    )
    server = servers.start()
    with Room(network=Network([server.rule])) as room:
        assert "nftables with NAT" in room.enforced.warnings[-1]
        assert not room.exec(f"curl -s --noproxy '*' {server.url}").ok and not server.requests
        assert room.exec(f"curl -s {server.url}").stdout == "hello"


QUERIES = """
import random, socket
random.seed(1)
client = socket.socket(type=socket.SOCK_DGRAM)
client.connect(("127.0.0.11", 53))
client.settimeout(20)
def query(number, name, kind=1):
    return number.to_bytes(2) + b"\\1\\0\\0\\1" + bytes(6) + name + b"\\0" + bytes([0, kind, 0, 1])
def reply_to(number):
    while (reply := client.recv(999))[:2] != number.to_bytes(2):
        pass
    return reply
good = b"\\1a\\7example\\3com"
longest = (b"\\x3f" + b"a" * 63) * 3 + b"\\x31" + b"a" * 49 + good[2:]
for number in range(1000, 1400):
    mangled = bytearray(query(0, random.choice([good, longest, b"\\1a" + longest, b""])))
    for _ in range(random.randrange(3)):
        mangled[random.randrange(2, len(mangled))] = random.choice([0, 1, 46, 63, 64, 192, 255])
    client.send(mangled[: random.choice([None, None, random.randrange(len(mangled))])])
    client.send(query(number, good))
    assert reply_to(number)[7] == 1
found = []
for number, asked in enumerate([(longest, 1), (good.upper(), 1), (good, 28), (b"\\3a\\nb", 1)], 1):
    client.send(query(number, *asked))
    reply = reply_to(number)
    found.append([reply[3] & 15, reply[7]])
found
"""


def test_the_dns_server_survives_mangled_queries():
    with Room(network=Network(["*.example.com"])) as room:
        cell = room.run(QUERIES)
    assert cell.value == [[0, 1], [0, 1], [0, 0], [3, 0]], cell.error
    assert all(str(denial).isprintable() and denial.target.isprintable() for denial in cell.denials)


def test_a_process_lists_the_denials_of_its_time(room):
    room.exec("getent ahosts before.example")
    process = room.spawn("getent ahosts during.example")
    assert [denial.rule for denial in process.wait().denials] == ["during.example"]


def test_an_isolates_cell_lists_a_denied_fetch():
    with Room(wall="isolate", network=Network()) as room:
        cell = room.run("await fetch('http://index.example/a')")
        assert [denial.rule for denial in cell.denials] == ["index.example"]
        assert room.run("1").denials == []


def test_the_command_line_says_how_to_open_the_network():
    done = cli("exec", "--", "getent", "ahosts", "index.example")
    assert "the network is shut to index.example; to open it: --allow index.example" in done.stderr
    assert "--registries" in done.stderr


def test_a_lookup_with_no_network_needs_none_of_the_hosts_certificates(monkeypatch):
    with Room() as room:
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", "/proc/self/mem")  # not even root can read it
        assert room.exec("getent ahosts example.org").denials[0].rule == "example.org"
