"""The records of images, snapshots and finished build steps: a small JSON file each."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType

from sandroom.api.checkpoints import Checkpoint
from sandroom.api.errors import ImageError, SandroomError, SnapshotError, StoreError
from sandroom.api.images import Contents, Digest, image_name
from sandroom.api.rules import Addresses
from sandroom.api.stored_rooms import InstanceState, KeptRoom
from sandroom.storage import cache
from sandroom.storage.blob_store import GUARD_RECORD, BlobStore

# A record of format 1 names only archives, and one of format 2 also captured layers. In one of
# format 3, the image also has a health check or a stop signal. Each is written in the lowest format
# that can hold it, so that earlier releases read all that they can.
FORMAT = 3
DAMAGED = ".damaged"  # the suffix of a record that has been set aside
LOST = "0" * 64  # the digest given to a part of memory that an imported archive lacked


def cache_key(tenant: str, name: str) -> str:
    """Returns the key in `Catalog.cached` for an image's name or id, or a snapshot's id."""
    return f"{cache.digest(tenant)}/{cache.digest(image_name(name))}"


class _Versioned(Struct):
    format: int


class Record(Struct, frozen=True, kw_only=True):
    """An image, or the result of a build step, whose name is then the step's cache key."""

    format: int = 1  # as it was read; `encoded` works it out anew
    name: str
    created: float = msgspec.field(default_factory=time.time)
    expires: float | None = None
    contents: Contents
    size: int | UnsetType = UNSET  # set when the blobs may be only in a bucket

    def encoded(self) -> bytes:
        config = self.contents.config
        version = 3 if config.healthcheck or config.stop_signal else 2 if self.captures else 1
        return msgspec.json.encode(msgspec.structs.replace(self, format=version))

    def size_in(self, blob_store: BlobStore) -> int:
        return blob_store.size_of(self.blobs) if self.size is UNSET else self.size

    def is_optional_blob(self, digest: str) -> bool:
        """Whether the record's files can be restored without that blob."""
        return False

    @property
    def blobs(self) -> tuple[str, ...]:
        return self.contents.blobs

    @property
    def captures(self) -> tuple[str, ...]:
        return self.contents.captures

    @property
    def names(self) -> tuple[str, ...]:
        """All that must stay in the blob store for as long as the record does."""
        return (*self.blobs, *self.captures)

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()


class SnapshotRecord(Record, frozen=True, kw_only=True):
    room: str
    wall: str
    memory: Digest | None = None  # the blob of an isolate's snapshot
    had_variables: bool = False
    alias: str | UnsetType = UNSET  # the name that its taker gave it, since `name` is its id
    checkpoint: Checkpoint | None = None
    addresses: Addresses = {}  # that its names had, which its files and processes may hold

    @property
    def memory_blobs(self) -> tuple[str, ...]:
        """The blobs of the room's saved memory."""
        return tuple(self.checkpoint.parts.values()) if self.checkpoint else ()

    @property
    def _below_memory(self) -> Contents:
        """What saved memory is restored on. In the contents, those layers may have been merged."""
        return self.checkpoint.base if self.checkpoint else Contents()

    def is_optional_blob(self, digest: str) -> bool:
        needed = (*self.contents.blobs, self.memory, *self._below_memory.blobs)
        return digest in self.memory_blobs and digest not in needed

    @property
    def blobs(self) -> tuple[str, ...]:
        own = (*self.contents.blobs, *filter(None, [self.memory]), *self.memory_blobs)
        return (*own, *(digest for digest in self._below_memory.blobs if digest not in own))

    @property
    def captures(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.contents.captures, *self._below_memory.captures)))


class StoredRoom(SnapshotRecord, frozen=True, kw_only=True):
    """A room that is kept, or that sleeps on disk. Its name is the room's id.

    With a disk, `contents` is what lies under that. It never expires by itself: see rooms/keeping.
    """

    disk: str | None = None
    instance: InstanceState = InstanceState()
    kept: KeptRoom | None = None


R = TypeVar("R", bound=Record)


