"""Finds the login that the host's apt would send to a source, in its auth.conf."""

import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit


def _entries(folder: Path) -> Iterator[dict[str, str]]:
    for path in (folder / "auth.conf", *sorted(folder.glob("auth.conf.d/*.conf"))):
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            continue
        entries: list[dict[str, str]] = [{}]
        words = iter(path.read_text(errors="replace").split())
        for word in words:
            if word == "machine":
                entries.append({})
            if word in ("machine", "login", "password"):
                entries[-1][word] = next(words, "")
        yield from entries[1:]


def apt_login(folder: Path, address: str) -> tuple[str, str]:
    """Gives a user and a password, or empty ones. An entry with no scheme is for HTTPS only."""
    url = urlsplit(address)
    for entry in _entries(folder):
        scheme, _, machine = entry["machine"].rpartition("://")
        authority, _, path = machine.partition("/")
        is_host = authority in (url.netloc, url.hostname) and url.scheme == (scheme or "https")
        if is_host and f"{url.path}/".startswith(f"/{path}"):
            return entry.get("login", ""), entry.get("password", "")
    return "", ""
