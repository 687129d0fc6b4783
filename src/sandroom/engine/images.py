"""Stored images, and whose they are."""

from sandroom.images.catalog import Catalog, Record
from sandroom.model.errors import NotFoundError


def find_image(catalog: Catalog, tenant: str, name: str) -> Record:
    if not (record := catalog.images.get(tenant, name)):
        raise NotFoundError(f"There is no image {name!r:.80}.", "See `sandroom image ls`.")
    return record
