"""Reads npm's files and variables, for the settings that `npm config` refuses to print."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sandroom.network.certificate_files import read_certificates

_PREFIX = "npm_config_"
_VARIABLE = re.compile(r"(?<!\\)\$\{([^${}?]+)(\?)?\}")
_BEFORE_COMMENT = re.compile(r"(?:\\.?|[^\\;#])*")
Values = dict[str, str | list[str]]


def _text(written: str) -> str:
    text = written.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        quoted, text = text, text[1:-1]
        with suppress(ValueError):
            text = json.loads(quoted)
    elif plain := _BEFORE_COMMENT.match(text):
        text = re.sub(r"\\([\\;#])", r"\1", plain[0]).strip()
    return _VARIABLE.sub(lambda name: os.environ.get(name[1], "" if name[2] else name[0]), text)


def parse(text: str) -> Values:
    values: Values = {}
    for line in map(str.strip, text.split("\n")):
        if line.startswith("["):  # what is in a section is no setting
            break
        written, equals, value = line.partition("=")
        if not equals or line.startswith((";", "#")):
            continue
        if (key := _text(written)).endswith("[]"):
            earlier = values.get(key[:-2], [])
            values[key[:-2]] = items = earlier if isinstance(earlier, list) else [earlier]
            items.append(_text(value))
        else:
            values[key] = _text(value)
    return values


def read(path: Path) -> Values:
    """As in npm, a file that cannot be read is an empty one."""
    with suppress(OSError):
        return parse(path.read_text(encoding="utf-8-sig", errors="replace"))
    return {}


def from_environment() -> Values:
    values: Values = {}
    for name, value in os.environ.items():
        if name.lower().startswith(_PREFIX) and value:
            key = name[len(_PREFIX) :]
            values[key if key.startswith("//") else re.sub("(?!^)_", "-", key).lower()] = value
    return values


def authorities(values: Mapping[str, object]) -> bytes:
    """Gives the text of `cafile`, or else of `ca`."""
    inline = values.get("ca") or []
    texts = map(str, inline if isinstance(inline, list) else [inline])
    written = "\n".join(texts).replace("\\n", "\n").encode(errors="replace")
    return read_certificates(str(values.get("cafile") or "")) or written
