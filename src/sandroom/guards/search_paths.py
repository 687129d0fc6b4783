"""Finds the code of this process that lies in a folder which a room can write."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

SEARCH_VARIABLES = frozenset({"PATH", "PYTHONPATH", "LD_LIBRARY_PATH"})


def installation_in(folder: Path) -> list[Path]:
    """Lists the parts of Python's and Sandroom's installation that are in the folder."""
    parts = {Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[1]}
    return [path for path in parts if path.resolve().is_relative_to(folder)]


def trusted(entries: Iterable[str], folder: Path) -> list[str]:
    """Takes the folder off a search path, but for our installation, which is kept read-only."""
    ours = [path.resolve() for path in installation_in(folder)]

    def is_trusted(entry: str) -> bool:
        path = Path(entry).resolve()
        inside = path.is_relative_to(folder) or Path(entry).is_relative_to(folder)
        return os.path.isabs(entry) and (not inside or any(map(path.is_relative_to, ours)))

    return list(filter(is_trusted, entries))


def distrust(folder: Path) -> None:
    """Takes the folder off this process's search paths for programs and modules."""
    sys.path[:] = trusted(sys.path, folder)
    for name in SEARCH_VARIABLES & os.environ.keys():
        if kept := ":".join(trusted(os.environ.pop(name).split(":"), folder)):
            os.environ[name] = kept


def own_code_in(folder: Path) -> list[Path]:
    """Lists our installation, and the folders in which a program that we start is looked for."""
    searched = (entry for name in SEARCH_VARIABLES for entry in os.environ.get(name, "").split(":"))
    return [*installation_in(folder), *(Path(entry) for entry in searched if os.path.isabs(entry))]
