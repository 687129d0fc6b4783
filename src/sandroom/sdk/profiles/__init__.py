"""Profiles are policy files with a name: the user's own, and the built-in ones in this folder."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from sandroom.api.errors import InvalidRequestError, suggestion

BUILT_IN = Path(__file__).parent


def users_folder() -> Path:
    config = os.environ.get("XDG_CONFIG_HOME", "")
    # A relative path would start at the project.
    return Path(config if os.path.isabs(config) else Path.home() / ".config", "sandroom/profiles")


def find_profile(name: str, excluded: Collection[Path] = ()) -> Path | None:
    """The user's profile of that name, or else the built-in one."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        return None
    paths = (folder / f"{name}.toml" for folder in (users_folder(), BUILT_IN))
    return next((path for path in paths if os.path.lexists(path) and path not in excluded), None)


def named_profile(name: str, excluded: Collection[Path] = ()) -> Path:
    if path := find_profile(name, excluded):
        return path
    if any(path.stem == name for path in excluded):
        raise InvalidRequestError(f"The profile {name!r} extends itself.")
    known = {path.stem for folder in (users_folder(), BUILT_IN) for path in folder.glob("*.toml")}
    raise InvalidRequestError(
        f"There is no profile {name!r}, built in or in {users_folder()}.",
        suggestion(name, sorted(known)),
    )
