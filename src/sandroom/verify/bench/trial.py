"""Runs a workload through the public SDK, and times it."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from msgspec import Struct
from msgspec.structs import asdict

from sandroom.api.errors import BusyError, InvalidRequestError, SandroomError
from sandroom.api.limits import Limits
from sandroom.api.metering import RateCard
from sandroom.api.results import Enforced, Usage
from sandroom.api.settings import Settings
from sandroom.sdk.handles.database import Database
from sandroom.sdk.handles.room import Room
from sandroom.sdk.handles.room_options import RoomOptions
from sandroom.sdk.transport.routing import default_client
from sandroom.verify.bench.cost import Cost, IdleResources, price, stored_bytes
from sandroom.verify.workloads import Workload, describe_failure
from sandroom.walls.catalog import capabilities

PERCENTILE_METHOD = "nearest rank"
WARM_UPS = 2  # the pool is stocked from the second request on
_BUSY_TIMEOUT = 30  # seconds for which a request is retried after BusyError


class Attempt(Struct, kw_only=True):
    """One try at a task. `ready` and `accepted` are seconds from the request."""

    ready: float | None = None
    accepted: float | None = None
    failure: str = ""
    queued: float = 0
    usage: list[Usage] = []  # of each room that it opened
    enforced: Enforced | None = None


Task = list[Attempt]  # the first attempt, and its retries


class Measurement(Struct, frozen=True, kw_only=True):
    tasks: int
    ready: list[float]
    accepted: list[float]
    queued: list[float]
    failures: list[str]  # one for each attempt that failed, whether or not a retry made up for it
    cost: Cost | None = None

    @property
    def cost_per_accepted(self) -> float | None:
        return self.cost.per_accepted if self.cost else None


def percentile(samples: Sequence[float], p: float) -> float:
    """The smallest sample that `p` per cent of them, such as 95, do not exceed."""
    if not samples or not 0 < p <= 100:
        raise InvalidRequestError("A percentile needs samples, and 0 < p <= 100.")
    return sorted(samples)[math.ceil(len(samples) * p / 100) - 1]


def is_remote(options: RoomOptions) -> bool:
    return bool(options.get("client") or default_client())


def runs_programs(options: RoomOptions) -> bool:
    """Whether rooms with these options have Linux processes. A default wall always does."""
    wall = options.get("wall")
    return not wall or capabilities(wall).runs_programs


def can_be_pooled(options: RoomOptions) -> bool:
    """The pool holds only Linux rooms that have no mounts."""
    return runs_programs(options) and not options.get("mounts")


def _with_dependencies(workload: Workload, options: RoomOptions) -> RoomOptions:
    """Adds the workload's options to the policy's. The policy's limits and variables win."""
    merged = options.copy()
    stated = [*asdict(workload.limits).items(), *asdict(options.get("limits") or Limits()).items()]
    merged["limits"] = Limits(**{name: value for name, value in stated if value is not None})
    merged["packages"] = [*dict.fromkeys([*(options.get("packages") or ()), *workload.packages])]
    merged["preload"] = [*dict.fromkeys([*(options.get("preload") or ()), *workload.preload])]
    merged["env"] = {**workload.env, **(options.get("env") or {})}
    if workload.image:
        if options.get("image") not in (None, workload.image):
            raise InvalidRequestError("The policy and the workload name different images.")
        merged["image"] = workload.image
    return merged


