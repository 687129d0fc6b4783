"""Tenants and their tokens. Every method blocks."""

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from sandroom.api.errors import NotFoundError
from sandroom.api.tenants import TenantPolicy, TokenInfo
from sandroom.store.sql import Sql, Transaction, where

CACHE_SECONDS = 1  # how long a server may cache a token or a tenant's policy
_COLUMNS = "id, tenant, scopes, created, expires, revoked, note"


def _hash(token: str) -> str:
    """Hashes a token. It is 192 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _token(row: Sequence[Any]) -> TokenInfo:
    fields = dict(zip(_COLUMNS.split(", "), row, strict=True))
    return msgspec.convert(fields | {"scopes": row[2].split()}, TokenInfo, strict=False)


def _policy(sql: Transaction, tenant: str) -> TenantPolicy:
    """Returns a tenant's policy, and creates the tenant if it is new."""
    sql.execute("INSERT INTO tenants VALUES (?, '{}') ON CONFLICT (name) DO NOTHING", [tenant])
    (text,) = sql.execute("SELECT terms FROM tenants WHERE name = ?", [tenant]).fetchone()
    return msgspec.json.decode(text, type=TenantPolicy)


class Access:
    """The store's tenants and tokens. A token is stored only as its hash."""

    def __init__(self, store: Sql) -> None:
        self._transaction = store.transaction

    def create_token(
        self, tenant: str, scopes: Sequence[str], seconds: float | None = None, note: str = ""
    ) -> str:
        token, now = f"sr_{secrets.token_hex(24)}", time.time()
        with self._transaction() as sql:
            _policy(sql, tenant)
            described = [tenant, " ".join(scopes), now, seconds and now + seconds, note]
            sql.execute(
                "INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, 0, ?)",
                [f"tk-{_hash(token)[:12]}", _hash(token), *described],
            )
        return token

    def tokens(self, tenant: str | None = None) -> list[TokenInfo]:
        clause, values = where(tenant=tenant)
        query = f"SELECT {_COLUMNS} FROM tokens WHERE {clause} ORDER BY created"
        with self._transaction(writes=False) as sql:
            return [_token(row) for row in sql.execute(query, values)]

    def revoke(self, id_or_token: str) -> None:
        with self._transaction() as sql:
            query = "UPDATE tokens SET revoked = 1 WHERE id = ? OR hash = ?"
            if not sql.execute(query, [id_or_token, _hash(id_or_token)]).rowcount:
                raise NotFoundError("There is no such token.", "See `sandroom token ls`.")

    def look_up(self, token: str) -> tuple[TokenInfo, TenantPolicy] | None:
        query = f"SELECT {_COLUMNS}, terms FROM tokens JOIN tenants ON name = tenant WHERE hash = ?"
        with self._transaction(writes=False) as sql:
            row = sql.execute(query, [_hash(token)]).fetchone()
        return (_token(row[:-1]), msgspec.json.decode(row[-1], type=TenantPolicy)) if row else None

    def tenants(self) -> dict[str, TenantPolicy]:
        with self._transaction(writes=False) as sql:
            rows = sql.execute("SELECT name, terms FROM tenants ORDER BY name")
            return {name: msgspec.json.decode(text, type=TenantPolicy) for name, text in rows}

    def change_policy(
        self, tenant: str, change: Callable[[TenantPolicy], TenantPolicy]
    ) -> TenantPolicy:
        """Replaces a tenant's policy with `change(policy)`, under a lock so no update is lost."""
        with self._transaction() as sql:
            sql.lock(f"terms {tenant}")
            policy = change(_policy(sql, tenant))
            text = msgspec.json.encode(policy).decode()
            sql.execute("UPDATE tenants SET terms = ? WHERE name = ?", [text, tenant])
        return policy
