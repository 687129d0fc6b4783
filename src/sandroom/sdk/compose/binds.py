"""Sends the files that a project binds, by content, so that an engine never opens their paths."""

import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from sandroom.api.compose import Project
from sandroom.api.errors import InvalidRequestError, NotFoundError
from sandroom.api.volumes import COPY_NAME, MAX_BINDS, VolumeOptions, find_outer, is_within
from sandroom.sdk.host_paths import host_errors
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


def _granted(write_paths: Iterable[str | os.PathLike[str]], sources: Iterable[str]) -> list[str]:
    if isinstance(write_paths, str | os.PathLike):
        raise InvalidRequestError("write_paths is a list of paths.")
    granted = list(dict.fromkeys(os.path.realpath(os.path.expanduser(p)) for p in write_paths))
    for path in granted:
        if not any(is_within(path, source) or is_within(source, path) for source in sources):
            raise InvalidRequestError(
                f"No service binds {path}, so none could write to it.",
                "A relative path starts at the current folder, and not at the compose file's.",
            )
    return granted


def pack_binds(
    project: Project,
    write_paths: Iterable[str | os.PathLike[str]] = (),
    keep_volumes: bool = False,
) -> tuple[VolumeOptions, list[Blob]]:
    """Decides which binds are live, and packs the others. It blocks."""
    binds = [m for s in project.services.values() for m in s.volumes if m.type == "bind"]
    sources = dict.fromkeys(bind.source for bind in binds)
    if len(sources) > MAX_BINDS:
        raise InvalidRequestError(f"A project binds at most {MAX_BINDS} paths.")
    granted = _granted(write_paths, sources)
    copied = [source for source in sources if not find_outer(source, granted)]
    copies: dict[str, str | None] = {}
    blobs = []
    with host_errors():
        for bind in binds:
            if not bind.create_host_path:
                os.stat(bind.source)
        for path in (*granted, *sources):
            if find_outer(path, granted) and not os.path.lexists(path):
                os.makedirs(path)
        for source in (each for each in copied if find_outer(each, copied) == each):
            copies[source] = None
            if os.path.exists(source):
                blobs.append(pack(source, _items(source, granted)))
                copies[source] = blobs[-1].digest
    return VolumeOptions(copies=copies, write_paths=tuple(granted), keep=keep_volumes), blobs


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
