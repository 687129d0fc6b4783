"""Turns stored layers into folders that a room starts on, and a room's changes into a layer."""

import asyncio
import errno
import mmap
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    suppress,
)
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace

from sandroom.engine import porter
from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.walls import LinuxWalls
from sandroom.images import cache, garbage, manifests
from sandroom.images.catalog import Catalog, R, Record, Shelf
from sandroom.images.depot import Depot
from sandroom.model.errors import ImageError
from sandroom.model.failures import logging_failure
from sandroom.model.images import MAX_LAYERS, Contents
from sandroom.model.settings import Settings
from sandroom.walls.base import Blueprint, Wall, hold_folder

if TYPE_CHECKING:
    from sandroom.engine.commons import Commons

T = TypeVar("T")
_TREE_FORMAT = 2
_GROUP = 16  # so many layers in a row share a folder, which keeps an overlay shallow
_TIDY_DELAY = 2
_COMMONS_TIDY_DELAY = 300
_TRANSFERS = 4
_SHORTEST_SECRET = 8  # a shorter one would turn up by chance


def _groups(layers: Sequence[str]) -> list[Sequence[str]]:
    merged = len(layers) // _GROUP * _GROUP
    groups = [layers[start : start + _GROUP] for start in range(0, merged, _GROUP)]
    return [*groups, *([layer] for layer in layers[merged:])]


def refuse_secrets(data: bytes | mmap.mmap, secrets: Iterable[str]) -> None:
    if any(
        len(secret) >= _SHORTEST_SECRET and data.find(secret.encode()) >= 0 for secret in secrets
    ):
        raise ImageError(
            "The room holds the real value of one of its secrets, so it cannot be saved.",
            "Remove the value from the room.",
        )


