"""Serves one contender: for each count on stdin, that many timings on stdout."""

import json
import sys
import time
from contextlib import contextmanager

import agents
import databases
import e2b_rows
import isolates
import rooms
import server
import state
import walls

import images


def serve(name: str) -> None:
    contenders = vars(rooms) | vars(isolates) | vars(state) | vars(images) | vars(databases)
    contenders |= vars(server) | vars(walls) | vars(e2b_rows) | agents.CONTENDERS
    with contextmanager(contenders[name])() as work:
        for line in sys.stdin:
            samples = []
            while len(samples) < int(line):
                started = time.perf_counter()
                own = work()
                taken = time.perf_counter() - started
                samples += (
                    own if isinstance(own, list) else [own if isinstance(own, float) else taken]
                )
            print(json.dumps(samples), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
