"""Prepares the home folder of a wrapped command's room, and finds what was installed only there."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sandroom.api.errors import InvalidRequestError, SandroomError
from sandroom.cli.console import some_of, tell
from sandroom.cli.wrap.persistence import PERSISTENT_HOME, Persistence
from sandroom.images.interpreter import VENV
from sandroom.sdk.handles.room import Room

# Where `npm install -g` and `cargo install` write, since the user's own prefixes are read-only.
INSTALLS = ".installs"
_STARTED = ".sandroom-started"

# The arguments are threes: a kind, a path in the home folder, and its target.
_PREPARE = f"""[ -d ~ ] || mkdir -p ~
touch ~/{_STARTED}
printf '\\nPATH="%s"\\n' "$(printf %s "$PATH" | sed 's/["$`\\\\]/\\\\&/g')" >>~/.profile
while [ $# -gt 0 ]; do
    kind=$1 name=$2 path=$HOME/$2 target=$3
    shift 3
    case $kind:$target in
        cache:*/) [ -d "$target" ] || mkdir -p "$target"; [ -w "$target" ] || continue ;;
        cache:*) [ -w "${{target%/*}}" ] || continue ;;
    esac
    [ -d "${{path%/*}}" ] || mkdir -p "${{path%/*}}"
    ln -sT "${{target%/}}" "$path" || [ $kind != persist ] || echo "~/$name"
done"""

# For each installer, where it leaves one entry for each package.
_INSTALLED = {
    "pip": (
        f"{VENV}/lib/python*/site-packages/*.dist-info",
        "~/.local/lib/python*/site-packages/*.dist-info",
        "/usr/local/lib/python*/*-packages/*.dist-info",
    ),
    "npm": (
        f"~/{INSTALLS}/lib/node_modules/[!@]*",
        f"~/{INSTALLS}/lib/node_modules/@*/*",
        "/usr/local/lib/node_modules/*",
        "/usr/lib/node_modules/*",
    ),
    "cargo": (f"~/{INSTALLS}/bin/*", "~/.cargo/bin/*"),
    "uv": ("~/.local/share/uv/tools/*", "~/.local/share/uv/python/*"),
    "pipx": ("~/.local/share/pipx/venvs/*",),
    "go": ("~/go/bin/*",),
    "apt": ("/var/lib/dpkg/info/*.list",),
}
_FIND_INSTALLED = f"""list() {{
    installer=$1; shift
    for path; do
        [ -L "$path" ] || [ ! "$path" -nt ~/{_STARTED} ] || echo "$installer $(realpath "$path")"
    done
}}
[ -e ~/{_STARTED} ] || exit
""" + "\n".join(f"list {name} {' '.join(patterns)}" for name, patterns in _INSTALLED.items())


def _words(kind: str, links: Iterable[tuple[object, object]]) -> list[str]:
    return [word for path, target in links for word in (kind, str(path), str(target))]


def prepare_home(room: Room, persistence: Persistence, tools: Mapping[Path, Path]) -> None:
    """Links persistent folders and the user's tools into `~`, and keeps PATH for login shells."""
    words = _words("persist", persistence.links.items())
    words += _words("cache", persistence.cache_links.items())
    words += _words("tool", tools.items())
    done = room.exec(["/bin/sh", "-c", _PREPARE, "sh", *words])
    if failed := done.stdout.splitlines() if done.ok else [f"~/{n}" for n in persistence.links]:
        raise InvalidRequestError(
            f"{some_of(failed)} cannot persist: the room has it already, or cannot write there.",
            "Leave it out of the image and the mounts, or pass --no-profile.",
        )


def tell_lost_installs(room: Room, is_hosts: Callable[[Path], bool]) -> None:
    """Names the packages that end with the room. `is_hosts` says which paths are on the host."""
    found: dict[str, list[str]] = {}
    listing = ""
    with suppress(SandroomError):  # the room has ended, as at its lifetime
        listing = room.exec(["/bin/sh", "-c", _FIND_INSTALLED], timeout=10).stdout
    for line in listing.splitlines():
        installer, _, path = line.partition(" ")
        if installer in _INSTALLED and not (
            path.startswith(PERSISTENT_HOME) or is_hosts(Path(path))
        ):
            name = re.sub(r"\.dist-info$|(:\w+)?\.list$", "", os.path.basename(path))
            found.setdefault(installer, []).append(name)
    if found:
        listed = "; ".join(f"{some_of(names)} ({installer})" for installer, names in found.items())
        tell(f"installed outside the project, and gone with the room: {listed}")
        tell("to keep a package, install it in the project (.venv, node_modules), or outside wrap")
