"""Recognises and undoes the two kinds of compression that OCI's layers have."""

import gzip
import re
import zlib
from typing import IO, cast

import zstandard

ERRORS = (gzip.BadGzipFile, EOFError, zlib.error, zstandard.ZstdError)
_GZIP = re.compile(rb"\x1f\x8b")
# A stream may begin with a skippable frame, as each one from pzstd does.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")


def is_compressed(start: bytes) -> bool:
    """Takes a file's first four bytes."""
    return bool(_GZIP.match(start) or _ZSTD.match(start))


def decompressing(file: IO[bytes]) -> IO[bytes]:
    """Gives the file's content from its start, to be read once. Reading can raise ERRORS."""
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    if _GZIP.match(start):
        return cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb"))
    if _ZSTD.match(start):
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return file
