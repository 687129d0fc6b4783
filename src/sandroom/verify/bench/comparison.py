"""Compares Sandroom with its peers on one workload. They take turns, to share any noise."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack

from msgspec.structs import replace

from sandroom.api.errors import InvalidRequestError, UnsupportedError
from sandroom.api.metering import RateCard
from sandroom.api.settings import Settings
from sandroom.sdk.handles.room_options import RoomOptions
from sandroom.verify import workloads
from sandroom.verify.bench import trial
from sandroom.verify.bench.contenders import Plan, Turn
from sandroom.verify.bench.cost import IdleResources
from sandroom.verify.bench.peers import PEERS
from sandroom.verify.bench.report import Series, WorkloadReport, machine, spread
from sandroom.verify.bench.worker import NotMeasuredError, Worker
from sandroom.walls.catalog import capabilities

SAMPLES = 20
_BUDGET = 50  # seconds, unless a number of samples was asked for
_NO_POOL = {"SANDROOM_POOL": "0"}
_OURS = {
    "cold": "A new process, whose engine starts at the request.",
    "unpooled": "A running engine, which starts the room at the request.",
    "prewarmed": "A running engine, with time to refill its pool between turns.",
}
_ON_A_SERVER = "A running server, which has had this request before. Its pool is its operator's."
_PEER = "A new sandbox for each command, with no limit but the timeout."
_CACHES = (
    "Warm on disk: a first request fetched tools, packages and images, and the kernel's page "
    "cache is left alone."
)


def _why_no_peers(workload: workloads.Workload, options: RoomOptions) -> str:
    if not trial.runs_programs(options):
        return "It runs commands. `--row isolate` has the peers that run JavaScript."
    if trial.is_remote(options):
        return "It would run on this machine, and the rooms on the server's."
    keys = workload.provisions() + [key for key in ("image", "packages") if options.get(key)]
    return f"It has no way to provide the task's {keys[0]}." if keys else ""


def _ask_a_new_process(plan: Plan) -> Callable[[int], Turn]:
    def ask(count: int) -> Turn:
        with Worker("contenders:ours", plan, _NO_POOL) as worker:
            return worker.ask(count, Turn)

    return ask


def _series(name: str, turns: list[Turn], rates: RateCard | None, idle: IdleResources) -> Series:
    tasks = [task for turn in turns for task in turn.tasks]
    is_ours = name in _OURS
    if name != "prewarmed":
        idle = replace(idle, spare_rooms=0)
    seconds = sum(turn.seconds for turn in turns)
    measured = trial.summarize(tasks, seconds, rates if is_ours else None, idle)
    return Series(
        means=_OURS.get(name, _PEER),
        tasks=measured.tasks,
        ready=spread(measured.ready),
        accepted=spread(measured.accepted),
        queued=spread(measured.queued) if is_ours else None,
        failures=measured.failures,
        cost=measured.cost,
    )


def run(
    plan: Plan, *, samples: int | None, rates: RateCard | None, with_peers: bool = True
) -> WorkloadReport:
    began, conditions = time.monotonic(), machine()
    workload, options = workloads.load(plan.workload), plan.options()
    if reason := workload.unsupported(options.get("wall")):
        raise UnsupportedError(reason, "Choose another --wall or --workload.")
    is_remote = trial.is_remote(options)
    pool = Settings.from_environment().pool if trial.can_be_pooled(options) else 0
    contenders: dict[str, Callable[[int], Turn]] = {}
    not_measured: dict[str, str] = {}
    with ExitStack() as running:

        def start(entry: str, argument: object, **env: str) -> Callable[[int], Turn]:
            worker = running.enter_context(Worker(f"contenders:{entry}", argument, env))
            return lambda count: worker.ask(count, Turn)

        ask = start("ours", plan)
        try:
            first = ask(1).tasks[0][-1]
        except NotMeasuredError as error:
            first = trial.Attempt(failure=str(error))
        if first.ready is None or not first.enforced:
            message, _, hint = first.failure.partition("\nHint: ")
            raise InvalidRequestError(
                f"The {workload.name} workload did not get ready. {message}",
                hint or "Correct the workload, or what it depends on.",
            )
        began += first.ready  # a download is no part of the budget
        peer_budget = 5 + ask(1).seconds * 2  # this second request also stocks the pool
        if is_remote:
            reason = "A client can neither restart a server nor empty its pool."
            not_measured |= {"cold": reason, "unpooled": reason}
            contenders["prewarmed"] = ask
        elif pool:
            contenders["cold"] = _ask_a_new_process(plan)
            contenders["unpooled"] = start("ours", plan, **_NO_POOL)
            contenders["unpooled"](1)
            contenders["prewarmed"] = ask
        else:
            contenders |= {"cold": _ask_a_new_process(plan), "unpooled": ask}
            not_measured["prewarmed"] = "No pool: isolates, mounts and SANDROOM_POOL=0 have none."

        no_peers = _why_no_peers(workload, options) if with_peers else "--no-peers was given."
        for name in PEERS:
            try:
                if no_peers:
                    raise NotMeasuredError(no_peers)
                timeout = first.enforced.timeout if samples else peer_budget * plan.concurrency
                ask = start("peer", (name, plan, timeout))
                if failure := ask(1).tasks[0][-1].failure:
                    if not samples and "by its timeout" in failure:
                        raise NotMeasuredError("It is too slow for a quick run. Give --samples.")
                    raise NotMeasuredError(f"It failed with the benchmark's grants. {failure}")
                contenders[name] = ask
            except NotMeasuredError as error:
                not_measured[name] = str(error)

        refills_quickly = capabilities(first.enforced.wall).shares_kernel and not workload.database
        refill = 0.1 if refills_quickly else 0.5
        turns: dict[str, list[Turn]] = {name: [] for name in contenders}
        left = samples or max(SAMPLES, plan.concurrency)
        while left > 0:
            round_began = time.monotonic()
            for name, ask in list(contenders.items()):
                try:
                    turns[name].append(ask(min(left, plan.concurrency)))
                except NotMeasuredError as error:
                    not_measured[name] = str(error)
                    del contenders[name], turns[name]
                time.sleep(refill if name == "prewarmed" else 0.01)
            left -= plan.concurrency
            next_ends = time.monotonic() + (time.monotonic() - round_began)
            if not samples and next_ends - began > _BUDGET:
                break

    idle = trial.idle_resources(workload, options) if rates else IdleResources()
    series = {name: _series(name, taken, rates, idle) for name, taken in turns.items()}
    if is_remote and series:
        series["prewarmed"] = replace(series["prewarmed"], means=_ON_A_SERVER)
    return WorkloadReport(
        created=time.time(),
        machine=conditions,
        workload=workload.name,
        digest=workload.digest,
        server=(plan.url or os.environ["SANDROOM_URL"]) if is_remote else None,
        policy=plan.policy,
        concurrency=plan.concurrency,
        retries=plan.retries,
        enforced=first.enforced,
        pool=None if is_remote else pool,
        caches=_CACHES,
        first_request=first.ready,
        series=series,
        not_measured=not_measured,
    )
