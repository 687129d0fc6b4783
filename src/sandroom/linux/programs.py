"""The programs that the build hook made from guest/."""

import functools
import hashlib
import platform
from pathlib import Path

import msgspec

from sandroom.api.errors import WallUnavailableError

_BUILT = Path(__file__).parent.parent / "_guest"
PYTHON_SOURCES = _BUILT / "python"
NODE_SOURCES, R_SOURCES = _BUILT / "node", _BUILT / "r"
NODE_BUNDLES = (_BUILT / "bundles/acorn.js", _BUILT / "bundles/typescript.js")


def guest_file(name: str) -> Path:
    """Returns the path of a file that was built for this processor."""
    path = _BUILT / platform.machine() / name
    if not path.exists():
        raise WallUnavailableError(
            f"This installation has no {name} for {platform.machine()}.",
            "Rooms run on x86-64 and aarch64. In a checkout, run `pip install -e .` to build it.",
        )
    return path


def digest_of(*names: str) -> str:
    programs = b"".join(guest_file(name).read_bytes() for name in names)
    return hashlib.sha256(programs).hexdigest()[:24]


@functools.cache
def syscall_numbers() -> dict[str, int]:
    return msgspec.json.decode(guest_file("syscalls.json").read_bytes(), type=dict[str, int])
