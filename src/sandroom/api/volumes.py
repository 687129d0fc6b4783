"""What the caller of a stack has decided about its volumes and binds."""

import os
import posixpath
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from sandroom.api.compose import Service
from sandroom.api.images import Digest, Text
from sandroom.api.specs import Mount

COPY_NAME = "data"  # of the one file or folder at the top of a bind's upload
MAX_BINDS = 256
Paths = Annotated[tuple[Text, ...], Meta(max_length=MAX_BINDS)]


class VolumeOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A bind is live if its source is in one of `live_paths`, and is otherwise in a copy."""

    # The upload that holds each outermost source. None is an empty folder.
    copies: Annotated[dict[Text, Digest | None], Meta(max_length=MAX_BINDS)] = {}
    live_paths: Paths = ()
    # In these folders, no bind can change what the host runs unasked, but for `unprotect`.
    guarded: Paths = ()
    unprotect: Paths = ()
    keep: bool = False  # named volumes stay for the project's next stack


class KeptVolumesInfo(Struct, frozen=True, kw_only=True):
    """The named volumes that one compose project has kept.

    Attributes:
        project: The project's name.
        folder: The folder of the compose file that they were made for.
        bytes: The space that they take on the host.
    """

    project: str
    folder: str
    bytes: int


def is_within(path: str, folder: str) -> bool:
    """Whether a normalised path is the folder, or is under it."""
    return path == folder or path.startswith((folder.rstrip("/") + "/", os.path.join(folder, "")))


def find_outer(path: str, folders: Iterable[str]) -> str | None:
    """Returns the outermost of the folders that holds the path."""
    return min((folder for folder in folders if is_within(path, folder)), key=len, default=None)


def outermost(paths: Iterable[str]) -> tuple[str, ...]:
    """Leaves out each path that another one holds."""
    listed = dict.fromkeys(paths)
    return tuple(path for path in listed if find_outer(path, listed) == path)


def host_mounts(service: Service, options: VolumeOptions) -> tuple[Mount, ...]:
    """Lists the live mounts of a service: its granted binds, and granted paths inside its others.

    They name paths of the engine's host, so they need the same authority as any room's mounts.
    """
    granted = outermost(options.live_paths)
    targets = [mount.target for mount in service.volumes]
    mounts = {}
    for bind in (mount for mount in service.volumes if mount.type == "bind"):
        if find_outer(bind.source, granted):
            mounts[bind.target] = Mount(bind.source, bind.target, not bind.read_only)
        for path in granted:
            if path != bind.source and is_within(path, bind.source):
                target = posixpath.join(bind.target, posixpath.relpath(path, bind.source))
                covering = max((t for t in targets if is_within(target, t)), key=len)
                if covering == bind.target:  # and not hidden by another mount
                    mounts[target] = Mount(path, target, not bind.read_only)
    return tuple(mounts.values())
