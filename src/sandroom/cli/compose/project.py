"""The project that a `compose` command is about: its files, its name, and its running stack."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from sandroom.api.compose import Project
from sandroom.api.errors import ConflictError, InvalidRequestError, NotFoundError, suggestion
from sandroom.api.stacks import StackInfo
from sandroom.sdk.compose.reader import default_folder, read_name, read_project
from sandroom.sdk.handles.async_compose import ComposeOptions, volume_options
from sandroom.sdk.handles.compose import Compose

# The label of the stacks that `up` starts. It keeps these commands away from a program's stack
# that happens to have the same name, such as an eval's.
DIGEST_LABEL = "compose.digest"


class ProjectName(NamedTuple):
    name: str
    named_by: str = ""  # as in a Project: the folder, unless the caller gave the name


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

    def project_name(self) -> ProjectName:
        """With -p, no file is needed."""
        if self.name:
            return ProjectName(self.name)
        return ProjectName(
            *read_name(self._location(), folder=self.folder, env_files=self.env_files)
        )


def stacks_named(project: Project | ProjectName, stacks: Sequence[StackInfo]) -> list[StackInfo]:
    """Picks the project's stacks, oldest first. Two exist only until one `up` sees the other's.

    Any file can claim any name, so it reaches only a stack that was started from its own folder.
    """
    own = [stack for stack in stacks if stack.name == project.name and DIGEST_LABEL in stack.labels]
    own.sort(key=lambda stack: (stack.created, stack.id))
    if not project.named_by:
        return own
    if own and own[0].folder != project.named_by:
        raise ConflictError(
            f"The project {project.name} is up from another folder, {own[0].folder!r:.200}.",
            f"Pass -p {project.name} if you mean that stack, or -p with another name for this one.",
        )
    return [stack for stack in own if stack.folder == project.named_by]


def running_stack(project: ProjectName) -> StackInfo:
    if found := stacks_named(project, Compose.stacks()):
        return found[0]
    raise NotFoundError(
        f"The project {project.name} is not up.", "Start it with `sandroom compose up`."
    )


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


def digest_of(project: Project, options: ComposeOptions) -> str:
    """Sums up what a stack is made from, so that `up` can tell whether one is out of date.

    The files of a copied bind count. A secret's value does not, since the digest is stored.
    """
    volumes = volume_options(project, options)
    stated = {
        **options,
        "secrets": {name: each.hosts for name, each in (options.get("secrets") or {}).items()},
        "functions": sorted(options.get("functions") or ()),
        "write_paths": volumes.live_paths,
        "unprotect": volumes.unprotect,
    }
    files = [list(_file_states(source)) for source in sorted(volumes.copies)]
    parts = [replace(project, named_by=""), stated, files]  # -p alone changes nothing
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()
