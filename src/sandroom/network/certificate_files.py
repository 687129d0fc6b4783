"""Reads the certificates that a tool's setting points to."""

import os
from contextlib import suppress
from pathlib import Path


def read_certificates(location: str) -> bytes:
    """Gives the text of a file, or of a folder's files. What cannot be read is left out."""
    path, texts = Path(os.path.expanduser(location)), []
    if not location:
        return b""
    for file in sorted(path.glob("*")) if os.path.isdir(path) else [path]:
        with suppress(OSError):
            if file.is_file():
                texts.append(file.read_bytes())
    return b"\n".join(texts)
