"""An eval runner in little. It starts rooms as the adapters do."""

import asyncio
import sys
import time

from sandroom import AsyncRoom, Image, Network, Room
from sandroom.integrations.common import eval_options


async def trial(folder, rule, client=None):
    image = Image.from_dockerfile(folder, network=Network([rule]))
    async with AsyncRoom(**eval_options(image=image, client=client)) as room:
        return (await room.read_file("/built")).decode()


async def trials(count, folder, rule):
    print(*await asyncio.gather(*(trial(folder, rule) for _ in range(int(count)))))


def hold(lease, marker):
    """Holds a room on disk and its fork, with a process in each, until it is killed."""
    room = Room(**eval_options(lease=float(lease)))
    rooms = [room, room.fork()]
    for each in rooms:
        each.spawn(["sleep", marker])
    print(*(each.id for each in rooms), flush=True)
    time.sleep(600)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    asyncio.run(trials(*arguments)) if command == "trials" else hold(*arguments)
