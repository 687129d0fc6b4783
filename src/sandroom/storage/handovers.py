"""Rooms on their way from one node to another: a record in the store, and blobs in the bucket.

A room that has moved has copies in several places for a moment, and for good if a node dies then.
So each move draws an id, and writes it in the same transaction that moves the room. Only the copy
with the latest id may run. Everything here blocks.
"""

import base64
import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from msgspec import Struct

from sandroom.api.errors import StoreError
from sandroom.api.images import Digest
from sandroom.storage.catalog import LOST, StoredRoom
from sandroom.storage.shared_catalog import SharedBlobs
from sandroom.store.nodes import IN_BUCKET, pin_room
from sandroom.store.sql import Sql, Transaction

_MOVES = "moves/"


class Parcel(Struct, frozen=True):
    """All that another node needs to wake a room. Its record names no disk and no capture."""

    tenant: str
    record: StoredRoom
    changes: Digest | None = None  # the blob of its unapplied copy-on-write changes

    @property
    def digests(self) -> set[str]:
        return {*self.record.blobs, *filter(None, [self.changes])} - {LOST}

    @property
    def expires(self) -> float | None:
        return self.record.kept.expires if self.record.kept else None


class Envelope(Struct, frozen=True, kw_only=True):
    """A parcel as the store has it. That is encrypted, since it has `env`, labels and passwords."""

    format: Literal[1] = 1
    wall: str
    parcel: str


class Waiting(NamedTuple):
    room: str
    text: str  # its envelope

    @property
    def envelope(self) -> Envelope:
        return msgspec.json.decode(self.text, type=Envelope)


def cipher_for(key: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"rooms {key}".encode()).digest()))


def open_parcel(cipher: Fernet, waiting: Waiting) -> Parcel:
    try:
        parcel = msgspec.json.decode(cipher.decrypt(waiting.envelope.parcel), type=Parcel)
    except (InvalidToken, msgspec.DecodeError):
        parcel = None
    if not parcel or parcel.record.name != waiting.room:
        raise StoreError(
            f"The room {waiting.room} was handed over with another key, or by a later release.",
            "Give every node the same SANDROOM_SEAL_KEY.",
        )
    return parcel


def new_move() -> str:
    return os.urandom(8).hex()


def _note_move(sql: Transaction, parcel: Parcel, move: str) -> None:
    """The row stays until every earlier copy of the room has expired."""
    room = parcel.record.name
    row = sql.execute("SELECT expires FROM shelves WHERE id = ?", [_MOVES + room]).fetchone()
    before = row[0] if row else parcel.expires
    expires = max(before, parcel.expires) if before and parcel.expires else None
    sql.execute(
        "INSERT INTO shelves VALUES (?, 'moves', ?, ?, ?, ?) ON CONFLICT (id) "
        "DO UPDATE SET record = excluded.record, expires = excluded.expires",
        [_MOVES + room, parcel.tenant, room, move, expires],
    )


def claim(store: Sql, room: str, move: str, run: str) -> bool:
    """Routes a room to a node that has a copy in its home, unless that copy has been overtaken."""
    with store.transaction() as sql:
        row = sql.execute("SELECT record FROM shelves WHERE id = ?", [_MOVES + room]).fetchone()
        if is_latest := not row or row[0] == move:
            pin_room(sql, room, run)
    return is_latest


class Handovers:
    """One node's side of it. Rooms that must stay together move as a group."""

    def __init__(self, blobs: SharedBlobs, key: str, run: str) -> None:
        self.cipher = cipher_for(key)
        self._blobs = blobs
        self._run = run

    def _check_member(self, sql: Transaction) -> None:
        """Locks the node's row too, so that it is not declared lost until this has ended."""
        if not sql.execute("UPDATE nodes SET beats = beats WHERE run = ?", [self._run]).rowcount:
            raise StoreError("This node was given up for lost, so its rooms cannot move.")

    def upload(self, parcel: Parcel) -> None:
        self._blobs.send(IN_BUCKET + parcel.record.name, parcel.digests)

    def publish(self, group: Sequence[Parcel]) -> None:
        """Offers uploaded rooms to the other nodes. From then on, this node's copies are void."""
        with self._blobs.transaction() as sql:
            self._check_member(sql)
            for parcel in group:
                room, sealed = parcel.record.name, self.cipher.encrypt(msgspec.json.encode(parcel))
                envelope = Envelope(wall=parcel.record.wall, parcel=sealed.decode())
                self._blobs.hold(sql, IN_BUCKET + room, parcel.digests, parcel.expires)
                text, name = msgspec.json.encode(envelope).decode(), group[0].record.name
                sql.execute(
                    "INSERT INTO shelves VALUES (?, 'rooms', ?, ?, ?, ?)",
                    [IN_BUCKET + room, parcel.tenant, name, text, parcel.expires],
                )
                _note_move(sql, parcel, new_move())
                pin_room(sql, room, None)

    def waiting(self) -> dict[str, list[Waiting]]:
        """Gives each group that waits for a node, by its name."""
        groups = defaultdict(list)
        with self._blobs.transaction(writes=False) as sql:
            query = "SELECT name, id, record FROM shelves WHERE id > ? AND id < ?"
            for name, row_id, text in sql.execute(query, [IN_BUCKET, f"{IN_BUCKET}~"]).fetchall():
                groups[name].append(Waiting(row_id.removeprefix(IN_BUCKET), text))
        return groups

    def receive(self, group: Sequence[tuple[Waiting, Parcel]], move: str) -> None:
        """Makes this node's copies, which have the id `move`, the ones that may run."""
        with self._blobs.transaction() as sql:
            self._check_member(sql)
            for waiting, parcel in group:
                self._blobs.hold(sql, row_id := IN_BUCKET + waiting.room, set(), None)
                query = "DELETE FROM shelves WHERE id = ? AND record = ?"
                if not sql.execute(query, [row_id, waiting.text]).rowcount:
                    raise StoreError(f"The room {waiting.room} has expired, or gone elsewhere.")
                _note_move(sql, parcel, move)
                pin_room(sql, waiting.room, self._run)
