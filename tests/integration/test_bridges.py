"""A private network's life on the host: failures, idleness, and what is left."""

import pytest
from support import eventually

from sandroom import Compose, Limits, WallUnavailableError
from sandroom.linux import veth
from sandroom.rooms.factory import RoomFactory
from sandroom.sdk.transport.embedded import embedded

PAIR = {"services": {"web": {"image": "host"}, "api": {"image": "host"}}}
LISTEN = "import socket; server = socket.create_server(('', 80))"
CONNECT = "exec 3<>/dev/tcp/api/80"
SEND = """
import socket
sender = socket.socket(type=socket.SOCK_DGRAM)
sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
for address in ("172.29.0.99", "172.29.0.255"):
    sender.sendto(address.encode(), (address, 9))
"""
PERMANENT = "0x6"


def managed(room):
    return next(each for each in embedded().wiring.registry.rooms(None) if each.id == room.id)


def test_a_failed_restore_gives_the_address_back_and_a_close_leaves_no_namespace(monkeypatch):
    failed = []

    async def fail(self, room, opened, memory):
        # A socket keeps the new instance's namespace alive, and so its port.
        failed.append(await opened.room.instance.connection.listen(9))
        raise WallUnavailableError("Made up.")

    with Compose(PAIR) as services:
        web, api = services.values()
        bridge = managed(api).record.member.interfaces[0].bridge
        api.run(LISTEN)
        before = api.snapshot()
        monkeypatch.setattr(RoomFactory, "_set_up", fail)
        with pytest.raises(WallUnavailableError, match="Made up"):
            api.restore(before)
        with failed[0]:
            eventually(lambda: web.exec(CONNECT).ok)
    assert bridge.namespace == -1


def test_a_service_does_not_sleep_while_only_its_peers_use_it():
    with Compose(PAIR, limits=Limits(idle=0.001)) as services:
        services["api"].run(LISTEN)
        assert services["web"].exec(CONNECT).ok
        assert not services["api"].events(type="room.slept")


def test_services_take_no_place_in_the_hosts_arp_table_and_can_broadcast():
    with Compose(PAIR) as services:
        web, api = services.values()
        api.run(LISTEN + "; heard = socket.socket(2, 2); heard.bind(('', 9))")
        assert web.exec(CONNECT).ok
        assert web.run(SEND).ok
        assert api.run("heard.recv(99)", timeout=120).value == b"172.29.0.255"
        rows = [line.split() for line in web.exec("tail -n +2 /proc/net/arp").stdout.splitlines()]
        assert {row[0]: row[2] for row in rows} == dict.fromkeys(
            ["172.29.0.3", "172.29.0.255", "255.255.255.255"], PERMANENT
        )


@pytest.mark.parametrize("kind", ["bridge", "veth"])
def test_a_kernel_without_the_device_is_named(kind, monkeypatch):
    encode = veth.attributes

    def with_unknown_kind(values):
        return encode(values | {1: "unknown"} if values.get(1) == kind else values)

    monkeypatch.setattr(veth, "attributes", with_unknown_kind)
    with pytest.raises(WallUnavailableError) as raised:
        Compose(PAIR)
    assert "modprobe -a veth bridge" in raised.value.hint
