"""Puts files into a step's room, from an upload or from another image.

roomd writes them, inside the room, so an image needs no tools and its symlinks lead nowhere else.
guest/roomd/cargo.h describes the stream.
"""

import asyncio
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

from sandroom.engine import commands
from sandroom.engine.building.workshop import Job, Workshop, is_in_usr, workshop
from sandroom.engine.files import parse_listing
from sandroom.engine.images import open_image
from sandroom.engine.users import DEFAULT_USER
from sandroom.engine.watchdog import Watchdog
from sandroom.images.depot import TOO_LARGE
from sandroom.images.uploads import Uploads
from sandroom.model.capture import Capture
from sandroom.model.errors import ImageError, file_error
from sandroom.model.images import Contents, Copy, CopyFrom, Placing, absolute
from sandroom.model.specs import PRIVATE_FOLDER

_CHUNK = 1 << 20
_LONGEST_NAME = 4000
_NOBODY = 65534
_RESERVED = (PRIVATE_FOLDER, "/dev", "/proc")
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
    """One by one: tarfile would read an extended header of any size into memory."""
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
    now = int(time.time())
    try:
        for count, entry in enumerate(_headers(file)):
            if only_name and count:
                raise ImageError(*_SEVERAL)
            left = entry.size * entry.isreg()
            uid, gid = (n if 0 <= n <= _NOBODY else _NOBODY for n in (entry.uid, entry.gid))
            mode = _KINDS[entry.type] | entry.mode & 0o7777
            link = _inside(entry.linkname) if entry.islnk() else entry.linkname * entry.issym()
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


def _gather(pieces: Iterator[bytes]) -> bytes:
    gathered = bytearray()
    while len(gathered) < _CHUNK and (piece := next(pieces, None)):
        gathered += piece
    return bytes(gathered)


async def fill(
    shop: Workshop, folder: str, pieces: Iterator[bytes], owner: str | None, mode: int | None = None
) -> None:
    room, printed = shop.room, Capture(4096)
    uid, gid = (-1, -1) if room.enforced.root_user else DEFAULT_USER.ids
    if owner is not None:
        uid, gid = await _owner(shop, owner)
    forced = f"{uid} {gid} {-1 if mode is None else mode}"
    payload = commands.helper_payload(shop.administrator, "fill", f"{folder}/", forced)
    stream = room.chamber.connection.spawn(payload, printed)
    watchdog = Watchdog(room, stream, room.quota.timeout)
    try:
        while not stream.ended and (data := await asyncio.to_thread(_gather, pieces)):
            await stream.write(data)
        stream.end_input()
        await stream.until()
    finally:
        watchdog.cancel()
    path = posixpath.normpath(
        posixpath.join(folder, printed.kept["stdout"].decode(errors="replace"))
    )
    commands.check_helper(stream.exit_code or 0, path)


async def _owner(shop: Workshop, name: str) -> tuple[int, int]:
    is_bare_id = name.isdecimal()  # which stands for the group too, as in Docker
    return (await shop.user(f"{name}:{name}" if is_bare_id else name)).ids


async def _destination(shop: Workshop, step: Placing) -> tuple[str, str | None]:
    """(folder, the name that an only file takes)"""
    path = shop.room.path(step.target)
    normal = absolute(path)
    if "/" + normal.split("/")[1] in _RESERVED:
        raise ImageError(f"An image cannot hold {normal}.", "Pick another target.")
    if path.endswith(("/", "/.")) or await shop.exists(f"{path}/."):
        return normal, None
    return posixpath.dirname(normal), posixpath.basename(normal)


async def unpack_upload(
    shop: Workshop, upload: str, folder: str, name: str | None, owner: str | None, mode: int | None
) -> None:
    with Uploads(shop.job.engine.layers.depot).open(shop.job.tenant, upload) as file:
        await fill(shop, folder, from_tar(file, name), owner, mode)


async def copy(job: Job, contents: Contents, step: Copy) -> Contents:
    async with workshop(job, contents, may_change_usr=is_in_usr(contents, step.target)) as shop:
        folder, name = await _destination(shop, step)
        await unpack_upload(shop, step.upload, folder, name, step.owner, step.mode)
        return await shop.result()


async def _children(shop: Workshop, folder: str) -> list[str]:
    try:
        listing = await shop.call("list", folder, 0, limit=32 << 20)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [entry.path for entry in parse_listing(listing, folder) if entry.path not in _RESERVED]


async def _matches(shop: Workshop, pattern: str) -> list[str]:
    paths = ["/"]
    for part in filter(None, absolute(pattern).split("/")):
        if _WILDCARD.search(part):
            found = [child for path in paths for child in await _children(shop, path)]
            glob = part.replace("[^", "[!")
            paths = [p for p in found if fnmatch.fnmatchcase(posixpath.basename(p), glob)]
        else:
            paths = [posixpath.join(path, part) for path in paths]
    return [path for path in paths if await shop.exists(path)]


async def _dump(shop: Workshop, path: str, name: str, follow: bool, file: IO[bytes]) -> None:
    room, limit = shop.room, shop.job.engine.layers.depot.max_size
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

    payload = commands.helper_payload(shop.administrator, "dump", path, name, int(follow))
    stream = room.chamber.connection.spawn(payload, save, end_input=True)
    watchdog = Watchdog(room, stream, room.quota.timeout)
    try:
        await stream.until()
    finally:
        watchdog.cancel()
    if failures:
        raise failures[0]
    commands.check_helper(stream.exit_code or 0, path)


async def carry_over(source: Workshop, paths: Sequence[str], shop: Workshop, step: Placing) -> None:
    folder, only_name = await _destination(shop, step)
    with tempfile.TemporaryFile(dir=shop.job.engine.layers.depot.scratch) as file:
        for path in paths:
            if only_name and len(paths) > 1:
                raise ImageError(*_SEVERAL)
            if await source.exists(f"{path}/."):
                folder, only_name = posixpath.join(folder, only_name or ""), None
                if path != "/":
                    await _dump(source, path, ".", True, file)
                    continue
                for child in await _children(source, path):
                    await _dump(source, child, child[1:], False, file)
            else:
                await _dump(source, path, only_name or posixpath.basename(path), True, file)
        file.seek(0)
        await fill(shop, folder, iter(lambda: file.read(_CHUNK), b""), step.owner, step.mode)


async def copy_from(job: Job, contents: Contents, step: CopyFrom) -> Contents:
    origin = await open_image(job.engine.layers, job.tenant, step.image)
    async with (
        workshop(job, origin) as source,
        workshop(job, contents, may_change_usr=is_in_usr(contents, step.target)) as shop,
    ):
        paths: list[str] = []
        for pattern in step.sources:
            found = await _matches(source, pattern)
            if not found and not _WILDCARD.search(pattern):
                raise file_error(errno.ENOENT, pattern, hint=_FROM_THE_ROOT)
            paths += found
        if not paths:
            raise file_error(errno.ENOENT, step.sources[0], hint=_FROM_THE_ROOT)
        await carry_over(source, paths, shop, step)
        return await shop.result()
