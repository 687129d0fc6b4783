"""Renders a changed file in git's diff format."""

import base64
import difflib
import hashlib
import io
import os
import string
import zlib
from collections.abc import Iterable
from typing import NamedTuple

_LENGTHS = string.ascii_uppercase + string.ascii_lowercase
_MAX_COMPARED_LINES = 5000  # comparing is quadratic; a longer file shows as replaced


def blob_id(size: int, chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


class Entry(NamedTuple):
    type: str  # "file", "directory" or "symlink"
    data: bytes | None = b""  # None for a host file that was too large to hold
    mode: int = 0
    id: str = ""

    @classmethod
    def holding(cls, kind: str, data: bytes, mode: int = 0) -> "Entry":
        return cls(kind, data, mode, blob_id(len(data), [data]))

    @property
    def git_mode(self) -> str:
        return "120000" if self.type == "symlink" else "100755" if self.mode & 0o100 else "100644"


def same(first: Entry | None, second: Entry | None) -> bool:
    if not (first and second):
        return first is second
    return (first.type, first.git_mode, first.id) == (second.type, second.git_mode, second.id)


def _quoted(path: str) -> str:
    raw = os.fsencode(path)
    if all(32 < byte < 127 and byte not in b'"\\' for byte in raw):
        return path
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in raw)
    return f'"{"".join(escaped)}"'


def _lines(entry: Entry | None) -> list[str]:
    data = entry.data if entry else b""
    if data is None or b"\0" in data:
        raise UnicodeError
    return io.StringIO(data.decode(), newline="\n").readlines()


def _hunks(old: list[str], new: list[str]) -> list[str]:
    if max(len(old), len(new)) <= _MAX_COMPARED_LINES:
        return list(difflib.unified_diff(old, new))[2:]
    header = f"@@ -{int(bool(old))},{len(old)} +{int(bool(new))},{len(new)} @@\n"
    return [header, *(f"-{line}" for line in old), *(f"+{line}" for line in new)]


def _binary_patch(before: Entry | None, after: Entry | None) -> str:
    data = (after and after.data) or b""
    packed = zlib.compress(data)
    pieces = (packed[start : start + 52] for start in range(0, len(packed), 52))
    lines = (_LENGTHS[len(p) - 1] + base64.b85encode(p, pad=True).decode() + "\n" for p in pieces)
    index = "..".join(entry.id if entry else "0" * 40 for entry in (before, after))
    return f"index {index}\nGIT binary patch\nliteral {len(data)}\n{''.join(lines)}\n"


def render(path: str, before: Entry | None, after: Entry | None) -> str:
    before, after = (e if e and e.type != "directory" else None for e in (before, after))
    if before and after and before.type != after.type:
        return render(path, before, None) + render(path, None, after)
    old, new = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    text = f"diff --git {old} {new}\n"
    if before and after:
        if before.git_mode != after.git_mode:
            text += f"old mode {before.git_mode}\nnew mode {after.git_mode}\n"
        if before.id == after.id:
            return text
    elif after:
        text, old = text + f"new file mode {after.git_mode}\n", "/dev/null"
    elif before:
        text, new = text + f"deleted file mode {before.git_mode}\n", "/dev/null"
    else:
        return ""
    try:
        hunks = _hunks(_lines(before), _lines(after))
    except UnicodeError:
        return text + _binary_patch(before, after)
    ended = (h if h.endswith("\n") else f"{h}\n\\ No newline at end of file\n" for h in hunks)
    return text + (f"--- {old}\n+++ {new}\n" + "".join(ended) if hunks else "")
