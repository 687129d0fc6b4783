"""Puts files into a step's room, from an upload or from another image.

roomd writes them, inside the room, so an image needs no tools and its symlinks lead nowhere else.
guest/roomd/archive.h describes the stream.
"""

import errno
import fnmatch
import posixpath
import re
import stat
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import IO

from sandroom.api.errors import ImageError, file_error
from sandroom.api.images import AnyCopy, Contents, CopyFrom, CopyTarget, absolute
from sandroom.api.specs import PRIVATE_FOLDER
from sandroom.rooms.features import commands
from sandroom.rooms.features.archives import Folders, extract
from sandroom.rooms.features.files import parse_listing
from sandroom.rooms.features.watchdog import Watchdog
from sandroom.rooms.snapshots.images import open_image
from sandroom.rooms.users import DEFAULT_USER
from sandroom.storage.blob_store import TOO_LARGE
from sandroom.storage.uploads import Uploads
from sandroom.workloads.builds.build_container import (
    BuildContainer,
    Job,
    build_container,
    is_in_usr,
)

_CHUNK = 1 << 20
_LONGEST_NAME = 4000
_NOBODY = 65534
_RESERVED = (PRIVATE_FOLDER, "/dev", "/proc", "/sys")
_WILDCARD = re.compile(r"[*?[]")
_KINDS = {
    tarfile.REGTYPE: stat.S_IFREG,
    tarfile.LNKTYPE: stat.S_IFREG,
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}
_LONG_FIELDS = {tarfile.GNUTYPE_LONGNAME: "name", tarfile.GNUTYPE_LONGLINK: "linkname"}
_FROM_THE_ROOT = "A source in another image starts at its root, not at its WORKDIR."
_SEVERAL = "There are several files, so the target must be a folder.", "End it with a slash."


def _headers(file: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Yields tar headers. tarfile is not used for that, as it reads long ones without a bound."""
    long: dict[str, str] = {}
    while any(block := file.read(tarfile.BLOCKSIZE)):
        entry = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        if entry.type in _LONG_FIELDS and 0 < entry.size <= _LONGEST_NAME:
            text = file.read(entry.size).partition(b"\0")[0]
            long[_LONG_FIELDS[entry.type]] = text.decode(errors="surrogateescape")
        elif entry.type in _KINDS and entry.size >= 0:
            while long:
                setattr(entry, *long.popitem())
            yield entry
        else:
            raise tarfile.HeaderError
        file.read(-file.tell() % tarfile.BLOCKSIZE)


def _inside(name: str) -> str:
    if ".." in name.split("/"):
        raise ImageError(f"An entry points outside its root: {name!r:.200}.")
    return name.strip("/") or "."


def from_tar(file: IO[bytes], only_name: str | None) -> Iterator[bytes]:
    """Converts a tar archive into roomd's stream. `only_name` renames its single file."""
    now = int(time.time())
    try:
        for count, entry in enumerate(_headers(file)):
            if only_name and count:
                raise ImageError(*_SEVERAL)
            left = entry.size if entry.isreg() else 0
            uid, gid = (n if 0 <= n <= _NOBODY else _NOBODY for n in (entry.uid, entry.gid))
            mode = _KINDS[entry.type] | entry.mode & 0o7777
            link = entry.linkname if entry.issym() else ""
            if entry.islnk():
                link = _inside(entry.linkname)
            name = only_name or _inside(entry.name)
            header = f"{mode} {left} {entry.mtime or now} {uid} {gid}\0{name}\0{link}\0"
            yield header.encode(errors="surrogateescape")
            while left:
                if not (chunk := file.read(min(left, _CHUNK))):
                    raise tarfile.ReadError
                left -= len(chunk)
                yield chunk
    except tarfile.TarError:
        raise ImageError(
            "The upload is damaged, or is not a tar archive in GNU's format."
        ) from None


def pieces_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_CHUNK), b"")


async def fill(
    container: BuildContainer,
    folder: str,
    pieces: Iterator[bytes],
    owner: str | None,
    mode: int | None = None,
    *,
    folders: Folders = Folders.KEEP,
) -> None:
    """Has roomd write a stream of entries under `folder`."""
    room = container.room
    ids = None if room.enforced.root_user else DEFAULT_USER.ids
    if owner is not None:
        ids = await _owner(container, owner)
    await extract(room, folder, pieces, folders, timeout=room.quota.timeout, owner=ids, mode=mode)


async def _owner(container: BuildContainer, name: str) -> tuple[int, int]:
    is_bare_id = name.isdecimal()  # which stands for the group too, as in Docker
    return (await container.user(f"{name}:{name}" if is_bare_id else name)).ids


def _folders(step: CopyTarget) -> Folders:
    return Folders.UPDATE if step.updates_folders is True else Folders.KEEP


def target_path(container: BuildContainer, step: CopyTarget) -> str:
    normal = absolute(container.room.path(step.target))
    if "/" + normal.split("/")[1] in _RESERVED:
        raise ImageError(f"An image cannot hold {normal}.", "Pick another target.")
    return normal


