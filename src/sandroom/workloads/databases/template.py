"""The empty cluster that every PostgreSQL room starts on. initdb makes it once, in a room."""

import asyncio

from msgspec.structs import replace

from sandroom.api.errors import UnsupportedError
from sandroom.api.images import Contents
from sandroom.api.operations import rooms as ops
from sandroom.api.settings import Settings, printable
from sandroom.api.specs import WORKSPACE, RoomSpec
from sandroom.api.tenants import Tenant
from sandroom.images.tools.postgres import Installation, find_postgres
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.features import commands
from sandroom.rooms.snapshots.layers import Layers
from sandroom.storage import cache
from sandroom.storage.catalog import Record, SnapshotRecord
from sandroom.walls.catalog import BASE

_SHARED = ""  # the owner of its record. No tenant has this name, so none can replace it.
CLUSTER = f"{WORKSPACE}/postgres"
_INITDB = ["-U", "postgres", "-E", "UTF8", "--locale=C.UTF-8", "--wal-segsize=1", "--no-sync"]
_FILES = {
    # Only the room's own processes can reach the socket.
    "pg_hba.conf": "local all all trust\nhost all all 127.0.0.1/32 scram-sha-256\n",
    # Its files do not outlive the machine, so no write is torn. A short log makes a small fork.
    "postgresql.conf": """
listen_addresses = '127.0.0.1'
timezone = 'UTC'
log_timezone = 'UTC'
default_text_search_config = 'pg_catalog.english'
password_encryption = 'scram-sha-256'
fsync = off
full_page_writes = off
wal_level = minimal
max_wal_senders = 0
wal_recycle = off
min_wal_size = 2MB
max_wal_size = 64MB
max_logical_replication_workers = 0
jit = off
log_min_error_statement = panic
""",
}


class Template:
    def __init__(self, settings: Settings, factory: RoomFactory, layers: Layers) -> None:
        self._settings = settings
        self._factory = factory
        self._layers = layers
        self._installation: Installation | None = None
        self._lock = asyncio.Lock()

    async def installation(self) -> Installation:
        self._installation = self._installation or await find_postgres(self._settings)
        return self._installation

    async def cluster(self, postgres: Installation) -> SnapshotRecord:
        """Returns a snapshot of the empty cluster, built on first use. Call it inside `in_use`."""
        layers = self._layers
        key = f"postgres {cache.digest(postgres.identity(), _INITDB, _FILES)}"
        async with self._lock:
            record = layers.catalog.steps.get(_SHARED, key)
            if not (record and all(map(layers.blob_store.has, record.blobs))):
                record = Record(name=key, contents=await self._build(postgres))
                await asyncio.to_thread(layers.catalog.steps.put, _SHARED, record)
        return SnapshotRecord(name="postgres", room="", wall=BASE.name, contents=record.contents)

    async def _build(self, postgres: Installation) -> Contents:
        self._settings.say("preparing PostgreSQL (once; later databases reuse it)")
        # Every tenant starts from what this room writes, so none may be able to call into it.
        spec = RoomSpec(mounts=postgres.mounts)
        room = (await self._factory.create_internal(Tenant(_SHARED), spec)).room
        try:
            argv = [f"{postgres.programs}/initdb", "-A", "trust", *_INITDB, CLUSTER]
            done = await commands.execute(room, ops.Exec(room=room.id, command=argv, timeout=300))
            if not done.ok:
                raise UnsupportedError(
                    f"{argv[0]} failed in a room: {printable(done.stderr.strip()[-500:])}",
                    "Set SANDROOM_POSTGRES=conda-forge to use another PostgreSQL.",
                )
            for name, text in _FILES.items():
                path, user = f"{CLUSTER}/{name}", room.exec_defaults.user
                await commands.call_helper(room, user, "write", path, 0, stdin=text.encode())
            return replace(await self._layers.capture_step(room), python="")
        finally:
            await room.close()
