"""The options and limits that are particular to isolates."""

import functools
import math
import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from sandroom.api.errors import InvalidRequestError, LimitUnenforceableError
from sandroom.api.limits import Limits, Quota

Seed = int | str | None
Clock = float | str | datetime | None
Modules = Mapping[str, str | os.PathLike[str]]
_DEFAULTS = {"memory": 128 << 20, "disk": 64 << 20}
_MAX_MEMORY = 2000 << 20  # of the 2 GiB that signed 32-bit addresses reach


@functools.lru_cache(64)
def isolate_quota(limits: Limits) -> Quota:
    quota = limits.resolve()
    if quota.cpus and quota.cpus < 1:
        raise LimitUnenforceableError("An isolate takes one whole core.", "Use limits.gas.")
    quota = replace(quota, **{k: v for k, v in _DEFAULTS.items() if getattr(limits, k) is None})
    return replace(quota, memory=min(quota.memory or _MAX_MEMORY, _MAX_MEMORY), cpus=1, processes=1)


def is_typescript(language: str | None) -> bool:
    """Raises for a language that an isolate cannot run."""
    name = "js" if language is None else str(language).lower()
    if name not in ("javascript", "js", "typescript", "ts"):
        raise InvalidRequestError(
            f"An isolate cannot run {language!r} cells.",
            'It runs JavaScript and TypeScript. Use wall="container".',
        )
    return name in ("typescript", "ts")


def seed_text(seed: Seed) -> str | None:
    if seed is not None and type(seed) not in (int, str):
        raise InvalidRequestError(f"seed cannot be {seed!r:.80}.", "Use an integer or a string.")
    return None if seed is None else str(seed)


def clock_start(clock: Clock) -> int | Literal["real"] | None:
    """Milliseconds since 1970, "real" for the host's clock, or None for the default."""
    if clock is None:
        return None
    if isinstance(clock, str) and clock.lower() == "real":
        return "real"
    try:
        moment = datetime.fromisoformat(clock) if isinstance(clock, str) else clock
        if isinstance(moment, datetime):
            moment = moment.timestamp() if moment.tzinfo else math.nan
        if not isinstance(moment, bool) and 0 <= moment <= 8.64e12:
            return round(moment * 1000)
    except (TypeError, ValueError):
        pass
    raise InvalidRequestError(
        f"clock cannot be {clock!r:.80}.",
        'Use "real", seconds since 1970, or a time with a zone, such as "2030-01-01T00:00Z".',
    )


def read_modules(modules: Modules) -> dict[str, str]:
    """A str is source. A path is a file, or a folder whose files go under the name."""
    if not isinstance(modules, Mapping):
        raise InvalidRequestError("modules takes a dict of names to source or to a Path.")
    sources, paths = {}, {}
    for name, source in modules.items():
        if not isinstance(name, str) or not isinstance(source, str | os.PathLike):
            raise InvalidRequestError(f"The module {name!r} is neither source nor a Path.")
        if isinstance(source, str):
            sources[name.removeprefix("./")] = source.removeprefix("\ufeff")
        else:
            paths[name.removeprefix("./")] = Path(source)
    if not paths:
        return sources
    from sandroom.api.module_files import read_paths

    return read_paths(paths, sources) | sources
