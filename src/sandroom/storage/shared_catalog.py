"""The images and snapshots that a cluster shares: records in the store, and blobs in a bucket.

The store lists every object, and the holds (references) on its blob: from a record, or from an
upload under way. Each upload has a new name, and an object is irreversibly marked "doomed" before
it is deleted. So a slow garbage collector can never delete what another node has just written or
come to rely on. Everything here blocks.
"""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import ImageError, SandroomError, StoreError
from sandroom.api.settings import Settings
from sandroom.storage.blob_store import BlobStore
from sandroom.storage.bucket import Bucket
from sandroom.storage.catalog import LOST, Catalog, R, Record, RecordStore, SnapshotRecord
from sandroom.store.backends import open_store
from sandroom.store.sql import Sql, Transaction

_MAX_UPLOAD_SECONDS = 86400
_LOCK = "bucket"  # taken to change holds, and to mark objects for deletion
_RELEASE = "DELETE FROM holds WHERE holder = ?"
_DOOM_UNHELD = (
    "UPDATE objects SET state = 'doomed' "
    "WHERE NOT EXISTS (SELECT 1 FROM holds WHERE holds.digest = objects.digest)"
)
_SET_STATE = "UPDATE objects SET state = ? WHERE name = ? AND state = ?"


def _set_holds(
    sql: Transaction, holder: str, digests: Iterable[str], expires: float | None
) -> None:
    """Replaces the set of blobs that `holder` keeps from being collected."""
    sql.lock(_LOCK)
    sql.execute(_RELEASE, [holder])
    sql.executemany("INSERT INTO holds VALUES (?, ?, ?)", [(holder, d, expires) for d in digests])


def _ready_sizes(sql: Transaction, holder: str) -> dict[str, int]:
    """Returns the sizes of the holder's blobs that are complete in the bucket."""
    query = "SELECT digest, size FROM holds JOIN objects USING (digest) WHERE holder = ?"
    return dict(sql.execute(f"{query} AND state = 'ready'", [holder]).fetchall())


class SharedBlobs:
    """Moves blobs between this node and the bucket.

    An object is writing, ready, suspect (a reader found it damaged) or doomed (to be deleted).
    """

    def __init__(self, blob_store: BlobStore, store: Sql, bucket: Bucket) -> None:
        self.transaction = store.transaction
        self._blob_store = blob_store
        self._bucket = bucket
        self._fetching: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def send(self, holder: str, digests: set[str]) -> None:
        """Uploads the blobs that the bucket lacks. `holder` holds them all for up to a day."""
        with self.transaction() as sql:
            _set_holds(sql, holder, digests, time.time() + _MAX_UPLOAD_SECONDS)
            missing = digests - _ready_sizes(sql, holder).keys()
        for digest in missing:
            path = self._blob_store.checked(digest)
            name = f"blobs/{digest}-{os.urandom(8).hex()}"
            with self.transaction() as sql:
                row = [name, digest, path.stat().st_size]
                sql.execute("INSERT INTO objects VALUES (?, ?, ?, 'writing')", row)
            state = "doomed"
            try:
                self._bucket.write(name, path)
                state = "ready"
            finally:
                with self.transaction() as sql:
                    sql.execute(_SET_STATE, [state, name, "writing"])

    def hold(self, sql: Transaction, holder: str, digests: set[str], expires: float | None) -> int:
        """Has `holder` keep just these blobs, which were sent, and returns their size."""
        _set_holds(sql, holder, digests, expires)
        if (sizes := _ready_sizes(sql, holder)).keys() != digests:
            raise StoreError("A layer left the bucket while it was saved.", "Try again.")
        return sum(sizes.values())

    def fetch(self, digest: str) -> None:
        """Downloads a blob, unless this node has it."""
        with self._fetching.setdefault(digest, threading.Lock()):
            if self._blob_store.has(digest):
                return
            with self.transaction(writes=False) as sql:
                query = "SELECT name, size FROM objects WHERE digest = ? AND state IN (?, ?)"
                values = [digest, "ready", "suspect"]
                row = sql.execute(f"{query} ORDER BY state", values).fetchone()
            if not row:
                raise ImageError(f"The layer {digest:.12} is missing.", "Make it again.")
            try:
                self._blob_store.add(self._bucket.read(row[0]), digest, row[1])
            except ImageError:
                with self.transaction() as sql:  # so that the next node with a good copy sends it
                    sql.execute(_SET_STATE, ["suspect", row[0], "ready"])
                raise

    def sizes(self, tenant: str) -> dict[str, int]:
        """Returns the size of each blob that the tenant's records name."""
        query = (
            "SELECT DISTINCT digest, size FROM shelves JOIN holds ON holder = id "
            "JOIN objects USING (digest) WHERE tenant = ? AND state = 'ready'"
        )
        with self.transaction(writes=False) as sql:
            return dict(sql.execute(query, [tenant]).fetchall())

    def collect(self) -> None:
        """Deletes expired records, and the objects that nothing holds."""
        with self.transaction() as sql:
            sql.lock(_LOCK)
            now = [time.time()]
            sql.execute("DELETE FROM shelves WHERE expires <= ?", now)
            sql.execute("DELETE FROM holds WHERE expires <= ?", now)
            sql.execute(_DOOM_UNHELD)
            doomed = sql.execute("SELECT name FROM objects WHERE state = 'doomed'").fetchall()
        self.delete(name for (name,) in doomed)

    def delete(self, doomed: Iterable[str]) -> None:
        for name in doomed:
            with suppress(ImageError):  # it was never written
                self._bucket.delete(name)
            with self.transaction() as sql:
                sql.execute("DELETE FROM objects WHERE name = ?", [name])


