"""Restarts a server under load, and counts the acknowledged writes that are missing afterwards."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import sandroom
from sandroom import Database, Room
from support import eventually
from support.server import Served

SAVING = ("--save", 120)


class Log:
    """One room or database, to which one client at a time appends numbers."""

    def __init__(self, client, number):
        self.lock, self.acknowledged, self.tried = threading.Lock(), set(), 0
        self.is_database = number % 20 == 3
        if self.is_database:
            self.handle = Database("postgres" if number % 40 == 3 else "sqlite", client=client)
            self.handle.execute("CREATE TABLE log (n int)")
        else:
            kinds = {0: {"storage": "disk"}, 1: {"keep": True}}
            self.handle = Room(client=client, **kinds.get(number % 10, {}))
            self.handle.write_file("log", "")

    def append(self):
        self.tried += 1
        if self.is_database:
            self.handle.execute(f"INSERT INTO log VALUES ({self.tried})")
        else:
            assert self.handle.exec(f"echo {self.tried} >> log").ok
        self.acknowledged.add(self.tried)

    def read(self):
        if self.is_database:
            return [n for (n,) in self.handle.query("SELECT n FROM log").rows]
        return list(map(int, self.handle.read_file("log").split()))


def restart_under_load(home, rooms, restarts, clients=4):
    """Between two restarts, every room is written to, so each one has to be saved every time."""
    env = {"SANDROOM_HOME": home, "SANDROOM_POOL": 0, "SANDROOM_RUNSC": "absent"}
    counts, stopping, stops = Counter(), threading.Event(), []

    def work():
        while not stopping.wait(0.005):
            least = min(logs, key=lambda log: (log.lock.locked(), log.tried, random.random()))
            with least.lock:
                try:
                    least.append()
                except sandroom.ConnectionLostError as error:
                    assert "may or may not" in error.message
                    counts["unknown"] += 1

    def write_to_all():
        before = [len(log.acknowledged) for log in logs]
        pairs = list(zip(logs, before, strict=True))
        eventually(
            lambda: (
                any(w.done() for w in workers)
                or all(len(log.acknowledged) > count for log, count in pairs)
            ),
            300,
        )

    with ExitStack() as stack, ThreadPoolExecutor(clients) as threads:
        server = stack.enter_context(Served(*SAVING, env=env))
        client = server.client(server.token(max_rooms=rooms))
        logs = [Log(client, number) for number in range(rooms)]
        workers = [threads.submit(work) for _ in range(clients)]
        try:
            for _ in range(restarts):
                write_to_all()
                began = time.monotonic()
                server.process.terminate()
                assert server.process.wait(200) == 0 and not server.logged("failure")
                stops.append(time.monotonic() - began)
                server = stack.enter_context(Served(*SAVING, port=server.port, env=env))
            write_to_all()
        finally:
            stopping.set()
        for worker in workers:
            worker.result()
        for log in logs:
            found = log.read()
            counts["acknowledged"] += len(log.acknowledged)
            counts["lost"] += len(log.acknowledged - set(found))
            counts["repeated"] += len(found) - len(set(found))
            log.handle.close()
    return counts, sorted(stops)
