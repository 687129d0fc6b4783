"""Uploads send a caller's files by content, so that a server never opens a caller's path."""

from typing import Annotated

from msgspec import Meta, Struct

from sandroom.api.images import Digest
from sandroom.api.operations.base import Count, Operation

MAX_CHUNK = 8 << 20


class UploadState(Struct, frozen=True, kw_only=True):
    """How far an upload has come."""

    received: int  # the offset to go on from
    complete: bool


class WriteUpload(Operation[UploadState], frozen=True, kw_only=True):
    """Add a chunk to the upload with this SHA-256. With no data, ask how far it has come.

    An upload is its tenant's alone, and is removed an hour after its last use.
    """

    scope, route = "images", "PUT /api/uploads/{upload}"
    upload: Digest
    size: Count  # of the whole
    offset: Count = 0
    data: Annotated[bytes, Meta(max_length=MAX_CHUNK)] = b""


class RemoveUpload(Operation[None], frozen=True, kw_only=True):
    """Remove an upload, whole or not. One that does not exist is no error."""

    scope, route = "images", "DELETE /api/uploads/{upload}"
    can_be_cancelled = False
    upload: Digest
