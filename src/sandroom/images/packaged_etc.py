"""Picks what a room gets of the host's /etc: what packages shipped, and no private setting.

The rule is about contents. A file is copied if the package database has its checksum, so it holds
nothing that a user of this machine wrote. A file that was edited, or that a maintainer script
generated, is replaced with its original where the machine still has that, and is otherwise left
out. ucf's checksums do not count, since a script can put passwords into the files that it makes.
"""

import fnmatch
import hashlib
import os
import posixpath
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandroom.images.package_database import Shipped

# Indexes of what is in /usr, and of the authorities that the host trusts. No package ships them.
INDEXES = """
    alternatives ld.so.cache ld.so.conf.d ssl/certs/ca-certificates.crt ssl/certs/java/cacerts
    pki/ca-trust/extracted ca-certificates/extracted crypto-policies apt/trusted.gpg.d apt/keyrings
    apt/trusted.gpg
"""
# What programs need most, for a host with no database that could vouch for the rest.
_WITHOUT_DATABASE = """
    ld.so.conf os-release protocols services mime.types magic fonts terminfo inputrc login.defs
    java-* R ImageMagick-* texmf ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs
    pki/tls/cert.pem pki/tls/openssl.cnf
"""
# These say what the host runs at boot, at login and around apt. A room starts with none of that.
_HOOKS = """
    rc?.d/* rc.d/rc?.d/* systemd/system/* systemd/user/* profile.d/* apt/apt.conf.d/*
    apt/sources.list* dpkg/dpkg.cfg.d/*
"""
_PROGRAM_FOLDERS = ("/usr/", "/bin/", "/sbin/", "/lib/", "/lib64/")
_SKELETON = "/etc/skel"  # whose folders are not read: GitHub's runners keep whole toolchains there
_LARGEST_FILE = 16 << 20
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # by the checksum's length
# Java cannot start without java.security, which administrators edit to forbid weak algorithms.
# These properties of it choose algorithms, and cannot hold a secret.
_JAVA_ALGORITHMS = re.compile(
    rb"""^(?: security\.(?:provider\.\d+|useSystemPropertiesFile) | crypto\.policy
        | securerandom\.(?:source|strongAlgorithms) | keystore\.type(?:\.compat)?
        | (?:policy|login\.configuration)\.provider | package\.(?:access|definition)
        | ssl\.\w+Factory\.algorithm | jceks\.key\.serialFilter
        | jdk\.[\w.]+(?:Algorithms|keyLimits|ValidationPolicy|DistrustPolicies)
    )[ \t]*=(?:.*\\\n)*.*\n""",
    re.MULTILINE | re.VERBOSE,
)


class File(NamedTuple):
    data: bytes
    is_executable: bool = False


class Link(NamedTuple):
    target: str


Entries = dict[str, File | Link]  # by absolute path


def _below(names: str) -> re.Pattern[str]:
    """Makes a pattern for the names in /etc, which may have wildcards, and all that they hold."""
    globs = (f"/etc/{name}{rest}" for name in names.split() for rest in ("", "/*"))
    return re.compile("|".join(map(fnmatch.translate, globs)))


is_hook = _below(_HOOKS).match


def _is_public(info: os.stat_result) -> bool:
    needed = 0o005 if stat.S_ISDIR(info.st_mode) else 0o004
    return info.st_mode & needed == needed


def public_entries(system: Path, folder: str = "/etc") -> Iterator[tuple[str, File | Link]]:
    """Yields the files and links that every user of the host can read. Follows no link."""
    for name in sorted(os.listdir(system / folder[1:])):
        path = f"{folder}/{name}"
        source = system / path[1:]
        with suppress(OSError):  # it has just gone, or a security module forbids it
            info = source.lstat()
            if stat.S_ISLNK(info.st_mode):
                yield path, Link(os.readlink(source))
            elif stat.S_ISDIR(info.st_mode) and _is_public(info) and folder != _SKELETON:
                yield from public_entries(system, path)
            elif stat.S_ISREG(info.st_mode) and _is_public(info) and info.st_size <= _LARGEST_FILE:
                yield path, File(source.read_bytes(), bool(info.st_mode & 0o100))


def _checksum(data: bytes, length: int) -> str:
    return hashlib.new(_ALGORITHMS[length], data, usedforsecurity=False).hexdigest()


