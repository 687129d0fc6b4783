"""Reads the host's apt sources, in both formats, and the lists of mirrors that they name."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

APT_FOLDER = Path("/etc/apt")
_WEB_URL = re.compile(r"https?://\S+")
_MIRROR_LIST = re.compile(r"mirror\+(?:file|copy):/*(/\S+)")  # as on GitHub's runners
_ONE_LINE = re.compile(r"^([ \t]*deb(?:-src)?[ \t]+(?:\[[^\]\n]*\][ \t]*)?)(\S+)", re.MULTILINE)
_URIS = re.compile(r"^(URIs:)(.*(?:\n[ \t].*)*)", re.MULTILINE | re.IGNORECASE)
_DISABLED = re.compile(
    r"^Enabled:\s*(?:no|false|without|off|disable|0)[ \t]*$", re.MULTILINE | re.IGNORECASE
)


def _lines(path: Path) -> list[str]:
    """Leaves out comments, which may hold anything, such as an old source with its password."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    return [line.partition("#")[0].rstrip() for line in lines if not line.lstrip().startswith("#")]


def sources_for_room(folder: Path, url_in_room: Callable[[str], str]) -> dict[str, str]:
    """Returns the text of each file that gives a room's apt the sources in `folder`, by its path.

    `url_in_room` is called for each URL that apt would fetch from, and for no other.
    """
    files: dict[str, str] = {}
    copies: dict[Path, str] = {}

    def rewritten(text: str) -> str:
        return _WEB_URL.sub(lambda url: url_in_room(url[0]), text)

    def copy_mirrors(path: Path) -> str:
        if path not in copies:
            copies[path] = f"/etc/apt/mirrors/host-{len(copies)}.list"
            mirrors = [line for line in _lines(path) if _WEB_URL.match(line)]
            files[copies[path]] = "".join(f"{rewritten(line)}\n" for line in mirrors)
        return f"mirror+file:{copies[path]}"

    def source(uri: re.Match[str]) -> str:
        listed = _MIRROR_LIST.fullmatch(uri[0])
        if listed and os.access(path := Path(unquote(listed[1])), os.R_OK):
            return copy_mirrors(path)
        return rewritten(uri[0])

    def sources(field: re.Match[str]) -> str:
        return field[1] + re.sub(r"\S+", source, field[2])

    for path in (folder / "sources.list", *sorted(folder.glob("sources.list.d/*"))):
        if path.suffix not in (".list", ".sources") or not os.access(path, os.R_OK):
            continue
        text = "\n".join(_lines(path))
        if path.suffix == ".list":
            text = _ONE_LINE.sub(sources, text)
        else:
            enabled = [stanza for stanza in text.split("\n\n") if not _DISABLED.search(stanza)]
            text = _URIS.sub(sources, "\n\n".join(enabled))
        files[f"/etc/apt/{path.relative_to(folder)}"] = f"{text}\n"
    return files
