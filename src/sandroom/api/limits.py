"""Limits as the caller states them, and as numbers."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from sandroom.api.errors import InvalidRequestError, suggestion
from sandroom.api.units import parse_count, parse_number, parse_seconds, parse_size

Seconds = float | str | None  # a number, or text such as "5m" or "unlimited"
# name: (parser, default, the least that a room can start with)
_LIMITS: dict[str, tuple[Callable[[str, object], Any], object, object]] = {
    "memory": (parse_size, "512MiB", "256KiB"),
    "cpus": (parse_number, 1, 0.01),
    "processes": (parse_count, 256, 1),
    "disk": (parse_size, "1GiB", "64KiB"),
    "output": (parse_size, "10MiB", 1),
    "timeout": (parse_seconds, 60, 0.001),
    "idle": (parse_seconds, 300, 0.001),
    "lifetime": (parse_seconds, 3600, 0.001),
    "gas": (parse_count, "unlimited", 1),
}
MOST_IN_MEMORY = 1 << 30  # a room with a larger limits.disk has its files on disk, by default
_UP_TO = "up to "  # begins an amount that a tenant's ceiling lowers, and does not refuse
_DEFAULTS = {name: parse(name, default) for name, (parse, default, _) in _LIMITS.items()}


class Quota(Struct, frozen=True, kw_only=True):
    """Limits in bytes and seconds. None is unlimited."""

    memory: int | None
    cpus: float | None
    processes: int | None
    disk: int | None
    output: int | None
    timeout: float | None
    idle: float | None
    lifetime: float | None
    gas: int | None
    explicit: frozenset[str]  # these must hold, or the room is refused


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a room may use. A limit that is left out has a safe default.

    A size is a number of bytes, or text such as `"512MiB"` or `"10MB"`. A time is a number of
    seconds, or text such as `"5m"`. `"unlimited"` lifts a limit. On a server, `"up to 4GiB"` asks
    for that amount, or for the tenant's ceiling if that is lower.

    Attributes:
        memory: The memory of all its processes together. Past it, a process is killed. The default
            is 512 MiB, or 128 MiB in an isolate.
        cpus: The CPU time that it gets, in cores. Past it, the room is slowed. The default is 1.
        processes: Its processes and threads at one time. The default is 256.
        disk: The size of all that it writes, outside writable mounts. The default is 1 GiB, or 64
            MiB in an isolate.
        output: The size of each of stdout and stderr, for each call. The rest is dropped. The
            default is 10 MiB.
        timeout: The time for each command or cell, after which it is stopped. The default is 60
            seconds.
        idle: The time without use after which the room sleeps. The default is 5 minutes.
        lifetime: The time after which the room closes. The default is an hour, or no limit for an
            `Isolate`.
        gas: The steps of work that each cell may take, in an isolate only. By default there is no
            limit.
    """

    memory: int | str | None = None
    cpus: float | str | None = None
    processes: int | str | None = None
    disk: int | str | None = None
    output: int | str | None = None
    timeout: float | str | None = None
    idle: float | str | None = None
    lifetime: float | str | None = None
    gas: int | str | None = None

    def __post_init__(self) -> None:
        self.resolve()

    def resolve(self) -> Quota:
        stated, explicit = {}, set()
        for name, (parse, _, minimum) in _LIMITS.items():
            if (value := getattr(self, name)) is None:
                continue
            is_flexible = isinstance(value, str) and value.lower().startswith(_UP_TO)
            stated[name] = parse(f"limits.{name}", value[len(_UP_TO) :] if is_flexible else value)
            if stated[name] is not None and not is_flexible:
                explicit.add(name)
            if stated[name] is not None and stated[name] < parse(name, minimum):
                raise InvalidRequestError(
                    f"limits.{name} of {value!r} is too small.", f"Use at least {minimum}."
                )
        return Quota(**(_DEFAULTS | stated), explicit=frozenset(explicit))


def deadline(stated: float | str | None, default: float | None) -> float | None:
    return default if stated is None else parse_seconds("timeout", stated)


def option_hint(name: str, known: Iterable[str]) -> str:
    """Says what to write in place of an option that does not exist."""
    if name in Limits.__struct_fields__:
        return f"Use limits=Limits({name}=...)."
    return suggestion(name, known)
