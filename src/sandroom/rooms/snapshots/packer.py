"""Has layers packed and unpacked in a room, where a hostile archive can reach nothing.

guest/python/_sandroom/packer is the other end.
"""

import errno
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from sandroom.api.capture import Capture
from sandroom.api.errors import ImageError
from sandroom.api.images import Digest
from sandroom.api.settings import printable
from sandroom.images.interpreter import VENV
from sandroom.protocol import frames
from sandroom.storage.blob_store import TOO_LARGE, disk_full
from sandroom.walls.driver import LaunchConfig, LinuxDriver, PackerFolder

_COMMAND = [f"{VENV}/bin/python", "-I", "-m", "_sandroom.packer"]
_NEEDS_XATTRS = (
    "SANDROOM_HOME needs a file system with extended attributes, such as ext4, XFS or Btrfs."
)


class Reply(msgspec.Struct):
    digest: Digest | None = None
    changes_usr: bool = False
    refusal: str = ""
    errno: int = 0


async def run(driver: LinuxDriver, folder: Path, fds: Sequence[int], **request: Any) -> Reply:
    """Runs the packer in a new container. `request` says whether to pack, unpack, or both.

    It unpacks into `folder`. It packs the folders among `fds`, or `folder` if there are none.
    """
    packer_folder = PackerFolder(folder, writable="unpack" in request)
    instance = await driver.start(
        LaunchConfig(
            memory=None, cpus=None, processes=None, disk=1 << 20, packer_folder=packer_folder
        )
    )
    try:
        printed = Capture(1 << 16)
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, theirs:
            request["owners"] = driver.guarantees.root_user
            socket.send_fds(ours, [msgspec.json.encode(request)], fds)
            stream = instance.connection.new_stream(printed)
            payload = frames.spawn_payload(_COMMAND, {}, "/", (0, 0), frames.PASSED_STDIN)
            spawn = frames.encode(stream.number, frames.SPAWN, payload)
            instance.connection.transmit(spawn, [theirs.fileno()])
            await stream.until()
    finally:
        await instance.destroy()
    try:
        reply = msgspec.json.decode(printed.kept["stdout"], type=Reply)
    except msgspec.DecodeError:
        cause = printed.kept["stderr"].decode(errors="replace").strip().rpartition("\n")[2]
        reply = Reply(refusal=f"could not be read: {cause[:300] or 'its reader was killed'}")
    if reply.errno in (errno.ENOSPC, errno.EDQUOT):
        raise disk_full()
    if reply.refusal:
        hint = _NEEDS_XATTRS if reply.errno in (errno.EPERM, errno.EOPNOTSUPP) else ""
        hint = TOO_LARGE if reply.refusal.startswith("is too large") else hint
        raise ImageError(f"A layer {printable(reply.refusal)}.", hint)
    return reply
