"""Serves one contender: for each count on stdin, that many timings on stdout."""

import json
import sys
import time
from contextlib import contextmanager

import isolates
import rooms


def serve(name: str) -> None:
    with contextmanager((vars(rooms) | vars(isolates))[name])() as work:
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