class Layers:
    """Call its methods inside `depot.in_use()`."""

    def __init__(self, settings: Settings, walls: LinuxWalls) -> None:
        self.depot = Depot(settings)
        self.commons: Commons | None = None
        if settings.bucket:
            from sandroom.engine import commons

            self.commons = commons.Commons(settings, self.depot)
        self.catalog = self.commons or Catalog(self.depot)
        # A slow bucket must not take the threads that all other work shares.
        self._transfers = ThreadPoolExecutor(_TRANSFERS) if self.commons else None
        self._tidying_commons: asyncio.Task[None] | None = None
        self._walls = walls
        self._unpacking: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()
        self._tidying: asyncio.Task[None] | None = None
        self._untidy = False

    def cached(self) -> set[str]:
        """The `cache_key` of each image and snapshot whose blobs are here. Blocks."""
        return self.catalog.cached()

    async def ask(self, question: Callable[..., T], *args: Any) -> T:
        """Of the catalog, which in a cluster is on another machine."""
        return await asyncio.to_thread(question, *args) if self.commons else question(*args)

    async def _transfer(self, work: Callable[..., None], *args: Any) -> None:
        await asyncio.get_running_loop().run_in_executor(self._transfers, work, *args)

    async def save(self, shelf: Shelf[R], tenant: str, record: R) -> None:
        await self._transfer(shelf.put, tenant, record)
        if self.commons:
            self.tidy_soon()

    async def fetch(self, shelf: Shelf[R], tenant: str, record: R, files_only: bool = False) -> R:
        """Brings its blobs from the bucket, if there is one."""
        if not (self.commons and record.blobs):
            return record
        for digest in record.blobs:
            if not (self.depot.has(digest) or (files_only and record.can_spare(digest))):
                with suppress(*[ImageError] * record.can_spare(digest)):
                    await self._transfer(self.commons.blobs.fetch, digest)
                self.tidy_soon()
        await asyncio.to_thread(shelf.mark_used, tenant, record)
        return record

    async def _wall(self) -> Wall:
        return (await self._walls.get("container"))[0]

    def _place(self, wall: Wall, blobs: Sequence[str], kind: str) -> Path:
        ids = (wall.file_owner, wall.system_owner, wall.guarantees.mechanisms["identity"])
        return self.depot.trees / f"v{_TREE_FORMAT}-{cache.digest(blobs, kind, ids)}"

    @asynccontextmanager
    async def _new_tree(self, wall: Wall, what: str) -> AsyncIterator[Path]:
        draft = Path(tempfile.mkdtemp(dir=self.depot.scratch))
        try:
            (draft / "root").mkdir()
            cache.hand_over(draft / "root", wall.system_owner)
            yield draft
        finally:
            if draft.exists():
                await asyncio.to_thread(garbage.discard, draft, what)

    async def _plant(self, draft: Path, place: Path, blobs: Sequence[str]) -> None:
        (draft / "blobs").write_text("\n".join(blobs))
        await asyncio.to_thread(manifests.write, draft / "root")
        try:
            draft.rename(place)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another has made the same one
                raise

    async def _unpack(self, wall: Wall, blobs: Sequence[str], kind: str, place: Path) -> None:
        paths = [await asyncio.to_thread(self.depot.checked, blob) for blob in blobs]
        async with self._new_tree(wall, "a partly unpacked layer") as draft:
            with ExitStack() as opened:
                fds = [opened.enter_context(path.open("rb")).fileno() for path in paths]
                how = {"unpack": kind, "limit": self.depot.max_size, "durable": True}
                await porter.carry(wall, draft / "root", fds, **how)
            await self._plant(draft, place, blobs)

    async def _tree(self, blobs: Sequence[str], kind: str) -> Path:
        """Unpacks the blobs, unless a folder holds them already and is intact."""
        wall = await self._wall()
        first = self._place(wall, blobs, kind)
        async with self._unpacking.setdefault(first, asyncio.Lock()):
            places = manifests.successive_places(first)
            while (place := next(places)).exists():
                if await manifests.is_intact(place / "root"):
                    return place / "root"
            await self._unpack(wall, blobs, kind, place)
        return place / "root"

    async def trees(self, contents: Contents) -> tuple[Path, ...]:
        """Lowest first."""
        trees = [] if contents.base is None else [await self._tree(contents.base, "base")]
        trees += [await self._tree(group, "changes") for group in _groups(contents.layers)]
        return tuple(reversed(dict.fromkeys(reversed(trees))))  # an overlay takes each only once

    async def hold(self, contents: Contents) -> ExitStack:
        """Keeps layers that no record names, until it is closed."""
        with ExitStack() as held:
            for tree in await self.trees(contents):
                hold_folder(tree, held)
            return held.pop_all()

    async def _package_layer(self, tenant: str, folder: Path) -> str:
        """As a blob, so that a snapshot needs no index to open."""
        key = f"packages {folder.name} {folder.stat().st_ctime_ns}"
        if (known := self.catalog.steps.get(tenant, key)) and self.depot.has(known.blobs[0]):
            return known.blobs[0]
        with self.depot.draft() as draft, draft.open("wb") as file:
            how = {"pack": True, "limit": self.depot.max_size, "leave_out": [], "durable": False}
            digest = str(
                (await porter.carry(await self._wall(), folder, [file.fileno()], **how)).digest
            )
            await asyncio.to_thread(self.depot.install, draft, self.depot.blobs / digest)
        record = Record(name=key, contents=Contents(layers=(digest,)))
        await asyncio.to_thread(self.catalog.steps.put, tenant, record)
        return digest

    async def capture(
        self,
        room: LinuxRoom,
        *,
        durable: bool = True,
        meanwhile: Callable[[], Awaitable[None]] | None = None,
    ) -> Contents:
        """The room's contents as they are now. Its processes are paused meanwhile."""
        wall, before = await self._wall(), room.interior.contents
        layers = [*before.layers]
        layers += [await self._package_layer(room.tenant, path) for path in room.blueprint.layers]
        if len(layers) >= MAX_LAYERS:
            raise ImageError(f"A room has at most {MAX_LAYERS} layers.", "Start from fewer.")
        # A sparse file must not become more than the room could have written.
        limit = min(room.quota.disk or self.depot.max_size, self.depot.max_size)
        how = {"pack": True, "unpack": "changes", "limit": limit, "leave_out": list(room.supplied)}
        async with self._new_tree(wall, f"the copy of room {room.id}") as tree:
            with self.depot.draft() as draft, draft.open("r+b") as file:
                async with room.paused(), AsyncExitStack() as outer:
                    opened = outer.enter_context(ExitStack())
                    changes = await room.chamber.open_changes(opened, self.depot.scratch, limit)
                    fds = [file.fileno(), *changes]
                    reply = await porter.carry(wall, tree / "root", fds, **how, durable=durable)
                    if meanwhile:
                        await meanwhile()
                if secrets := room.audit.hidden:
                    with mmap.mmap(file.fileno(), 0) as data:
                        await asyncio.to_thread(refuse_secrets, data, secrets)
                blob = self.depot.blobs / str(reply.digest)
                durable = durable or blob.exists()
                await asyncio.to_thread(self.depot.install, draft, blob, durable=durable)
            await self._plant(tree, self._place(wall, [blob.name], "changes"), [blob.name])
        return replace(
            before,
            layers=(*layers, blob.name),
            changes_usr=before.changes_usr
            or (reply.changes_usr and bool(room.blueprint.system_layer)),
            python=before.python or (wall.python.name if before.base is None else ""),
        )

    async def collect(self, tenant: str, *, patience: float = 0, pruning: bool = False) -> bool:
        """Outside `in_use`. False if the depot stayed busy, and it is then tried again later."""

        def is_in_the_way(spare: Blueprint) -> bool:
            has_layers = bool(spare.trees or (pruning and spare.layers))
            return has_layers and spare.tenant in ("", tenant)

        await self._walls.drop_spare_rooms(is_in_the_way)
        if self.commons:
            await self._transfer(self.commons.collect)
        done = await asyncio.to_thread(
            garbage.collect, self.depot, patience=patience, pruning=tenant if pruning else None
        )
        if not done:
            self.tidy_soon()
        return done

    def tidy_soon(self) -> None:
        self._untidy = True
        if not self._tidying or self._tidying.done():
            self._tidying = asyncio.create_task(self._tidy())
        if self.commons and not self._tidying_commons:
            self._tidying_commons = asyncio.create_task(self._tidy_commons(self.commons))

    async def _tidy_commons(self, commons: "Commons") -> None:
        """Other nodes remove things, and snapshots expire, while this one is idle."""
        while True:
            await asyncio.sleep(_COMMONS_TIDY_DELAY)
            await self._transfer(commons.collect)
            self.tidy_soon()

    def _logging_failure(self) -> AbstractContextManager[None]:
        """There is nothing to clean up if SANDROOM_HOME has been removed."""
        if self.depot.folder.exists():
            return logging_failure("Removing unused layers")
        return suppress(FileNotFoundError)

    async def _tidy(self) -> None:
        while self._untidy:
            await asyncio.sleep(_TIDY_DELAY)
            self._untidy = False
            with self._logging_failure():
                if self.commons:
                    await asyncio.to_thread(garbage.trim_cache, self.depot)
                self._untidy |= not await asyncio.to_thread(garbage.collect, self.depot)

    def close(self) -> None:
        """When every room is gone. Blocks, since no thread can start while Python exits."""
        if self._tidying_commons:
            self._tidying_commons.cancel()
        if self._transfers:
            self._transfers.shutdown(wait=False, cancel_futures=True)
        if self._tidying:
            self._tidying.cancel()
            with self._logging_failure():
                garbage.collect(self.depot)
