"""The folders of a room's home that outlive it: package caches, and those that `persist` names.

Each is mounted from the project's state, and linked into the home folder from inside the room.
A room can plant symlinks in them, so the host never follows a path into one.
"""

import fcntl
import hashlib
import os
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from sandroom.api.settings import Settings
from sandroom.api.specs import Mount
from sandroom.cli.console import tell
from sandroom.cli.wrap.project_state import ProjectState
from sandroom.sdk.policy import Policy
from sandroom.walls.catalog import capabilities, default_wall

PERSISTENT_HOME = "/run/sandroom-home"
_CACHES = "/run/sandroom-caches"
_CACHE_FOLDERS = (".cache/pip", ".cache/uv", ".npm", ".cargo/registry", ".cargo/git")
# Cargo's locks are beside its caches, and two rooms have to share them too.
_CACHE_FILES = (".cargo/.package-cache", ".cargo/.package-cache-mutate", ".cargo/.global-cache")


def _outermost(names: list[str]) -> list[str]:
    paths = dict.fromkeys(map(PurePosixPath, names))
    return [str(path) for path in paths if paths.keys().isdisjoint(path.parents)]


class Persistence(ExitStack):
    """Holds one wrap's persistent folders until it is closed.

    Reviewed wraps have folders of their own. Otherwise a change that the user refused could wait in
    a cache or in an agent's hooks, and reach the project in the next wrap without a review.
    """

    def __init__(self, root: Path, policy: Policy, *, reviewed: bool) -> None:
        super().__init__()
        self._state, self._policy = ProjectState(root), policy
        self._mode = "reviewed" if reviewed else "direct"
        self.mounts: list[Mount] = []
        # From a path in the home folder to its target. A target that ends in "/" is a folder.
        self.links: dict[str, str] = {}
        self.cache_links: dict[str, str] = {}

    def open(self) -> None:
        options = self._policy.options
        stated = options.get("wall")
        wall = capabilities(stated) if stated else default_wall(Settings.from_environment())
        if not wall.writable_mounts:
            if self._policy.persist:
                tell(f"nothing persists, since the wall {wall.name} has no writable mounts")
            return
        # A room with its own kernel keeps its file locks to itself. A snapshot has its own wall.
        shares_locks = wall.shares_kernel and not options.get("snapshot")
        self._lock = fcntl.LOCK_SH if shares_locks else fcntl.LOCK_EX
        self.enter_context(self._state.in_use())
        for name in _outermost(self._policy.persist):
            source = self._state.folder / "persist" / self._mode / quote(name, safe="")
            if self._mount(source, target := f"{PERSISTENT_HOME}/{name}", f"~/{name}"):
                self.links[name] = f"{target}/"
        # What was compiled on one system may not run on another.
        system = options.get("image") or options.get("snapshot")
        system = hashlib.sha256(str(system).encode()).hexdigest()[:16] if system else "host"
        if self._mount(self._state.caches / f"{self._mode}-{system}", _CACHES, "the caches"):
            self.cache_links = {name: f"{_CACHES}/{name}/" for name in _CACHE_FOLDERS}
            self.cache_links |= {name: f"{_CACHES}/{name}" for name in _CACHE_FILES}

    def _mount(self, source: Path, target: str, what: str) -> bool:
        source.mkdir(parents=True, exist_ok=True)
        source.chmod(0o755)  # an earlier room may have changed it
        # The lock is beside the folder, where no room can take it.
        fd = os.open(f"{source}@lock", os.O_CREAT | os.O_RDWR, 0o600)
        self.callback(os.close, fd)
        try:
            fcntl.flock(fd, self._lock | fcntl.LOCK_NB)
        except BlockingIOError:
            tell(f"this wrap goes without {what}, which a wrap on another kernel is using")
            return False
        self.mounts.append(Mount(source, target, writable=True))
        return True
