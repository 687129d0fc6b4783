"""Decides which binds are live. The others are sent by content, so no engine opens their paths."""

import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from sandroom.api.compose import Project
from sandroom.api.errors import InvalidRequestError, NotFoundError
from sandroom.api.volumes import (
    COPY_NAME,
    MAX_BINDS,
    VolumeOptions,
    find_outer,
    is_within,
    outermost,
)
from sandroom.sdk.host_paths import StrPath, host_errors
from sandroom.sdk.image.files import OnDisk, items_at, on_disk, pack
from sandroom.sdk.transport.link import Link
from sandroom.sdk.transport.uploads import Blob, uploaded

T = TypeVar("T")
_ATTEMPTS = 8


def _items(source: str, granted: Sequence[str]) -> list[OnDisk]:
    """Lists a source. A granted folder in it is only a mount point, so its files are left out."""
    top = on_disk(COPY_NAME, source)
    inside = items_at(Path(source), f"{COPY_NAME}/", lambda path: os.path.dirname(path) in granted)
    return [top, *inside] if os.path.isdir(source) else [top]


def real_paths(option: str, paths: Iterable[StrPath]) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        raise InvalidRequestError(f"{option} is a list of paths.")
    return list(dict.fromkeys(os.path.realpath(os.path.expanduser(path)) for path in paths))


def _check_writes(project: Project, writable: Sequence[str], *, is_local: bool) -> None:
    """Refuses a bind whose writes could not be kept, so that none is dropped unasked."""
    written = dict.fromkeys(bind.source for bind in project.binds if not bind.read_only)
    if not (refused := [source for source in written if not find_outer(source, writable)]):
        return
    copy = "For a copy whose changes are dropped, pass copy_binds=True or --copy-binds."
    if is_local:
        raise InvalidRequestError(
            f"A service would write to {', '.join(refused):.600}, which needs a grant.",
            f"Add :ro to the bind, or allow it with write_paths= or --write. {copy}",
        )
    raise InvalidRequestError(
        f"What a service on a server writes to {', '.join(refused):.600} cannot come back here.",
        f"Add :ro to the bind, or use a named volume. {copy}",
    )


def plan_binds(
    project: Project,
    *,
    is_local: bool,
    copy_binds: bool = False,
    write_paths: Iterable[StrPath] = (),
    unprotect: Iterable[StrPath] = (),
) -> VolumeOptions:
    """Gives the options for the project's binds, with nothing uploaded yet for the copies."""
    sources = dict.fromkeys(bind.source for bind in project.binds)
    if len(sources) > MAX_BINDS:
        raise InvalidRequestError(f"A project binds at most {MAX_BINDS} paths.")
    writable = real_paths("write_paths", write_paths)
    for path in writable:
        if not any(is_within(path, source) or is_within(source, path) for source in sources):
            raise InvalidRequestError(
                f"No service binds {path}, so none could write to it.",
                "A relative path starts at the current folder, and not at the compose file's.",
            )
    live = writable.copy()
    # A file that lies in the home folder has not made all of that its own.
    is_own = project.folder and not is_within(os.path.realpath(Path.home()), project.folder)
    own = [project.folder] if is_own else []
    if not copy_binds:
        _check_writes(project, [*own, *writable] if is_local else writable, is_local=is_local)
        live += sources if is_local else ()
    return VolumeOptions(
        copies=dict.fromkeys(outermost(path for path in sources if not find_outer(path, live))),
        live_paths=outermost(live),
        guarded=outermost([*own, *writable]) if is_local else (),
        unprotect=tuple(real_paths("unprotect", unprotect)),
    )


def pack_binds(project: Project, options: VolumeOptions) -> tuple[VolumeOptions, list[Blob]]:
    """Packs the binds that are copies. It blocks."""
    with host_errors():
        for bind in project.binds:
            if not bind.create_host_path:
                os.stat(bind.source)
        blobs = {
            source: pack(source, _items(source, options.live_paths))
            for source in filter(os.path.exists, options.copies)
        }
    digests = {source: blob.digest for source, blob in blobs.items()}
    return replace(options, copies=options.copies | digests), list(blobs.values())


async def call_with_binds(link: Link, blobs: Sequence[Blob], call: Callable[[], Awaitable[T]]) -> T:
    """Uploads the blobs for the call, and again if another caller has removed one meanwhile."""
    attempt = 1
    while True:
        try:
            async with uploaded(link, blobs):
                return await call()
        except NotFoundError as error:
            is_ours = any(f"upload {blob.digest:.12}" in error.message for blob in blobs)
            if not is_ours or attempt == _ATTEMPTS:
                raise
            attempt += 1
