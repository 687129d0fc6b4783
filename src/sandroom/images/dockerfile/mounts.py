"""Reads the value of a RUN's --mount."""

import re
from collections.abc import Callable
from typing import NamedTuple

from sandroom.api.errors import suggestion
from sandroom.images.dockerfile.words import Malformed

_TYPES = ("bind", "cache", "tmpfs", "secret", "ssh")
_ALIASES = {"src": "source", "dst": "target", "destination": "target"}
_USED = ("type", "from", "source", "target", "id", "required", "mode", "uid", "gid")
_IGNORED = ("sharing", "size", "env", "ro", "readonly", "rw", "readwrite")


class RunMount(NamedTuple):
    type: str
    target: str
    source: str
    image: str  # a stage's or an image's name, or empty for the context
    owner: str
    mode: int
    id: str  # a cache's, or empty for its target


def parse_mount(text: str, expand: Callable[[str], str]) -> RunMount | None:
    """Gives None for a secret or an SSH agent, which Docker too leaves out if a build has none."""
    fields = {}
    for field in re.sub("[\"']", "", text).split(","):
        key, has_value, value = field.partition("=")
        key = _ALIASES.get(key.lower(), key.lower())
        if key not in (known := _USED + _IGNORED):
            raise Malformed(f"--mount has no option {key!r:.40}", suggestion(key, known))
        fields[key] = expand(value) if has_value else "true"
    if (kind := fields.get("type", "bind").lower()) not in _TYPES:
        raise Malformed(f"--mount has no type {kind!r:.40}", suggestion(kind, _TYPES))
    if kind in ("secret", "ssh"):
        if fields.get("required", "false").lower() not in ("false", "f", "0"):
            raise Malformed(
                f"a mount of type={kind} is required, and steps get no secrets",
                "Drop `required`. Logins for package registries are added outside the room.",
            )
        return None
    if kind != "bind" and fields.get("from"):
        raise Malformed(f"a {kind} mount with from= is not supported", "Use type=bind instead.")
    if not fields.get("target"):
        raise Malformed("--mount needs a target", "Add target=PATH.")
    if not re.fullmatch("0?[0-7]{1,4}", mode := fields.get("mode", "755")):
        raise Malformed("--mount takes an octal mode", "Write mode=0755.")
    return RunMount(
        type=kind,
        target=fields["target"],
        source=fields.get("source") or ".",
        image=fields.get("from", ""),
        owner=f"{fields['uid']}:{fields.get('gid', 0)}" if "uid" in fields else "",
        mode=0o1777 if kind == "tmpfs" else int(mode, 8),
        id=fields.get("id", ""),
    )
