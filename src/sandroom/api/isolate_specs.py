"""The options and limits that are particular to isolates."""

import math
import os
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from sandroom.api.errors import InvalidRequestError, LimitUnenforceableError, host_file_error
from sandroom.api.limits import Limits, Quota

Seed = int | str | None
Clock = float | str | datetime | None
Modules = Mapping[str, str | os.PathLike[str]]
_DEFAULTS = {"memory": 128 << 20, "disk": 64 << 20}
_MAX_MEMORY = 2000 << 20  # of the 2 GiB that signed 32-bit addresses reach
_MAX_MODULES = 256 << 20
_SOURCES = (".js", ".mjs", ".cjs", ".json")


def isolate_quota(limits: Limits) -> Quota:
    quota = limits.resolve()
    if quota.cpus and quota.cpus < 1:
        raise LimitUnenforceableError("An isolate takes one whole core.", "Use limits.gas.")
    quota = replace(quota, **{k: v for k, v in _DEFAULTS.items() if getattr(limits, k) is None})
    return replace(quota, memory=min(quota.memory or _MAX_MEMORY, _MAX_MEMORY), cpus=1, processes=1)


def check_language(language: str | None) -> None:
    if language is not None and str(language).lower() not in ("javascript", "js"):
        raise InvalidRequestError(
            f"An isolate cannot run {language!r} cells.",
            'It runs JavaScript. Use wall="container".',
        )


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


def _files_of(name: str, path: Path) -> Iterator[tuple[str, Path]]:
    """Yields each module's name and file. A symlink in a folder is left out, not followed."""
    if not path.is_dir():
        is_data = path.suffix == ".json" and not name.endswith(".json")
        yield f"{name}.json" if is_data else name, path  # the guest knows JSON by its name
    for folder, _, names in os.walk(path):
        for file in (Path(folder, name) for name in names):
            if file.suffix in _SOURCES and file.is_file() and not file.is_symlink():
                yield f"{name}/{file.relative_to(path).as_posix()}".removeprefix("./"), file


def read_modules(modules: Modules) -> dict[str, str]:
    """A str is source. A path is a file, or a folder whose files go under the name."""
    if not isinstance(modules, Mapping):
        raise InvalidRequestError("modules takes a dict of names to source or to a Path.")
    sources, size = {}, 0
    for name, source in modules.items():
        if not isinstance(name, str) or not isinstance(source, str | os.PathLike):
            raise InvalidRequestError(f"The module {name!r} is neither source nor a Path.")
        name = name.removeprefix("./")
        if isinstance(source, str):
            sources[name] = source.removeprefix("\ufeff")
            continue
        for key, file in _files_of(name, Path(source)):
            try:
                if (size := size + file.stat().st_size) > _MAX_MODULES:
                    raise InvalidRequestError("The modules are larger than 256 MiB.")
                sources[key] = file.read_text("utf-8-sig")
            except OSError as error:
                raise host_file_error(error) from None
            except UnicodeError:
                raise InvalidRequestError(f"{file} is not UTF-8.", "Save it as UTF-8.") from None
    return sources