def _without_appended_lines(data: bytes, checksum: str) -> bytes | None:
    """Returns the beginning of `data` that has the checksum, if there is one."""
    digest, size = hashlib.new(_ALGORITHMS.get(len(checksum), "md5"), usedforsecurity=False), 0
    for line in (b"", *data.splitlines(keepends=True)):
        digest.update(line)
        size += len(line)
        if digest.hexdigest() == checksum:
            return data[:size]
    return None


def _template(system: Path, shipped: Shipped, path: str, data: bytes) -> bytes | None:
    """Returns the file in /usr that `data` was made from. It has the name, and most lines."""
    name, lines = f"/{posixpath.basename(path)}", set(data.splitlines())
    best, best_share = None, 0.5
    for candidate in shipped.checksums:
        if name in candidate and candidate.startswith("/usr/"):
            with suppress(OSError):
                source = system / candidate[1:]
                text = source.read_bytes() if _is_public(source.stat()) else b""
                own = set(text.splitlines())
                is_shipped = _checksum(text, 32) == shipped.checksums[candidate]
                if own and is_shipped and (share := len(own & lines) / len(own)) > best_share:
                    best, best_share = text, share
    return best


def _original(system: Path, shipped: Shipped, path: str, data: bytes) -> bytes | None:
    """Undoes the host's changes to a file, if that is possible."""
    if path in shipped.generated:
        return _template(system, shipped, path, data)
    if path not in shipped.checksums:
        return None
    original = _without_appended_lines(data, shipped.checksums[path])
    if original is None and path.endswith("/java.security"):
        return b"".join(_JAVA_ALGORITHMS.findall(data))
    return original


def _packaged_files(system: Path, shipped: Shipped, files: dict[str, File]) -> Entries:
    known = set(shipped.checksums.values())
    lengths = _ALGORITHMS.keys() & set(map(len, known))
    kept: Entries = {}
    by_checksum = {}
    for path, file in files.items():
        for checksum in known & {_checksum(file.data, length) for length in lengths}:
            by_checksum[checksum] = file.data
            # Some package ships an empty file, but one that the host made is a setting.
            if file.data or shipped.checksums.get(path) == checksum:
                kept[path] = file
    for path, file in files.items():
        if path not in kept:
            # An upgrade leaves the original beside an edited file, as NAME.dpkg-dist or the like.
            original = by_checksum.get(shipped.checksums.get(path, ""))
            if original is None:
                original = _original(system, shipped, path, file.data)
            if original is not None:
                kept[path] = file._replace(data=original)
    return kept


def _add_links(kept: Entries, links: dict[str, Link]) -> None:
    """Adds the links that lead into /usr, or to something that is kept."""
    folders = {str(parent) for path in kept for parent in Path(path).parents}
    targets = {
        path: posixpath.normpath(posixpath.join(posixpath.dirname(path), link.target))
        for path, link in links.items()
    }
    while reachable := [
        path
        for path, target in targets.items()
        if path not in kept
        and (target.startswith(_PROGRAM_FOLDERS) or target in kept or target in folders)
    ]:
        kept |= {path: links[path] for path in reachable}
        folders |= {posixpath.dirname(path) for path in reachable}


def always_copied(shipped: Shipped) -> re.Pattern[str]:
    """Matches the paths that are copied as the host has them, whatever their checksums."""
    return _below(INDEXES if shipped.checksums else INDEXES + _WITHOUT_DATABASE)


def packaged_entries(system: Path, shipped: Shipped) -> Entries:
    """Returns the files and links of the system's /etc that a room gets."""
    found = {path: entry for path, entry in public_entries(system) if not is_hook(path)}
    files = {path: entry for path, entry in found.items() if isinstance(entry, File)}
    is_copied = always_copied(shipped).match
    kept = _packaged_files(system, shipped, files)
    kept |= {path: entry for path, entry in found.items() if is_copied(path)}
    _add_links(kept, {path: entry for path, entry in found.items() if isinstance(entry, Link)})
    return kept


def packaged_folders(system: Path, shipped: Shipped) -> list[str]:
    """Lists the folders that packages own in /etc and /var, which a room gets empty.

    One with an unusual owner or mode is left out, since dpkg corrects neither once it exists.
    """
    usual = (stat.S_IFDIR | 0o755, (system / "etc").stat().st_uid)
    folders = {"/etc", "/var"}
    for path in sorted(shipped.paths):  # a parent comes first
        with suppress(OSError):
            info = (system / path[1:]).lstat()
            if (info.st_mode, info.st_uid) == usual and posixpath.dirname(path) in folders:
                folders.add(path)
    return sorted(path for path in folders if not is_hook(path))
