"""How a row is measured."""

import pkgutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from sandroom.verify.bench.report import Comparison, RowResult, spread
from sandroom.verify.bench.worker import NotMeasuredError, Worker

_EMBEDDED = {"SANDROOM_URL": "", "SANDROOM_WALL": ""}


def timings(name: str) -> Iterator[Callable[[int], list[float]]]:
    """Runs in a worker: sets a contender up, and yields a function that takes samples."""

    def take(count: int) -> list[float]:
        samples: list[float] = []
        while len(samples) < count:
            started = time.perf_counter()
            reported = work()
            taken = time.perf_counter() - started
            if isinstance(reported, list):
                samples += reported
            else:
                samples.append(reported if isinstance(reported, float) else taken)
        return samples[:count]

    with contextmanager(pkgutil.resolve_name(f"{__package__}.{name}"))() as work:
        yield take


def findings(name: str) -> Iterator[Callable[[int], list[str]]]:
    """Runs in a worker: yields a function that collects the findings of an untimed row."""
    yield lambda count: list(pkgutil.resolve_name(f"{__package__}.{name}")(count))


class Row(NamedTuple):
    """A row whose contenders take turns and are timed. The first of `ours` is compared."""

    work: str
    ours: list[str]
    peers: dict[str, float | None]  # the most that our time may be, as a multiple of the peer's
    turns: int
    in_a_row: int = 1  # samples in each turn
    pause: float = 0.1  # between turns, for work that goes on in the background
    warm_ups: int = 3  # samples that are left out

    def measure(self, samples: int | None) -> RowResult:
        result, total = RowResult(), samples or self.turns * self.in_a_row
        taken: dict[str, list[float]] = {name: [] for name in [*self.ours, *self.peers]}

        def label(name: str) -> str:
            return name.partition(".")[2]

        def ask(name: str, count: int) -> list[float]:
            try:
                return workers[name].ask(count, list[float])
            except NotMeasuredError as error:
                result.not_measured[label(name)] = str(error)
                del taken[name]
                return []

        with ExitStack() as running:
            workers = {}
            for name in list(taken):
                workers[name] = running.enter_context(
                    Worker("rows.measuring:timings", name, _EMBEDDED)
                )
                ask(name, self.warm_ups)
            for done in range(0, total, self.in_a_row):
                for name, times in list(taken.items()):
                    time.sleep(self.pause)
                    times += ask(name, min(self.in_a_row, total - done))
        result.times = {label(name): found for name in taken if (found := spread(taken[name]))}
        for name, target in self.peers.items():
            ours, peer = (result.times.get(label(each)) for each in (self.ours[0], name))
            if ours and peer:
                result.peers[label(name)] = Comparison(ours.median / peer.median, target)
        return result


class UntimedRow(NamedTuple):
    """A row whose function is given a size, in a new process, and yields its findings as text."""

    work: str
    function: str
    size: int

    def measure(self, samples: int | None) -> RowResult:
        with Worker("rows.measuring:findings", self.function, _EMBEDDED) as worker:
            try:
                return RowResult(findings=worker.ask(samples or self.size, list[str]))
            except NotMeasuredError as error:
                return RowResult(not_measured={self.function.partition(".")[2]: str(error)})
