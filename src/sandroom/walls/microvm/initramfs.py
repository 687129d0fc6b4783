"""What a VM boots from: guest/boot, its steps, and the kernel modules that those need."""

import gzip
import lzma
import re
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import zstandard

from sandroom.api.errors import WallUnavailableError
from sandroom.images.tools.kernel import Kernel
from sandroom.linux.redirect import IpVersion

# For linux/redirect.py. The first is what libcrc32c loads, on kernels that have both.
_FOR_REDIRECT = ("crc32c_generic", "nf_tables", "nft_ct", "nft_chain_nat", "nft_redir", "ipv6")
_READERS = {".ko": open, ".xz": lzma.open, ".gz": gzip.open, ".zst": zstandard.open}
_FOLDERS = ("dev", "proc", "cgroup", "disk", "new", "share")


class Modules(NamedTuple):
    files: dict[str, bytes]  # in the order in which they load
    redirects: tuple[IpVersion, ...]  # the versions that the kernel has NAT for


def read_modules(kernel: Kernel, needed: Iterable[str]) -> Modules:
    """Reads the kernel modules that are needed, and those that a network needs. It blocks."""
    found: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name not in kernel.modules:
            raise WallUnavailableError(
                f"The kernel in {kernel.folder} has no {name}.", "Use another kernel."
            )
        if name in found or not (path := kernel.modules[name]):
            return
        with _READERS[path.suffix](path, "rb") as file:  # type: ignore[operator]
            data = file.read()
        depends = re.search(rb"\0depends=([^\0]*)", data)
        for other in re.findall(rb"[^,]+", depends[1] if depends else b""):
            add(other.decode().replace("-", "_"))
        found[name] = data

    for name in needed:
        add(name)
    present = set()
    for name in _FOR_REDIRECT:
        with suppress(WallUnavailableError):
            add(name)
            present.add(name)
    if not present.issuperset(_FOR_REDIRECT[1:-1]):
        return Modules(found, ())
    return Modules(found, (4, 6) if "ipv6" in present else (4,))


def _entry(name: str, mode: int, data: bytes = b"", device: tuple[int, int] = (0, 0)) -> bytes:
    """Encodes one file in cpio's "newc" format."""
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, *device, len(name) + 1, 0)
    head = b"070701" + b"".join(b"%08x" % field for field in fields) + name.encode() + b"\0"
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)


def build(files: Mapping[str, bytes]) -> bytes:
    entries = [_entry(name, stat.S_IFDIR | 0o755) for name in _FOLDERS]
    entries.append(_entry("dev/console", stat.S_IFCHR | 0o600, device=(5, 1)))
    entries += [_entry(name, stat.S_IFREG | 0o755, data) for name, data in files.items()]
    return b"".join([*entries, _entry("TRAILER!!!", 0)])
