"""The store's tables, as the steps that create them. The SQL suits SQLite and PostgreSQL."""

from sandroom.api.errors import StoreError
from sandroom.store.sql import Transaction

# Append only: a released step never changes.
MIGRATIONS = (
    """
    CREATE TABLE events (
        time DOUBLE PRECISION NOT NULL, position BIGINT NOT NULL, tenant TEXT NOT NULL,
        room TEXT NOT NULL, type TEXT NOT NULL, detail TEXT NOT NULL);
    CREATE INDEX events_by_room ON events (room, time);
    CREATE INDEX events_by_time ON events (time);
    CREATE TABLE actions (
        id TEXT PRIMARY KEY, time DOUBLE PRECISION NOT NULL, tenant TEXT NOT NULL,
        room TEXT NOT NULL, kind TEXT NOT NULL, target TEXT NOT NULL, outcome TEXT NOT NULL,
        reconciled INTEGER NOT NULL DEFAULT 0, note TEXT NOT NULL DEFAULT '', run TEXT NOT NULL);
    CREATE INDEX actions_by_outcome ON actions (outcome);
    CREATE INDEX actions_by_time ON actions (time);
    CREATE TABLE open_rooms (room TEXT PRIMARY KEY, tenant TEXT NOT NULL, run TEXT NOT NULL);
    CREATE TABLE journal_offsets (journal TEXT PRIMARY KEY, position BIGINT NOT NULL)
    """,
    """
    CREATE TABLE tenants (name TEXT PRIMARY KEY, terms TEXT NOT NULL);
    CREATE TABLE tokens (
        id TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, scopes TEXT NOT NULL,
        created DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION,
        revoked INTEGER NOT NULL DEFAULT 0, note TEXT NOT NULL);
    CREATE TABLE usage (
        tenant TEXT NOT NULL, minute BIGINT NOT NULL, wall TEXT NOT NULL, rooms BIGINT NOT NULL,
        awake_seconds DOUBLE PRECISION NOT NULL, cpu_seconds DOUBLE PRECISION NOT NULL,
        memory_seconds DOUBLE PRECISION NOT NULL, network_sent BIGINT NOT NULL,
        network_received BIGINT NOT NULL, PRIMARY KEY (tenant, minute, wall))
    """,
    """
    CREATE TABLE shelves (
        id TEXT PRIMARY KEY, shelf TEXT NOT NULL, tenant TEXT NOT NULL, name TEXT NOT NULL,
        record TEXT NOT NULL, expires DOUBLE PRECISION);
    CREATE INDEX shelves_by_tenant ON shelves (tenant, shelf);
    CREATE TABLE holds (
        holder TEXT NOT NULL, digest TEXT NOT NULL, expires DOUBLE PRECISION,
        PRIMARY KEY (holder, digest));
    CREATE INDEX holds_by_digest ON holds (digest);
    CREATE TABLE objects (
        name TEXT PRIMARY KEY, digest TEXT NOT NULL, size BIGINT NOT NULL, state TEXT NOT NULL);
    CREATE INDEX objects_by_digest ON objects (digest);
    CREATE TABLE nodes (run TEXT PRIMARY KEY, name TEXT NOT NULL, beats BIGINT NOT NULL);
    CREATE TABLE places (
        tenant TEXT NOT NULL, run TEXT NOT NULL, rooms BIGINT NOT NULL, PRIMARY KEY (tenant, run));
    CREATE TABLE pins (name TEXT PRIMARY KEY, run TEXT NOT NULL, time DOUBLE PRECISION NOT NULL)
    """,
    """
    DROP INDEX events_by_room;
    DROP INDEX events_by_time;
    CREATE INDEX events_by_room ON events (room, tenant, type, time);
    CREATE INDEX events_by_tenant ON events (tenant, type, time);
    CREATE INDEX actions_by_room ON actions (room, time);
    CREATE TABLE room_labels (
        room TEXT PRIMARY KEY, tenant TEXT NOT NULL, name TEXT NOT NULL, labels TEXT NOT NULL,
        time DOUBLE PRECISION NOT NULL);
    CREATE INDEX room_labels_by_name ON room_labels (tenant, name)
    """,
)


def migrate(sql: Transaction, version: int, label: object, text_type: str = "TEXT") -> int | None:
    """Applies the steps after `version`. Returns the new version, or None if it was current."""
    if version > len(MIGRATIONS):
        raise StoreError(
            f"{label} has format {version}, from a newer Sandroom.",
            "Upgrade Sandroom, or use another SANDROOM_HOME or SANDROOM_STORE.",
        )
    for script in MIGRATIONS[version:]:
        for statement in script.replace("TEXT", text_type).split(";"):
            sql.execute(statement)
    return len(MIGRATIONS) if version < len(MIGRATIONS) else None
