import base64
from pathlib import Path

import pytest
from support import HOST

import sandroom
from sandroom import Network, Room, Secret

pytestmark = [
    pytest.mark.host_side,
    pytest.mark.not_in_cluster("the server must share the test's loopback"),
]

VALUE = "real-value-0123456789"


@pytest.fixture
def api(servers):
    return servers.start(tls=True)


@pytest.fixture
def other(servers):
    return servers.start(tls=True)


@pytest.fixture
def room(api, other):
    network = Network([api.rule, other.rule + "/*"])
    with Room(network=network, secrets={"TOKEN": Secret(VALUE, hosts=[api.rule])}) as room:
        yield room


def test_the_value_goes_only_into_headers_for_its_hosts(room, api, other):
    placeholder = room.exec("echo -n $TOKEN").stdout
    for server in (api, other):
        room.exec(f'curl -H "Authorization: Bearer $TOKEN" -d $TOKEN {server.url}/$TOKEN?q=$TOKEN')
    sent = api.requests[0]
    assert sent.headers["Authorization"] == f"Bearer {VALUE}"
    assert (sent.path, sent.body.decode()) == (f"/{placeholder}?q={placeholder}", placeholder)
    assert other.requests[0].headers["Authorization"] == f"Bearer {placeholder}"


def test_basic_authentication(room, api):
    room.exec(f"curl -u bot:$TOKEN {api.url}")
    assert base64.b64decode(api.requests[0].headers["Authorization"][6:]).decode() == f"bot:{VALUE}"


def test_a_redirect_does_not_carry_the_value(room, api, other):
    api.respond = lambda request: (302, {"Location": other.url}, b"")
    room.exec(f'curl -L -H "X-Key: $TOKEN" {api.url}')
    assert api.requests[0].headers["X-Key"] == VALUE != other.requests[0].headers["X-Key"]


def test_another_rooms_placeholder_is_worth_nothing(room, api):
    placeholder = room.exec("echo -n $TOKEN").stdout
    with Room(
        network=Network([api.rule]), secrets={"TOKEN": Secret("another-value", [api.rule])}
    ) as thief:
        thief.exec(["curl", "-H", f"X: {placeholder}", api.url])
    assert api.requests[0].headers["X"] == placeholder


def test_the_tunnel_the_handshake_and_the_host_header_must_agree(room, api):
    port = api.server_port
    assert (
        "Host header"
        in room.exec(f'curl -s -H "X: $TOKEN" -H "Host: other.example" {api.url}').stdout
    )
    misnamed = f"--connect-to other.example:{port}:{HOST}:{port} -H 'Host: {api.rule}'"
    assert not room.exec(f'curl -sk -H "X: $TOKEN" {misnamed} https://other.example:{port}').ok
    assert not api.requests


@pytest.mark.vm_sample
def test_an_echo_is_masked_and_the_value_is_nowhere(room, api, home):
    api.respond = lambda request: (200, {"Echo": VALUE}, str(request.headers).encode())
    echoed = room.exec(f'curl -si -u a:$TOKEN -H "X: $TOKEN" {api.url} | tee saved').stdout
    assert (
        f"X: {'*' * len(VALUE)}" in echoed
        and api.requests[0].headers["Authorization"] not in echoed
    )
    room.exec(["echo", VALUE])  # the caller's own slip must not reach the log either
    search = "env; cat /proc/*/environ; grep -rs real-value /workspace /tmp /etc /home /.sandroom"
    assert VALUE not in echoed + room.exec(search).stdout + repr(Secret(VALUE, ["a.example"]))
    assert "PRIVATE KEY" not in room.exec("cat $SSL_CERT_FILE").stdout
    assert "[redacted]" in repr(room.events()) and VALUE not in repr(room.events())
    for path in (*Path(home).glob("store/*"), *Path(home).glob("runs/*/*")):
        assert not path.is_file() or VALUE.encode() not in path.read_bytes()


def test_rotating_and_revoking_reach_an_open_connection(room, api):
    room.run(f"""
import http.client, os
connection = http.client.HTTPSConnection("127.0.0.1", 31280)
connection.set_tunnel("{HOST}", {api.server_port})
def get():
    connection.request("GET", "/", headers={{"X": os.environ["TOKEN"]}})
    return connection.getresponse().read()
get()""")
    room.set_secret("TOKEN", Secret("rotated-value", [api.rule]))
    room.run("get()")
    room.revoke_secret("TOKEN")
    placeholder = room.run("get(); os.environ['TOKEN']").value
    assert [request.headers["X"] for request in api.requests] == [
        VALUE,
        "rotated-value",
        placeholder,
    ]
    assert len({request.peer for request in api.requests}) == 1
    with pytest.raises(sandroom.NotFoundError):
        room.revoke_secret("TOKN")


def test_a_secret_opens_no_route(api):
    with Room(secrets={"TOKEN": Secret(VALUE, [api.rule])}) as room:
        assert not room.exec(["curl", api.url]).ok and not api.requests
