"""The project that a `compose` command is about: its files, its name, and its running stack."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from sandroom.api.compose import Project, ServiceMount
from sandroom.api.errors import InvalidRequestError, NotFoundError, suggestion
from sandroom.api.stacks import StackInfo
from sandroom.sdk.compose.reader import default_folder, read_name, read_project
from sandroom.sdk.handles.async_compose import ComposeOptions
from sandroom.sdk.handles.compose import Compose

# The label of the stacks that `up` starts. It keeps these commands away from a program's stack
# that happens to have the same name, such as an eval's.
DIGEST_LABEL = "compose.digest"


class ProjectFlags(NamedTuple):
    """The flags that come before the subcommand."""

    files: Sequence[str]
    name: str | None
    folder: str | None
    env_files: Sequence[str]
    profiles: Sequence[str]

    def _location(self) -> str | list[str]:
        return list(self.files) or self.folder or default_folder()

    def read(self, **grants: Any) -> Project:
        return read_project(
            self._location(),
            folder=self.folder,
            env_files=self.env_files,
            profiles=self.profiles,
            name=self.name,
            **grants,
        )

    def project_name(self) -> str:
        """With -p, no file is needed."""
        return self.name or read_name(
            self._location(), folder=self.folder, env_files=self.env_files
        )


def stacks_named(name: str, stacks: Sequence[StackInfo]) -> list[StackInfo]:
    """Picks the project's stacks, oldest first. Two exist only until one `up` sees the other's."""
    own = [stack for stack in stacks if stack.name == name and DIGEST_LABEL in stack.labels]
    return sorted(own, key=lambda stack: (stack.created, stack.id))


def running_stack(name: str) -> StackInfo:
    if found := stacks_named(name, Compose.stacks()):
        return found[0]
    raise NotFoundError(f"The project {name} is not up.", "Start it with `sandroom compose up`.")


def check_services(wanted: Sequence[str], known: Sequence[str]) -> None:
    for name in wanted:
        if name not in known:
            raise InvalidRequestError(f"There is no service {name!r:.80}.", suggestion(name, known))


def with_services(project: Project, names: Sequence[str]) -> Project:
    """Keeps the named services and those that they depend on. No name stands for all."""
    check_services(names, list(project.services))
    needed, pending = set(), list(names or project.services)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += project.services[name].depends_on
    return replace(project, services={n: s for n, s in project.services.items() if n in needed})


def _file_states(source: str) -> Iterator[tuple[str, int, int]]:
    """Yields the path, size and time of each file at or under `source`."""
    below = (Path(folder, name) for folder, _, names in os.walk(source) for name in names)
    for path in sorted(below) if os.path.isdir(source) else [Path(source)]:
        if os.path.lexists(path):
            state = path.lstat()
            yield os.fsencode(path).hex(), state.st_size, state.st_mtime_ns


def _live_paths(options: ComposeOptions) -> list[str]:
    return [os.path.realpath(path) for path in options.get("write_paths") or ()]


def copied_binds(project: Project, options: ComposeOptions) -> list[ServiceMount]:
    """Lists the binds that are not granted as writable, and so are copies."""
    live = _live_paths(options)
    return [
        mount
        for service in project.services.values()
        for mount in service.volumes
        if mount.type == "bind" and not any(map(Path(mount.source).is_relative_to, live))
    ]


def digest_of(project: Project, options: ComposeOptions) -> str:
    """Sums up what a stack is made from, so that `up` can tell whether one is out of date.

    The files of a copied bind count. A secret's value does not, since the digest is stored.
    """
    copied = {bind.source for bind in copied_binds(project, options)}
    stated = {
        **options,
        "secrets": {name: each.hosts for name, each in (options.get("secrets") or {}).items()},
        "functions": sorted(options.get("functions") or ()),
        "write_paths": _live_paths(options),
    }
    files = [list(_file_states(source)) for source in sorted(copied)]
    return hashlib.sha256(msgspec.json.encode([project, stated, files], order="sorted")).hexdigest()
