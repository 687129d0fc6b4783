"""Chooses between SQLite and PostgreSQL for the store."""

from sandroom.api.errors import StoreError
from sandroom.api.settings import Settings
from sandroom.store.sql import Sql
from sandroom.store.sqlite import Sqlite


def open_store(settings: Settings) -> Sql:
    if not settings.store:
        return Sqlite(settings.folder("store") / "sandroom.db")
    try:
        from sandroom.store.postgres import Postgres
    except ImportError:
        raise StoreError(
            "SANDROOM_STORE needs psycopg and psycopg-pool.",
            "Install the extra: pip install 'sandroom[cluster]'.",
        ) from None
    return Postgres(settings.store)
