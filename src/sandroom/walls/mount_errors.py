"""Explains a failed step of guest/launcher or guest/boot in terms of the mount that it was for."""

import re
from collections.abc import Sequence

from sandroom.api.errors import InvalidRequestError
from sandroom.api.settings import printable
from sandroom.api.specs import Mount

MOUNT_REMEDY = (
    "A file cannot cover a folder, nor a folder a file. A read-only mount must have the "
    "mount points that are inside it. No symlink may lead to /proc, /dev or /sys."
)
_OVERLAY_REMEDY = (
    "A copy-on-write source cannot have other mounts under it, and overlayfs must support its "
    "file system. Mount a folder inside it, or mount it read-only."
)
_FAILED_STEP = re.compile(
    r"(?:launcher|boot): "
    r"(?:graft \S+ \S+ \S+ (?P<target>.+)|mount overlay \S+/merged(?P<index>\d+) \S+)"
    r": (?P<cause>[^:]+)$"
)


def raise_for_mount(printed: str, mounts: Sequence[Mount]) -> None:
    """Raises InvalidRequestError if the step that printed this was for one of the mounts."""
    if not (step := _FAILED_STEP.search(printed)):
        return
    for index, mount in enumerate(mounts):
        if step["index"] == str(index) or step["target"] == printable(mount.target):
            raise InvalidRequestError(
                printable(f"{mount.source} cannot be mounted at {mount.target}: {step['cause']}."),
                _OVERLAY_REMEDY if step["index"] else MOUNT_REMEDY,
            ) from None