class RecordStore(Generic[R]):
    """The records of one kind. Each tenant has its own folder, so none can name another's."""

    def __init__(
        self,
        blob_store: BlobStore,
        noun: str,
        kind: type[R],
        error: type[SandroomError],
        folder: str = "",
    ) -> None:
        self.folder = blob_store.folder / (folder or f"{noun}s")
        self._blob_store = blob_store
        self._noun = noun
        self._kind = kind
        self._error = error

    def _path(self, tenant: str, name: str) -> Path:
        return self.folder / cache.digest(tenant) / f"{cache.digest(name)}.json"

    def is_newer(self, data: bytes) -> bool:
        """Whether a later release wrote the record. If so it is not damaged, only unknown."""
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return msgspec.json.decode(data, type=_Versioned).format > FORMAT
        return False

    def decode(self, data: bytes, label: str) -> R:
        try:
            version = msgspec.json.decode(data, type=_Versioned).format
            if version > FORMAT:
                raise self._error(
                    f"The {self._noun} {label} has format {version}.", "Upgrade Sandroom."
                )
            return msgspec.json.decode(data, type=self._kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self._error(
                f"The {self._noun} {label} is damaged: {str(error)[:200]}.",
                "Remove it, and import or make it again.",
            ) from None

    def _read(self, tenant: str, name: str) -> R | None:
        path = self._path(tenant, name)
        for file in (path, path.with_suffix(DAMAGED)):
            with suppress(FileNotFoundError):
                return self.decode(file.read_bytes(), name)
        return None

    def get(self, tenant: str, name: str) -> R | None:
        """Returns a record. Inside `in_use`, its layers stay even if it is removed meanwhile."""
        record = self._read(tenant, name)
        while record:
            self._blob_store.pin(*record.names)
            pinned, record = record, self._read(tenant, name)
            if record and record.names == pinned.names:
                break
        return record

    def put(self, tenant: str, record: R) -> None:
        """Stores a record, and blocks until it would survive a power cut."""
        path = self._path(tenant, record.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._blob_store.temporary_file() as draft:
            draft.write_bytes(record.encoded())
            self._blob_store.install(draft, path)
        if (damaged := path.with_suffix(DAMAGED)).exists():
            self._blob_store.unlink(damaged)

    def remove(self, tenant: str, name: str) -> bool:
        path = self._path(tenant, name)
        files = filter(Path.exists, (path, path.with_suffix(DAMAGED)))
        return any([*map(self._blob_store.unlink, files)])

    def remove_damaged(self, tenant: str) -> None:
        for path in self.folder.glob(f"{cache.digest(tenant)}/*{DAMAGED}"):
            self._blob_store.unlink(path)

    def mark_used(self, tenant: str, record: R) -> None:
        """Notes a use, since the cached records that were used longest ago are evicted."""
        with suppress(FileNotFoundError):
            os.utime(self._path(tenant, record.name))

    def records(self, tenant: str) -> Iterator[R | SandroomError]:
        return (record for _, record in self.scan(tenant))

    def scan(self, tenant: str | None = None) -> Iterator[tuple[Path, R | SandroomError]]:
        """Yields each record's path, and the record or the error that reading it gave."""
        tenants = "*" if tenant is None else cache.digest(tenant)
        for path in self.folder.glob(f"{tenants}/*.json"):
            try:
                yield path, self.decode(path.read_bytes(), f"in {path}")
            except FileNotFoundError:
                pass
            except SandroomError as error:
                yield path, error
            except OSError as error:
                cause = f"The {self._noun} in {path} cannot be read: {error.strerror}."
                yield path, StoreError(cause)


class LocalCopies(NamedTuple):
    """A node's cache of the records that its cluster shares."""

    images: RecordStore[Record]
    ids: RecordStore[Record]
    snapshots: RecordStore[SnapshotRecord]


class Catalog:
    """The record stores of a home."""

    def __init__(self, blob_store: BlobStore) -> None:
        self._guard = blob_store.folder / GUARD_RECORD
        self.images = RecordStore(blob_store, "image", Record, ImageError)
        self.steps = RecordStore(blob_store, "step", Record, ImageError)
        self.snapshots = RecordStore(blob_store, "snapshot", SnapshotRecord, SnapshotError)
        self.rooms = RecordStore(blob_store, "room", StoredRoom, StoreError)
        self.ids = self.steps  # images, by id
        self.copies = LocalCopies(
            RecordStore(blob_store, "image", Record, ImageError, "copies/images"),
            RecordStore(blob_store, "image", Record, ImageError, "copies/ids"),
            RecordStore(blob_store, "snapshot", SnapshotRecord, SnapshotError, "copies/snapshots"),
        )

    def record_stores(self) -> tuple[RecordStore[Any], ...]:
        """Returns every store whose records keep layers alive."""
        return self.images, self.steps, self.snapshots, self.rooms, *self.copies

    def cached(self) -> set[str]:
        """Returns the `cache_key` of each image and snapshot that is on this machine."""
        record_stores = (self.images, self.ids, self.snapshots)
        paths = (
            path for record_store in record_stores for path in record_store.folder.glob("*/*.json")
        )
        return {f"{path.parent.name}/{path.stem}" for path in paths if path != self._guard}
