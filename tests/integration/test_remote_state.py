"""`AsyncRoom.state` is a property, so on a server's room it must not wait for the network."""

import asyncio
import signal

from sandroom import AsyncRoom


async def reaches(room, state):
    for _ in range(2000):
        if room.state == state:
            return True
        await asyncio.sleep(0.01)
    return False


def test_the_state_is_there_while_the_server_is_stopped(served):
    async def scenario():
        async with AsyncRoom(client=served.client()) as room:
            served.process.send_signal(signal.SIGSTOP)
            try:
                return room.state
            finally:
                served.process.send_signal(signal.SIGCONT)

    assert asyncio.run(scenario()) == "running"


def test_the_state_follows_what_other_clients_do(served):
    http = served.http(token := served.token())

    async def scenario():
        async with AsyncRoom(client=served.client(token)) as room:
            await room.sleep()
            assert room.state == "sleeping"
            http.post(f"/api/rooms/{room.id}/exec", json={"command": "true"})
            assert await reaches(room, "running")
            http.delete(f"/api/rooms/{room.id}")
            assert await reaches(room, "closed")

    asyncio.run(scenario())
