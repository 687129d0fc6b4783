"""Loop devices, and mounts that are in no namespace. Both need root.

Each lives only as long as something has it open, so a crash leaves neither behind.
"""

import errno
import fcntl
import os
import struct
from collections.abc import Iterable

from sandroom.linux.libc import system_call

_GET_FREE, _CONFIGURE = 0x4C82, 0x4C0A
_AUTOCLEAR, _DIRECT_IO = 0x4, 0x10
_LOOP_CONFIG = struct.Struct("=II52xI240x")  # the file, the block size and the flags
_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432  # the same on every processor
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_CLOEXEC = 0x1
_ATTEMPTS = 1000
_NOSUID, _NODEV = 0x2, 0x4


def attach(image: int, block_size: int) -> tuple[int, str]:
    """Puts an open file on a free loop device, and returns the device's descriptor and name.

    Direct I/O keeps the file's pages from being cached a second time.
    """
    config = _LOOP_CONFIG.pack(image, block_size, _AUTOCLEAR | _DIRECT_IO)
    with open("/dev/loop-control", "rb", buffering=0) as control:
        for _ in range(_ATTEMPTS):
            name = f"loop{fcntl.ioctl(control, _GET_FREE)}"
            try:
                with open(f"/dev/{name}", "r+b", buffering=0) as device:
                    fcntl.ioctl(device, _CONFIGURE, config)
                    return os.dup(device.fileno()), name
            except OSError as error:
                if error.errno not in (errno.EBUSY, errno.ENXIO):  # another process took it first
                    raise
    raise OSError(errno.EBUSY, "No loop device stays free")


def detached_mount(kind: str, device: str, options: Iterable[str]) -> int:
    """Mounts a device with nosuid and nodev, and returns the mount's descriptor."""
    context = system_call(_FSOPEN, kind.encode(), _CLOEXEC)
    try:
        for option in (f"source=/dev/{device}", *options):
            key, _, value = option.encode().partition(b"=")
            system_call(_FSCONFIG, context, _SET_STRING if value else _SET_FLAG, key, value or 0, 0)
        system_call(_FSCONFIG, context, _CREATE, 0, 0, 0)
        return system_call(_FSMOUNT, context, _CLOEXEC, _NOSUID | _NODEV)
    finally:
        os.close(context)