def attempt(workload: Workload, options: RoomOptions, requested: float | None = None) -> Attempt:
    """Runs the workload once in a new room. `requested` is a time from time.perf_counter."""
    started = time.perf_counter()
    requested = started if requested is None else requested
    outcome = Attempt(failure=workload.unsupported(options.get("wall")))
    opened: list[Room | Database] = []

    def open_rooms() -> Room:
        merged = _with_dependencies(workload, options)
        if database_spec := workload.database:
            seed = [workload.folder / name for name in database_spec.seed]
            database = Database(seed=seed, wall=options.get("wall"), client=options.get("client"))
            opened.append(stack.enter_context(database))
            merged["databases"] = {
                **(options.get("databases") or {}),
                database_spec.variable: database,
            }
        room = stack.enter_context(Room(**merged))
        opened.append(room)
        return room

    def wait_for_rooms() -> Room:
        while True:
            try:
                return open_rooms()
            except BusyError as error:
                stack.close()  # a database that waited here would keep another task's room out
                if time.perf_counter() - started > _BUSY_TIMEOUT:
                    raise
                time.sleep(error.retry_after if is_remote(options) else 0.01)
                outcome.queued = time.perf_counter() - started

    def work(room: Room) -> str:
        outcome.enforced = room.enforced
        for name in workload.files:
            room.upload(workload.folder / name, name)
        if workload.setup and (failure := describe_failure("The setup", room.exec(workload.setup))):
            return failure
        outcome.ready = time.perf_counter() - requested
        if not capabilities(room.enforced.wall).runs_programs:
            return workload.rejection(room.run(workload.javascript or ""), room.exec)
        result = room.exec(workload.command) if workload.command else room.run(workload.code or "")
        return workload.rejection(result, room.exec)

    if outcome.failure:
        return outcome
    try:
        with ExitStack() as stack:
            outcome.failure = work(wait_for_rooms())
            if not outcome.failure:
                outcome.accepted = time.perf_counter() - requested
        if is_remote(options):
            for handle in opened:
                events = handle.events(type="room.queued")
                outcome.queued += sum(event.detail["seconds"] for event in events)
    except SandroomError as error:
        outcome.accepted, outcome.failure = None, outcome.failure or str(error)
    for handle in opened:
        with suppress(SandroomError):  # the server is gone, which has failed the attempt
            outcome.usage.append(handle.usage())
    return outcome


def rejects_a_wrong_result(workload: Workload, options: RoomOptions) -> bool:
    """The control: a task that runs, but does none of the work, must fail the acceptance."""
    return attempt(workload.with_a_wrong_result(), options).failure.startswith("Not accepted")


def with_retries(once: Callable[[float], Attempt], requested: float, retries: int) -> Task:
    task = [once(requested)]
    while task[-1].failure and len(task) <= retries:
        task.append(once(requested))
    return task


def idle_resources(workload: Workload, options: RoomOptions) -> IdleResources:
    if is_remote(options):
        return IdleResources()
    settings = Settings.from_environment()
    spare_rooms = settings.pool if can_be_pooled(options) else 0
    if workload.database:  # its rooms are pooled separately
        spare_rooms += settings.pool
    return IdleResources(spare_rooms, stored_bytes(settings))


def summarize(
    tasks: Sequence[Task], seconds: float, rates: RateCard | None, idle: IdleResources
) -> Measurement:
    attempts = [each for task in tasks for each in task]
    readies = ([each.ready for each in task if each.ready is not None] for task in tasks)
    cost = None
    if rates:
        cost = price(
            rates,
            accepted=[each.usage for each in attempts if not each.failure],
            failed=[each.usage for each in attempts if each.failure],
            tasks=len(tasks),
            seconds=seconds,
            idle=idle,
        )
    return Measurement(
        tasks=len(tasks),
        ready=[times[0] for times in readies if times],
        accepted=[each.accepted for each in attempts if each.accepted is not None],
        queued=[sum(each.queued for each in task) for task in tasks],
        failures=[each.failure for each in attempts if each.failure],
        cost=cost,
    )


def measure(
    workload: Workload, options: RoomOptions, *, samples: int, rates: RateCard | None = None
) -> Measurement:
    """Times tasks one after another in this process, once the pool is warm."""
    for _ in range(WARM_UPS):
        attempt(workload, options)
    started = time.perf_counter()
    tasks = [[attempt(workload, options)] for _ in range(samples)]
    seconds = time.perf_counter() - started
    idle = idle_resources(workload, options) if rates else IdleResources()
    return summarize(tasks, seconds, rates, idle)
