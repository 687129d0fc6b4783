"""What a kind of work is, and what one task of it has to work with."""

import os
from collections.abc import Callable
from typing import NamedTuple

import httpx2

import sandroom
from sandroom import Room
from support.server import new_token
from support.soak.excuses import NO_SPACE, Outcome

KINDS = []


class Kind(NamedTuple):
    name: str
    function: Callable
    weight: float
    wall: str
    promises: dict  # arguments for `Excuses.allowed_since`


def work(*, is_kept=False, is_saved=True, **weights):
    """Adds a kind of work. Its weight on each wall is about its tasks in 20,000."""

    def register(function):
        for wall, weight in weights.items():
            promises = {"is_kept": is_kept, "is_saved": is_saved}
            KINDS.append(Kind(function.__name__, function, weight, wall, promises))
        return function

    return register


class Tenant:
    def __init__(self, server, name, listener):
        self.url = server.url
        self.listener = listener  # the host and port at which rooms reach the soak's own server
        # The caps leave space for what faults leave behind.
        terms = {"max_rooms": 250, "max_snapshots": 250, "allow": (listener,)}
        self.token = new_token(name, home=server.home, registries=False, **terms)
        self.client = sandroom.connect(server.url, self.token)
        self.http = httpx2.Client(
            base_url=server.url,
            headers={"Authorization": f"Bearer {self.token}"},
            limits=httpx2.Limits(max_keepalive_connections=0),  # or they would count as leaks
            timeout=120,
            trust_env=False,
        )


class Task:
    def __init__(self, tenant, wall, random):
        self.tenant = tenant
        self.client = tenant.client
        self.http = tenant.http
        self.wall = wall
        self.random = random
        self.listener = tenant.listener
        self.word = random.randbytes(8).hex()  # which no other task's room can answer with
        self.walls = []  # of each room that it has made

    def made(self, handle):
        self.walls.append(handle.enforced.wall)
        return handle

    def room(self, **options):
        return self.made(Room(client=self.client, wall=self.wall, **options))


def intact(result):
    """Returns a result, unless it says that the room's variables or the host's space ran out."""
    if getattr(result, "state_lost", False):
        raise Outcome("state_lost", result)
    if result.stopped_by == "disk" or any(os.strerror(n) in result.stderr for n in NO_SPACE):
        raise Outcome("disk_full", result)
    return result


def expect(found, wanted):
    assert found == wanted, f"{found!r:.500} is not {wanted!r:.200}"


def printed(result):
    assert intact(result).ok, result
    return result.stdout


def value(cell):
    assert intact(cell).ok, cell
    return cell.value


def answer(reply):
    """Returns a reply of the REST API, unless it is an error."""
    if reply.is_error:
        raise Outcome(reply.json()["error"]["code"], reply.text)
    return reply
