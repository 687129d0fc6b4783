import os
import re
import socket
import urllib.request

import pytest
import websockets
from support import unused_port
from websockets.sync.client import connect

from sandroom import Mount, Room
from sandroom.rooms.doors.ports import listen_on_host

pytestmark = pytest.mark.not_in_cluster("the server must share the test's loopback")

fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
SHUT = "refused|404"  # a preview that has a name shares the server's port


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_server_on_the_rooms_loopback_is_reachable_until_shut(room, address):
    room.write_file("page", data := os.urandom(3 << 20))
    next(iter(room.spawn(["python", "-m", "http.server", "-b", address, "8000"])))
    url = room.expose(8000)
    assert re.match(r"http://(127.0.0.1|[\w-]+\.localhost):", url) and room.expose(8000) == url
    room.sleep()
    assert room.ports() == {8000: url} and room.state == "sleeping"
    assert fetch(f"{url}/page").read() == data
    assert [event.detail for event in room.events(type="port.connection")] == [{"port": 8000}]
    room.unexpose(8000)
    assert not room.ports()
    with pytest.raises(OSError, match=SHUT):
        fetch(url)


def test_websockets_and_closing_the_room():
    program = """
from websockets.sync.server import serve
server = serve(lambda c: [c.send(m.upper()) for m in c], "127.0.0.1", 9000)
print("up"); server.serve_forever()"""
    with Room(mounts=[Mount(os.path.dirname(websockets.__file__), "websockets")]) as room:
        next(iter(room.spawn(["python", "-c", program])))
        url = room.expose(9000)
        with connect(url.replace("http", "ws"), proxy=None) as connection:
            connection.send("hi")
            assert connection.recv() == "HI"
    with pytest.raises(OSError, match=SHUT):
        fetch(url)


@pytest.mark.backends("container")
def test_a_port_is_shut_though_a_starting_child_has_a_copy_of_its_listener():
    listener = listen_on_host(port := unused_port())
    with socket.socket(fileno=os.dup(listener.fileno())):
        socket.create_connection(("127.0.0.1", port)).close()
        listener.close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


def test_an_exposed_port_never_leads_to_the_hosts_own(room, servers):
    server = servers.start()
    with pytest.raises(OSError):
        fetch(room.expose(server.server_port))
    assert not server.requests
