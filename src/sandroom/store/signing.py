"""Finds a token by its id, for credentials that are derived from it and end with it."""

import time
from typing import NamedTuple

import msgspec

from sandroom.api.tenants import TenantPolicy
from sandroom.store.sql import Sql


class Signer(NamedTuple):
    """A token that signs short-lived credentials."""

    key: bytes  # the token's hash, which no API gives out
    tenant: str
    scopes: frozenset[str]
    policy: TenantPolicy
    expires: float | None


def find_signer(store: Sql, token_id: str) -> Signer | None:
    """Returns None if the token is unknown, revoked or expired. Blocks."""
    query = (
        "SELECT hash, tenant, scopes, terms, expires FROM tokens JOIN tenants ON name = tenant "
        "WHERE id = ? AND revoked = 0 AND (expires IS NULL OR expires > ?)"
    )
    with store.transaction(writes=False) as sql:
        row = sql.execute(query, [token_id, time.time()]).fetchone()
    if not row:
        return None
    token_hash, tenant, scopes, policy_json, expires = row
    policy = msgspec.json.decode(policy_json, type=TenantPolicy)
    return Signer(token_hash.encode(), tenant, frozenset(scopes.split()), policy, expires)
