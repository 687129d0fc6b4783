"""Runs a workload on Sandroom or on a peer, inside a worker process, one turn at a time."""

import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import msgspec
from msgspec import Struct

from sandroom.api.results import Result
from sandroom.sdk.handles.room_options import RoomOptions
from sandroom.sdk.policy import Policy
from sandroom.sdk.transport.client import connect
from sandroom.verify import workloads
from sandroom.verify.bench import peers
from sandroom.verify.bench.trial import Attempt, Task, attempt, with_retries


class Plan(Struct, frozen=True, kw_only=True):
    """The options of `sandroom bench` that a worker needs."""

    workload: str = "basic"
    wall: str | None = None
    policy: str | None = None
    url: str | None = None
    concurrency: int = 1
    retries: int = 0

    def options(self) -> RoomOptions:
        options = Policy.load(self.policy).options if self.policy else RoomOptions()
        if self.wall:
            options["wall"] = self.wall.lower()
        if self.url:
            options["client"] = connect(self.url)
        return options


class Turn(Struct):
    """The tasks that were requested at one moment, and the time until the last one ended."""

    tasks: list[Task]
    seconds: float


Contender = Iterator[Callable[[int], Turn]]


def _turn(once: Callable[[float], Attempt], retries: int, count: int) -> Turn:
    """Makes `count` requests at one moment."""
    requested = time.perf_counter()
    if count == 1:
        tasks = [with_retries(once, requested, retries)]
    else:
        with ThreadPoolExecutor(count) as threads:
            tasks = list(threads.map(partial(with_retries, once, requested), [retries] * count))
    return Turn(tasks, time.perf_counter() - requested)


def ours(argument: object) -> Contender:
    warnings.simplefilter("ignore")  # the report has them, once
    plan = msgspec.convert(argument, Plan)
    once = partial(attempt, workloads.load(plan.workload), plan.options())
    yield partial(_turn, once, plan.retries)


def peer(argument: object) -> Contender:
    name, plan, timeout = msgspec.convert(argument, tuple[str, Plan, float | None])
    workload = workloads.load(plan.workload)

    def once(requested: float) -> Attempt:
        with tempfile.TemporaryDirectory() as folder:

            def run(*argv: str) -> Result:
                return sandbox(peers.job(list(argv), folder, workload.env, timeout))

            for file in workload.files:
                source, target = workload.folder / file, os.path.join(folder, file)
                os.makedirs(os.path.dirname(target), exist_ok=True)
                if source.is_dir():
                    shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
                else:
                    shutil.copy(source, target)
            shell = partial(run, "/bin/bash", "-c")
            if workload.setup and (
                failure := workloads.describe_failure("The setup", shell(workload.setup))
            ):
                return Attempt(failure=failure)
            if workload.command:
                result = shell(workload.command)
            else:
                result = run(peers.PYTHON, "-c", workload.code or "")
            if failure := workload.rejection(result, shell):
                return Attempt(failure=failure)
            return Attempt(accepted=time.perf_counter() - requested)

    with contextmanager(peers.PEERS[name])() as sandbox:
        yield partial(_turn, once, plan.retries)
