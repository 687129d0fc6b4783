"""Reads which versions the host's apt prefers.

A host may have a source such as Debian's unstable, and pins that keep it to a few packages. With
that source and no pins, a room would take every package from it.
"""

import os
import re
from pathlib import Path

_PIN = re.compile(r"(?:Package|Pin|Pin-Priority):|\s*$", re.IGNORECASE)
_COMMENT = re.compile(r"#.*|//.*")
_DEFAULT_RELEASE = re.compile(r'\bDefault-Release\s+"([^"\n]*)"', re.IGNORECASE)


def _texts(file: Path, suffix: str) -> dict[Path, str]:
    """Reads a file and those parts of its `.d` folder that apt does not pass over."""
    name = re.compile(rf"[\w:-]+|[\w:-][\w:.-]*\.{suffix}", re.ASCII)
    parts = sorted(path for path in Path(f"{file}.d").glob("*") if name.fullmatch(path.name))
    readable = (path for path in (*parts, file) if path.is_file() and os.access(path, os.R_OK))
    return {path: path.read_text(encoding="utf-8-sig", errors="replace") for path in readable}


def pins_for_room(folder: Path) -> dict[str, str]:
    """Returns the text of each file for a room, by its path, with no comment or other setting."""
    files = {}
    for path, text in _texts(folder / "preferences", "pref").items():
        lines, is_kept = [], False
        for line in text.splitlines():
            if not line.startswith("#"):
                is_continued = line[:1].isspace() and line.strip()
                is_kept = is_kept if is_continued else bool(_PIN.match(line))
                lines += [f"{line}\n"] if is_kept else []
        files[f"/etc/apt/{path.relative_to(folder)}"] = "".join(lines)
    settings = _COMMENT.sub("", "\n".join(_texts(folder / "apt.conf", "conf").values()))
    if releases := _DEFAULT_RELEASE.findall(settings):
        files["/etc/apt/apt.conf.d/default-release"] = f'APT::Default-Release "{releases[-1]}";\n'
    return files
