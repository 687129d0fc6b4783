"""The threads that give the server work, for the length of a `with` block."""

import itertools
import threading
import time
from random import Random

from support.soak import client_work, door_work, room_work  # noqa: F401 (they fill KINDS)
from support.soak.tasks import KINDS, Task

_AFTER_AN_ERROR = 0.05  # so that a server which refuses everything is not flooded
_LONGEST_TASK = 120


class Load:
    def __init__(self, run, first=(), write_pace=0.2):
        """The kinds of work in `first` are done before any is drawn by its weight.

        At a `write_pace` of 1, each writer keeps to its own interval.
        """
        self._run = run
        self._first = iter(first)
        self._write_pace = write_pace
        self._kinds = [kind for kind in KINDS if kind.wall in run.walls]
        self._weights = list(itertools.accumulate(kind.weight for kind in self._kinds))
        self._is_over = threading.Event()
        seeds = [run.random.random() for _ in range(run.clients)]
        self._threads = [
            threading.Thread(target=self._work, args=[Random(seed)], daemon=True) for seed in seeds
        ]
        self._threads += [
            threading.Thread(target=self._write, args=[writer], name=writer.name, daemon=True)
            for writer in run.writers
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()

    def __exit__(self, *_):
        self._is_over.set()
        deadline = time.monotonic() + _LONGEST_TASK
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                self._run.tally.fail(f"{thread.name}: it never ended")

    def _work(self, random):
        for kind in self._first:
            self._do(kind, random)
        while not self._is_over.is_set():
            self._do(random.choices(self._kinds, cum_weights=self._weights)[0], random)

    def _do(self, kind, random):
        run, began = self._run, time.time()
        threading.current_thread().name = name = f"{kind.name} on {kind.wall}"
        task = Task(random.choice(run.tenants), kind.wall, random)
        try:
            kind.function(task)
        except Exception as error:
            run.tally.judge(name, error, run.excuses.allowed_since(began, **kind.promises))
            time.sleep(_AFTER_AN_ERROR)
        else:
            run.tally.count(kind.name, task.walls, time.time() - began)

    def _write(self, writer):
        while True:
            writer.write(self._run.tally, self._run.excuses)
            if self._is_over.wait(writer.interval / self._write_pace):
                return