class SharedRecordStore(RecordStore[R]):
    """Records in the cluster's store.

    The folder has only copies, which keep their blobs from being collected on this node.
    """

    def __init__(self, copies: RecordStore[R], blobs: SharedBlobs) -> None:
        vars(self).update(vars(copies))  # the same folder and record type as the local copies
        self._blobs = blobs
        self._transaction = blobs.transaction

    def _id(self, path: Path) -> str:
        return str(path.relative_to(self.folder.parent).with_suffix(""))

    def _text(self, sql: Transaction, path: Path) -> str | None:
        row = sql.execute("SELECT record FROM shelves WHERE id = ?", [self._id(path)]).fetchone()
        return row[0] if row else None

    def get(self, tenant: str, name: str) -> R | None:
        with self._transaction(writes=False) as sql:
            text = self._text(sql, self._path(tenant, name))
        if not text:
            return None
        record = self.decode(text.encode(), name)
        self._blob_store.pin(*record.names)
        return record

    def put(self, tenant: str, record: R) -> None:
        digests = set(record.blobs) - {LOST}
        upload = f"upload {os.urandom(8).hex()}"
        holder = self._id(self._path(tenant, record.name))
        try:
            self._blobs.send(upload, digests)
            with self._transaction() as sql:
                size = self._blobs.hold(sql, holder, digests, record.expires)
                record = replace(record, size=size)
                text = record.encoded().decode()
                sql.execute(
                    "INSERT INTO shelves VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) "
                    "DO UPDATE SET record = excluded.record, expires = excluded.expires",
                    [holder, self.folder.name, tenant, record.name, text, record.expires],
                )
                sql.execute(_RELEASE, [upload])
        except BaseException:
            with (
                logging_failure(f"Releasing the upload of {record.name}"),
                self._transaction() as sql,
            ):
                _set_holds(sql, upload, (), None)
            raise
        with logging_failure(f"Caching {record.name} on this node"):  # it is saved all the same
            self.mark_used(tenant, record)

    def mark_used(self, tenant: str, record: R) -> None:
        path = self._path(tenant, record.name)
        with suppress(FileNotFoundError):
            if path.read_bytes() == record.encoded():
                os.utime(path)
                return
        super().put(tenant, record)

    def remove(self, tenant: str, name: str) -> bool:
        holder = self._id(self._path(tenant, name))
        with self._transaction() as sql:
            held = sql.execute("SELECT digest FROM holds WHERE holder = ?", [holder]).fetchall()
            _set_holds(sql, holder, (), None)
            removed = sql.execute("DELETE FROM shelves WHERE id = ?", [holder]).rowcount
            doom = f"{_DOOM_UNHELD} AND digest = ? RETURNING name"
            doomed = [row[0] for digest in held for row in sql.execute(doom, digest).fetchall()]
        super().remove(tenant, name)
        with logging_failure("Cleaning up the bucket"):  # the next collection tries again
            self._blobs.delete(doomed)
        return bool(removed)

    def records(self, tenant: str) -> Iterator[R | SandroomError]:
        with self._transaction(writes=False) as sql:
            query = "SELECT name, record FROM shelves WHERE tenant = ? AND shelf = ?"
            rows = sql.execute(query, [tenant, self.folder.name]).fetchall()
        for name, text in rows:
            try:
                yield self.decode(text.encode(), name)
            except SandroomError as error:
                yield error

    def count(self, tenant: str) -> int:
        query = "SELECT COUNT(*) FROM shelves WHERE tenant = ? AND shelf = ?"
        with self._transaction(writes=False) as sql:
            values = [tenant, self.folder.name, time.time()]
            rows = sql.execute(f"{query} AND (expires IS NULL OR expires > ?)", values)
            return int(rows.fetchone()[0])

    def drop_stale_copies(self) -> None:
        """Deletes the copies of records that another node has removed or replaced."""
        if not (paths := list(self.folder.glob("*/*.json"))):
            return
        with self._transaction(writes=False) as sql:
            query = "SELECT id, record FROM shelves WHERE shelf = ?"
            texts = dict(sql.execute(query, [self.folder.name]).fetchall())
        for path in paths:
            text = texts.get(self._id(path))
            with suppress(FileNotFoundError):
                if not text or path.read_bytes() != text.encode():
                    self._blob_store.unlink(path)


class SharedCatalog(Catalog):
    """A catalog whose images and snapshots are the cluster's. Build steps stay on the node."""

    def __init__(self, settings: Settings, blob_store: BlobStore) -> None:
        super().__init__(blob_store)
        if not settings.store:
            raise StoreError(
                "SANDROOM_BUCKET needs SANDROOM_STORE, for the records of what is in it.",
                "Set both, or neither.",
            )
        self.blobs = SharedBlobs(blob_store, open_store(settings), Bucket(settings.bucket))
        images, ids, snapshots = self.copies
        self.images: SharedRecordStore[Record] = SharedRecordStore(images, self.blobs)
        self.ids: SharedRecordStore[Record] = SharedRecordStore(ids, self.blobs)
        self.snapshots: SharedRecordStore[SnapshotRecord] = SharedRecordStore(snapshots, self.blobs)

    def collect(self) -> None:
        """Collects garbage. After an outage, the next collection on any node finishes the job."""
        with logging_failure("Cleaning up the bucket"):
            for record_store in (self.images, self.ids, self.snapshots):
                record_store.drop_stale_copies()
            self.blobs.collect()
