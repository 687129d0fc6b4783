"""Renders a changed file in git's diff format."""

import base64
import difflib
import io
import os
import string
import zlib
from collections.abc import Iterator

from sandroom.rooms.features.changes.entries import ContentFile, Entry

_LENGTHS = string.ascii_uppercase + string.ascii_lowercase
_MAX_COMPARED_LINES = 5000  # comparing is quadratic, so a longer stretch is split first
_CONTEXT = 3


def quoted(path: str) -> str:
    """Quotes a path as git prints it: on one line, in ASCII."""
    raw = os.fsencode(path)
    if all(32 < byte < 127 and byte not in b'"\\' for byte in raw):
        return path
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in raw)
    return f'"{"".join(escaped)}"'


def _lines(contents: ContentFile, entry: Entry | None) -> list[str] | None:
    """Returns the lines, or None for contents that are not text or were too large to keep."""
    if not entry:
        return []
    if entry.offset is None or b"\0" in (data := contents.read(entry)):
        return None
    try:
        return io.StringIO(data.decode(), newline="\n").readlines()
    except UnicodeDecodeError:
        return None


class _Matcher(difflib.SequenceMatcher[str]):
    """Compares long texts a window at a time, so that the cost follows their length."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        old, new, blocks = self._old, self._new, list[difflib.Match]()
        i = j = 0
        while i < len(old) and j < len(new):
            run = 0
            while i + run < len(old) and j + run < len(new) and old[i + run] == new[j + run]:
                run += 1
            if run:
                blocks.append(difflib.Match(i, j, run))
                i, j = i + run, j + run
                continue
            windows = old[i : i + _MAX_COMPARED_LINES], new[j : j + _MAX_COMPARED_LINES]
            found = difflib.SequenceMatcher(None, *windows).get_matching_blocks()[:-1]
            blocks += [difflib.Match(i + a, j + b, size) for a, b, size in found]
            # The next window starts after the last match, unless that would be slow progress.
            a, b, size = found[-1] if found else (0, 0, 0)
            if max(a, b) + size > _MAX_COMPARED_LINES // 10:
                i, j = i + a + size, j + b + size
            else:
                i, j = i + len(windows[0]), j + len(windows[1])
        return [*_joined(blocks), difflib.Match(len(old), len(new), 0)]


def _joined(blocks: list[difflib.Match]) -> list[difflib.Match]:
    joined: list[difflib.Match] = []
    for block in blocks:
        last = joined[-1] if joined else None
        if last and (last.a + last.size, last.b + last.size) == (block.a, block.b):
            joined[-1] = last._replace(size=last.size + block.size)
        else:
            joined.append(block)
    return joined


def _range(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        first, last = group[0], group[-1]
        yield f"@@ -{_range(first[1], last[2])} +{_range(first[3], last[4])} @@\n"
        for tag, old_start, old_end, new_start, new_end in group:
            mark = " " if tag == "equal" else "-"
            yield from (mark + line for line in old[old_start:old_end])
            if tag != "equal":
                yield from ("+" + line for line in new[new_start:new_end])


def _binary_patch(contents: ContentFile, before: Entry | None, after: Entry | None) -> str:
    data = contents.read(after) if after else b""
    packed = zlib.compress(data)
    pieces = (packed[start : start + 52] for start in range(0, len(packed), 52))
    lines = (_LENGTHS[len(p) - 1] + base64.b85encode(p, pad=True).decode() + "\n" for p in pieces)
    index = "..".join(entry.id if entry else "0" * 40 for entry in (before, after))
    return f"index {index}\nGIT binary patch\nliteral {len(data)}\n{''.join(lines)}\n"


def render(
    contents: ContentFile,
    path: str,
    before: Entry | None,
    after: Entry | None,
    *,
    shown_up_to: int | None = None,
) -> str:
    """Gives a patch for `git apply`, or with `shown_up_to` a diff for a person to read.

    That one has every bit of a mode, and only the size of a file that is binary or larger.
    """
    before, after = (e if e and e.type in ("file", "symlink") else None for e in (before, after))
    if before and after and before.type != after.type:
        halves = (before, None), (None, after)
        return "".join(render(contents, path, *half, shown_up_to=shown_up_to) for half in halves)

    def mode(entry: Entry) -> str:
        is_exact = shown_up_to is not None and entry.type == "file"
        return f"100{entry.mode:03o}" if is_exact else entry.git_mode

    old, new = quoted(f"a/{path}"), quoted(f"b/{path}")
    text = f"diff --git {old} {new}\n"
    if before and after:
        if mode(before) != mode(after):
            text += f"old mode {mode(before)}\nnew mode {mode(after)}\n"
        elif before.id == after.id:
            return ""
        if before.id == after.id:
            return text
    elif after:
        text, old = text + f"new file mode {mode(after)}\n", "/dev/null"
    elif before:
        text, new = text + f"deleted file mode {mode(before)}\n", "/dev/null"
    else:
        return ""
    sizes = [entry.size if entry else 0 for entry in (before, after)]
    if shown_up_to is not None and max(sizes) > shown_up_to:
        return f"{text}(contents not shown: {sizes[0]:,} to {sizes[1]:,} bytes)\n"
    old_lines, new_lines = _lines(contents, before), _lines(contents, after)
    if old_lines is None or new_lines is None:
        if shown_up_to is not None:
            return f"{text}(binary content: {sizes[0]:,} to {sizes[1]:,} bytes)\n"
        return text + _binary_patch(contents, before, after)
    hunks = "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
        for line in _hunks(old_lines, new_lines)
    )
    return text + (f"--- {old}\n+++ {new}\n{hunks}" if hunks else "")