async def _destination(container: BuildContainer, step: CopyTarget) -> tuple[str, str | None]:
    """Returns the target folder, and the new name if the target names a single file."""
    path, normal = container.room.path(step.target), target_path(container, step)
    if path.endswith(("/", "/.")) or await container.exists(f"{path}/."):
        return normal, None
    return posixpath.dirname(normal), posixpath.basename(normal)


async def unpack_upload(
    container: BuildContainer,
    upload: str,
    folder: str,
    name: str | None,
    owner: str | None,
    mode: int | None,
    *,
    folders: Folders = Folders.KEEP,
) -> None:
    with Uploads(container.job.layers.blob_store).open(container.job.tenant, upload) as file:
        pieces = from_tar(file, name)
        await fill(container, folder, pieces, owner, mode, folders=folders)


async def _children(container: BuildContainer, folder: str) -> list[str]:
    try:
        listing = await container.call("list", folder, 0, limit=32 << 20)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [entry.path for entry in parse_listing(listing, folder) if entry.path not in _RESERVED]


async def _matches(container: BuildContainer, pattern: str) -> list[str]:
    paths = ["/"]
    for part in filter(None, absolute(pattern).split("/")):
        if _WILDCARD.search(part):
            found = [child for path in paths for child in await _children(container, path)]
            glob = part.replace("[^", "[!")
            paths = [p for p in found if fnmatch.fnmatchcase(posixpath.basename(p), glob)]
        else:
            paths = [posixpath.join(path, part) for path in paths]
    return [path for path in paths if await container.exists(path)]


async def dump(
    container: BuildContainer, path: str, name: str, follow: bool, file: IO[bytes]
) -> None:
    room, limit = container.room, container.job.layers.blob_store.max_size
    failures: list[Exception] = []

    def save(number: int, data: bytes) -> None:
        try:
            if file.tell() > limit:  # a sparse file can be larger than any disk
                raise ImageError(f"{path} is too large.", TOO_LARGE)
            if number == 1 and not failures:
                file.write(data)
        except (OSError, ImageError) as error:
            failures[:] = [error]
            stream.signal(9)

    payload = commands.helper_payload(container.administrator, "dump", path, name, int(follow))
    stream = room.instance.connection.spawn(payload, save, end_input=True)
    watchdog = Watchdog(room, stream, room.quota.timeout)
    try:
        await stream.until()
    finally:
        watchdog.cancel()
    if failures:
        raise failures[0]
    commands.check_helper(stream.exit_code or 0, path)


async def copy_folder(container: BuildContainer, source: str, target: str) -> None:
    """Copies a folder to a new path in the same container, with its own owner and mode."""
    with tempfile.TemporaryFile(dir=container.job.layers.blob_store.scratch) as file:
        await dump(container, source, posixpath.basename(target), True, file)
        file.seek(0)
        await fill(container, posixpath.dirname(target), pieces_of(file), None)


async def copy_between(
    source: BuildContainer, paths: Sequence[str], container: BuildContainer, step: CopyTarget
) -> None:
    """Copies paths from one build container into another."""
    folder, only_name = await _destination(container, step)
    with tempfile.TemporaryFile(dir=container.job.layers.blob_store.scratch) as file:
        for path in paths:
            if only_name and len(paths) > 1:
                raise ImageError(*_SEVERAL)
            if await source.exists(f"{path}/."):
                folder, only_name = posixpath.join(folder, only_name or ""), None
                if path != "/":
                    await dump(source, path, ".", True, file)
                    continue
                for child in await _children(source, path):
                    await dump(source, child, child[1:], False, file)
            else:
                await dump(source, path, only_name or posixpath.basename(path), True, file)
        file.seek(0)
        pieces, folders = pieces_of(file), _folders(step)
        await fill(container, folder, pieces, step.owner, step.mode, folders=folders)


async def _copy_from_image(container: BuildContainer, step: CopyFrom) -> None:
    """As in Docker, a wildcard may match nothing."""
    job = container.job
    async with build_container(job, await open_image(job.layers, job.tenant, step.image)) as source:
        paths: list[str] = []
        for pattern in step.sources:
            found = await _matches(source, pattern)
            if not found and not _WILDCARD.search(pattern):
                raise file_error(errno.ENOENT, pattern, hint=_FROM_THE_ROOT)
            paths += found
        if paths:
            await copy_between(source, paths, container, step)


async def copy_into(container: BuildContainer, step: AnyCopy) -> None:
    if isinstance(step, CopyFrom):
        return await _copy_from_image(container, step)
    folder, name = await _destination(container, step)
    await unpack_upload(
        container, step.upload, folder, name, step.owner, step.mode, folders=_folders(step)
    )


async def copy(job: Job, contents: Contents, step: AnyCopy) -> Contents:
    async with build_container(
        job, contents, may_change_usr=is_in_usr(contents, step.target)
    ) as container:
        await copy_into(container, step)
        return await container.result()
