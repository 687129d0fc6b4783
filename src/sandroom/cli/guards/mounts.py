"""Adds guards and masks to the mounts of a room that the command line opens."""

import os
import resource
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sandroom.api.errors import InvalidRequestError
from sandroom.api.specs import MAX_MOUNTS, Mount
from sandroom.cli.console import tell
from sandroom.cli.guards.masks import Masks
from sandroom.cli.guards.path_rules import rules_for, tell_paths
from sandroom.guards.guard import Guard
from sandroom.guards.search_paths import distrust, installation_in
from sandroom.sdk.host_paths import host_errors
from sandroom.sdk.policy import Policy
from sandroom.sdk.profiles import users_folder


def remove_from_search_paths(folder: Path) -> list[Path]:
    """Takes a folder that the room can write off our own search paths for code.

    Gives the parts of our own installation that lie in it, to be kept read-only.
    """
    ours = installation_in(folder)
    distrust(folder)
    for path in ours:
        tell(f"{path} is read-only, because Sandroom itself runs from there")
    return ours


def _profiles_to_protect(root: Path) -> list[Path]:
    """The user's profiles open doors unasked, and can be in a folder of dotfiles."""
    folder = users_folder()
    if (real := folder.resolve()) == root:
        raise InvalidRequestError(f"{root} holds your profiles, which no room may change.")
    if real.is_relative_to(root):
        real.mkdir(parents=True, exist_ok=True)  # only what exists can be made read-only
    return [folder, *folder.glob("*.toml")]


class GuardedMounts(ExitStack):
    """All the guards and masks of one room. Close the room first, so that the sweeps see it all."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy = policy
        self._stated = list(policy.options.get("mounts") or ())
        self._added: dict[str, Mount] = {}
        self._guards: list[Guard] = []
        self._discarded: set[Path] = set()

    def add(self, mounts: Iterable[Mount]) -> None:
        """A later mount at the same target replaces an earlier one."""
        self._added |= {mount.target: mount for mount in mounts}

    def guard(self, mount: Mount, also: Iterable[Path], roots: Sequence[Path] = ()) -> Guard:
        """Starts a guard for the mount's source. `also` and `roots` are as for Guard."""
        if not self._guards:
            for number in (signal.SIGTERM, signal.SIGHUP):  # so that the sweep gets to run
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        root = Path(mount.source).resolve()
        guard = self.enter_context(Guard(root, rules_for(self._policy, root), roots))
        with host_errors():
            guard.start([*also, *self._policy.files, *_profiles_to_protect(root)])
            if not self._guards:
                self.masks = Masks(guard.scratch)
            self._guards.append(guard)
            self.add(guard.mounts(pin_folders=mount.writable, at=mount.target))
            for path in guard.hidden:
                self.masks.hide(path, os.path.join(mount.target, path.relative_to(root)))
        return guard

    def keep_read_only(self, folder: Path) -> list[Path]:
        """Mounts a project folder read-only and lists it, unless the user has unprotected it."""
        root = self._guards[0].root
        if rules_for(self._policy, root).protected.is_removed(str(folder.relative_to(root))):
            return []
        self.add([Mount(folder, str(folder))])
        return [folder]

    def discard_changes(self, folder: Path) -> None:
        """Lets the room write to a copy of a protected folder, if it has that folder read-only."""
        mount = self._added.get(str(folder))
        if mount and mount.mode == "ro" and mount.source == mount.target and folder.is_dir():
            self.add([Mount(folder, str(folder), copy_on_write=True)])
            self._discarded.add(folder)

    def guard_stated(self) -> None:
        """Guards the writable folders of `--mount` and of the policy."""
        for mount in self._stated:
            if mount.writable and os.path.isdir(mount.source):
                self.guard(mount, remove_from_search_paths(Path(mount.source).resolve()))

    def _has_mount_point(self, mount: Mount) -> bool:
        """False if a folder that the user mounted above it has nothing there, or a symlink."""
        target = Path(mount.target)
        above = [stated for stated in self._stated if Path(stated.target) in target.parents]
        if not above:
            return True
        nearest = max(above, key=lambda stated: len(stated.target))
        point = Path(os.path.realpath(nearest.source), target.relative_to(nearest.target))
        return os.path.exists(point) and os.path.realpath(point) == str(point)

    def apply(self, *, configure_git: bool = False) -> None:
        """Puts the mounts into the policy. One that the user stated wins over ours."""
        options, blanks = self._policy.options, self.masks.mounts
        self.add(blanks)
        if blanks or configure_git:
            mount, env = self.masks.configure_git(self._guards[0].root)
            self.add([mount])
            options["env"] = env | dict(options.get("env") or {})
        stated = {mount.target for mount in self._stated}
        ours = [
            mount
            for mount in self._added.values()
            if mount.target not in stated and self._has_mount_point(mount)
        ]
        if len(ours) + len(self._stated) > MAX_MOUNTS:
            raise InvalidRequestError(
                f"Protecting and hiding paths takes {len(ours)} mounts, of at most {MAX_MOUNTS}.",
                "Name a folder that holds many of them with --protect, --unprotect or --show.",
            )
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # each mount takes one or two
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        options["mounts"] = [*ours, *self._stated]
        for mount in (*ours, *self._stated):
            self.masks.make_mount_point(mount)

    def report(self, *, failed: bool = False) -> None:
        tell_paths("discarded any changes to", self._discarded, "to keep them", "--unprotect")
        for guard in self._guards:
            listed = guard.worth_naming(failed=failed) - self._discarded
            tell_paths("kept read-only:", listed, "to allow changes", "--unprotect")
            tell_paths("hid", guard.hidden.values(), "to show", "--show")


@contextmanager
def guard_stated_mounts(policy: Policy) -> Iterator[None]:
    """Guards the policy's writable folders while the block runs, and then names what it held."""
    with GuardedMounts(policy) as guarded:
        guarded.guard_stated()
        guarded.apply()
        yield
        guarded.report()
