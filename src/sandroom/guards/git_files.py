"""What the files in a git folder are for. They are read as data: git is never run on the host."""

import enum
import hashlib
import re
import struct
from collections.abc import Callable

from sandroom.guards.rules import git_folder_depth

ReadFile = Callable[[str], bytes | None]


class Role(enum.Enum):
    """The kinds of file in a git folder. Each value says how a review treats that kind."""

    OBJECT = "named by its contents, so it is only ever added"
    NOTE = "git can do without it, so the host's newer one wins"
    LOCK = "left by a git that was killed, and never applied"
    INDEX = "compared by what is staged, since `git status` rewrites it"
    REF = "compared by its value, since `git gc` moves it to packed-refs"
    STATE = "compared as a plain file"


_ROLES = {
    Role.LOCK: r".*\.lock|gc\.pid|objects/(?:.*/)?tmp_[^/]*",
    Role.REF: r"refs/.+",
    Role.STATE: r"HEAD|packed-refs|logs/refs/stash|reftable/.+|description|hooks/[^/]+\.sample",
    Role.NOTE: r"logs/.+|ORIG_HEAD|FETCH_HEAD|AUTO_MERGE|(?:COMMIT|TAG)_EDITMSG|gc\.log|info/refs",
    Role.OBJECT: r"(?:lfs/)?objects/(?!info/[^/]*alternates).+|sharedindex\.\w+",
    Role.INDEX: r"index",
}
_PARTS = "|".join(f"(?P<{role.name}>{pattern})" for role, pattern in _ROLES.items())
_GIT_FILE = re.compile(_PARTS, re.DOTALL)
_TELLING_NAMES = 4  # a role depends only on this many names from the git folder, and on the last
_STAT_SIZE, _MODE_AT, _EXTENDED = 40, 24, 0x4000

# What `git init` and `git clone` write, in the form in which they write it.
_PLAIN_CONFIG = {
    "core": "repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks",
    "extensions": "objectformat|refstorage",
    "user": "name|email",
    'branch "[\\w./-]+"': "remote|merge",
    'remote "[\\w./-]+"': "fetch|url(?= = (?:https?://|ssh://\\w|git@\\w|/))",
}
_SECTIONS = (
    rf"\[{name}\]\n(?:\t(?:{keys}) = [ !#-\[\]-~]*\n)*" for name, keys in _PLAIN_CONFIG.items()
)
_PLAIN = re.compile(f"(?:{'|'.join(_SECTIONS)})*".encode())


def in_git_folder(path: str) -> bool:
    return ".git" in path.split("/")


def split_git_path(path: str) -> tuple[str, Role | None]:
    """The git folder that holds a file, with a slash after it, and the file's role."""
    names = path.split("/")

    def role_at(depth: int) -> Role | None:
        telling = names[depth : min(depth + _TELLING_NAMES, len(names) - 1)]
        match = _GIT_FILE.fullmatch("/".join([*telling, names[-1]]))
        return Role[match.lastgroup] if match and match.lastgroup else None

    depth = git_folder_depth(names, role_at) if ".git" in names else None
    return ("/".join(names[:depth]) + "/", role_at(depth)) if depth else ("", None)


def role_of(path: str) -> Role | None:
    """None for a project's own file, and for a file of git's that is worth reading in a diff."""
    return split_git_path(path)[1]


def packed_refs(text: bytes) -> dict[bytes, bytes]:
    """The value of each ref in a packed-refs file."""
    fields = (line.partition(b" ") for line in text.splitlines() if not line.startswith(b"#"))
    return {name: value for value, _, name in fields if name}


def is_plain_config(data: bytes) -> bool:
    """Whether a repository's config surely runs no program."""
    return bool(_PLAIN.fullmatch(data))


def _staged_entries(data: bytes) -> list[bytes]:
    """Each entry of an index, without the times and inode that only speed up `git status`."""
    signature, version, count = struct.unpack_from(">4sII", data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not an index")
    is_sha256 = data[-32:] in (bytes(32), hashlib.sha256(data[:-32]).digest())
    id_size = 32 if is_sha256 else 20
    entries, at = [], 12
    for _ in range(count):
        (flags,) = struct.unpack_from(">H", data, at + _STAT_SIZE + id_size)
        name = at + _STAT_SIZE + id_size + (4 if flags & _EXTENDED else 2)
        if version == 4:  # the name starts with how much to take off the one before it
            while data[name] & 0x80:
                name += 1
            name += 1
        end = data.index(b"\0", name) + 1
        entries.append(data[at + _MODE_AT : at + _MODE_AT + 4] + data[at + _STAT_SIZE : end])
        at = end if version == 4 else end + (at - end) % 8
    while at < len(data) - id_size:
        extension, size = struct.unpack_from(">4sI", data, at)
        if not extension[:1].isupper():  # the others are caches
            entries.append(data[at : at + 8 + size])
        at += 8 + size
    return entries


def index_digest(data: bytes | None) -> str:
    """A digest of what an index stages. An index that cannot be parsed is hashed whole."""
    try:
        entries = _staged_entries(data) if data else []
    except (ValueError, IndexError, struct.error):
        entries = [b"unparsed", data or b""]
    return hashlib.sha256(b"".join(entries)).hexdigest()


class GitValues:
    """Reads the value of a ref or the digest of an index, whichever way git has stored it."""

    def __init__(self, read: ReadFile) -> None:
        self._read = read
        self._packed: dict[str, dict[bytes, bytes]] = {}

    def of(self, path: str) -> str:
        folder, role = split_git_path(path)
        assert role in (Role.INDEX, Role.REF)
        if role == Role.INDEX:
            return index_digest(self._read(path))
        if (value := self._read(path)) is None:
            value = self._packed_refs(folder).get(
                path.removeprefix(folder).encode(errors="replace")
            )
        return (value or b"").strip().decode(errors="replace")

    def _packed_refs(self, folder: str) -> dict[bytes, bytes]:
        if folder not in self._packed:
            self._packed[folder] = packed_refs(self._read(f"{folder}packed-refs") or b"")
        return self._packed[folder]
