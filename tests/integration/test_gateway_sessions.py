"""What depends on a gateway's sessions with a node: transfers, and notifications of states."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from support import unused_port
from support.server import new_token
from websockets.asyncio.client import connect

from sandroom.api.errors import ConnectionLostError
from sandroom.cluster import discovery, gateway, node, sessions
from sandroom.server.options import Options

pytestmark = pytest.mark.family("server")


class Client:
    def __init__(self, socket):
        self._socket = socket
        self._states = []

    async def _receive(self):
        message = json.loads(await asyncio.wait_for(self._socket.recv(), 60))
        if message.get("method") == "room.state":
            self._states.append(message["params"]["state"])
        return message

    async def call(self, method, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        await self._socket.send(json.dumps(request))
        while "id" not in (reply := await self._receive()):
            pass
        assert "error" not in reply
        return reply["result"]

    async def next_state(self):
        while not self._states:
            await self._receive()
        return self._states.pop(0)


@asynccontextmanager
async def one_node():
    """Gives the gateway's view of the node, and two clients, each with a token of one tenant."""
    async with node.running(Options(host="127.0.0.2", port=0), 0) as (running, _):
        nodes = discovery.StaticNodes([running.url.partition("//")[2]])
        async with gateway.running(Options(port=0), nodes) as front:

            def socket():
                headers = {"Authorization": f"Bearer {new_token('gateway-sessions')}"}
                url = f"ws{front.url[4:]}/rpc?states=1"
                return connect(url, additional_headers=headers, proxy=None)

            async with socket() as first, socket() as second:
                (peer,) = front._fleet.peers.values()
                yield peer, Client(first), Client(second)


async def transfer_outlasts_a_pause(peer, owner, other):
    room = (await owner.call("create_room", wall="isolate"))["id"]
    at = {"room": room, "path": "f", "transfer": "t"}
    await other.call("write_file", **at, data="ne", more=True)
    await peer.maintain()
    assert len(peer._pools) == 2
    await other.call("write_file", **at, data="w", part=1)
    await peer.maintain()
    assert len(peer._pools) == 1  # only the owner's, which follows the room
    assert await other.call("read_file", room=room, path="f") == "new"
    await owner.call("close_room", room=room)
    assert await owner.next_state() == "closed"


async def states_go_on_after_a_lost_session(peer, owner, other):
    room = (await owner.call("create_room", wall="isolate"))["id"]
    await peer.disconnect(ConnectionLostError, "The node did not answer.")
    await other.call("sleep_room", room=room)
    assert await owner.next_state() == "sleeping"
    await peer.disconnect(ConnectionLostError, "The node did not answer.")
    await other.call("close_room", room=room)
    assert await owner.next_state() == "closed"


async def an_outdated_reply_is_corrected(peer, owner, other):
    create = {"wall": "isolate", "idempotency_key": "once"}
    room = (await owner.call("create_room", **create))["id"]
    await owner.call("close_room", room=room)
    assert await owner.next_state() == "closed"
    assert (await other.call("create_room", **create))["state"] == "running"
    assert await other.next_state() == "closed"


def test_clients_do_not_depend_on_how_long_a_session_lasts(monkeypatch, guest_tools):
    monkeypatch.setenv("SANDROOM_CLUSTER_KEY", "a made-up key of thirty-two or more characters")
    for program in ("SANDROOM_RUNSC", "SANDROOM_QEMU"):
        monkeypatch.setenv(program, "absent")
    # A gateway must ignore this. Only 127.0.0.1 would be exempt for an ordinary client.
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{unused_port()}")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setattr(sessions, "_IDLE_SECONDS", 0)

    async def main():
        async with one_node() as parts:
            await transfer_outlasts_a_pause(*parts)
            await states_go_on_after_a_lost_session(*parts)
            await an_outdated_reply_is_corrected(*parts)

    asyncio.run(main())
