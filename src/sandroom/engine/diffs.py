"""Renders a changed file in git's diff format."""

import base64
import difflib
import hashlib
import io
import os
import string
import zlib
from typing import NamedTuple

_LENGTHS = string.ascii_uppercase + string.ascii_lowercase
_MAX_COMPARED_LINES = 5000  # comparing is quadratic; a longer file shows as replaced


class Entry(NamedTuple):
    type: str  # "file", "directory" or "symlink"
    data: bytes = b""
    executable: bool = False

    @property
    def mode(self) -> str:
        return "120000" if self.type == "symlink" else "100755" if self.executable else "100644"


def _quoted(path: str) -> str:
    raw = os.fsencode(path)
    if all(32 < byte < 127 and byte not in b'"\\' for byte in raw):
        return path
    return (
        '"'
        + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in raw)
        + '"'
    )


def _lines(entry: Entry | None) -> list[str]:
    if entry and b"\0" in entry.data:
        raise UnicodeError
    return io.StringIO(entry.data.decode() if entry else "", newline="\n").readlines()


def _hunks(old: list[str], new: list[str]) -> list[str]:
    if max(len(old), len(new)) <= _MAX_COMPARED_LINES:
        return list(difflib.unified_diff(old, new))[2:]
    header = f"@@ -{int(bool(old))},{len(old)} +{int(bool(new))},{len(new)} @@\n"
    return (
        [header, *(f"-{line}" for line in old), *(f"+{line}" for line in new)] if old != new else []
    )


def _blob_id(entry: Entry | None) -> str:
    if not entry:
        return "0" * 40
    blob = b"blob %d\0" % len(entry.data) + entry.data
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest()


def _binary_patch(before: Entry | None, after: Entry | None) -> str:
    data = after.data if after else b""
    packed = zlib.compress(data)
    pieces = (packed[start : start + 52] for start in range(0, len(packed), 52))
    lines = (_LENGTHS[len(p) - 1] + base64.b85encode(p, pad=True).decode() + "\n" for p in pieces)
    index = f"index {_blob_id(before)}..{_blob_id(after)}"
    return f"{index}\nGIT binary patch\nliteral {len(data)}\n{''.join(lines)}\n"


def render(path: str, before: Entry | None, after: Entry | None) -> str:
    before, after = (e if e and e.type != "directory" else None for e in (before, after))
    if before and after and before.type != after.type:
        return render(path, before, None) + render(path, None, after)
    old, new = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    text = f"diff --git {old} {new}\n"
    if before and after:
        text += f"old mode {before.mode}\nnew mode {after.mode}\n" * (before.mode != after.mode)
    elif after:
        text, old = text + f"new file mode {after.mode}\n", "/dev/null"
    elif before:
        text, new = text + f"deleted file mode {before.mode}\n", "/dev/null"
    else:
        return ""
    try:
        hunks = _hunks(_lines(before), _lines(after))
    except UnicodeError:
        return text + _binary_patch(before, after)
    ended = (
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in hunks
    )
    return text + (f"--- {old}\n+++ {new}\n" + "".join(ended) if hunks else "")
