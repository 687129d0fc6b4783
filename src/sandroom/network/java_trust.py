"""Writes certificates as a Java key store, since Java reads no PEM bundle. No I/O.

The format is JKS, which every version of Java opens without a password.
"""

import base64
import functools
import hashlib
import re
import struct
import zlib

_MAGIC = struct.pack("!II", 0xFEEDFEED, 2)
_TRUSTED_CERTIFICATE = 2
_DIGEST_SIZE = 20
_PASSWORD = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"  # the usual one, and JKS's salt
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]+)-----END CERTIFICATE-----")
_HOST_ALIAS, _PROXY_ALIAS = b"sandroom-host-%d", b"sandroom-proxy-%08x"


def _with_length(code: str, data: bytes) -> bytes:
    return struct.pack(code, len(data)) + data


def _entry(alias: bytes, encoded: bytes) -> bytes:
    head = struct.pack("!I", _TRUSTED_CERTIFICATE) + _with_length("!H", alias) + bytes(8)
    return head + _with_length("!H", b"X.509") + _with_length("!I", base64.b64decode(encoded))


@functools.lru_cache(maxsize=2)
def _entries(bundle: bytes) -> tuple[int, bytes]:
    found = _PEM.findall(bundle)
    return len(found), b"".join(_entry(_HOST_ALIAS % n, pem) for n, pem in enumerate(found))


def _without_earlier_proxy(count: int, entries: bytes) -> tuple[int, bytes]:
    """Drops the entry that an earlier instance of the room was given, which is the first."""
    head = _entry(_PROXY_ALIAS % 0, b"")[:-4]
    if not entries.startswith(head[: head.index(b"00000000")]):
        return count, entries
    size = int.from_bytes(entries[len(head) : len(head) + 4])
    return count - 1, entries[len(head) + 4 + size :]


def is_a_distributions(store: bytes) -> bool:
    """Whether a key store came with a Java package, and was not made by `key_store`."""
    return store.startswith(_MAGIC) and _HOST_ALIAS % 0 not in store


def key_store(authority: bytes, bundle: bytes, existing: bytes = b"") -> bytes:
    """Adds the PEM certificate `authority` to an existing JKS store, or else to a PEM bundle."""
    if existing.startswith(_MAGIC):
        count, entries = int.from_bytes(existing[8:12]), existing[12:-_DIGEST_SIZE]
        count, entries = _without_earlier_proxy(count, entries)
    else:
        count, entries = _entries(bundle)
    # Of two entries with one alias, Java would keep the later, which may be of an earlier process.
    ours = _entry(_PROXY_ALIAS % zlib.crc32(authority), _PEM.findall(authority)[0])
    body = _MAGIC + struct.pack("!I", (count + 1) % (1 << 32)) + ours + entries
    return body + hashlib.sha1(_PASSWORD + body, usedforsecurity=False).digest()
