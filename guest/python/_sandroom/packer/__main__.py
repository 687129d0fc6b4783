"""Takes one request, with descriptors, from the socket on stdin, and prints the reply."""

import json
import os
import resource
import socket
import stat
import sys
import tarfile
from typing import Any

from _sandroom.packer import MAX_PATH, Budget, Refused
from _sandroom.packer.listing import ListingPacker
from _sandroom.packer.pack import Packer
from _sandroom.packer.unpack import Unpacker

FOLDER = "/.sandroom/packer"


def serve(request: dict[str, Any], fds: list[int]) -> dict[str, Any]:
    """Packs, unpacks, or does both in turn.

    To pack, the first descriptor is the new layer and the others are its sources. To unpack,
    the descriptors are the layers, lowest first.
    """
    reply = {}
    if "pack" in request:
        sources = fds[1:] or [os.open(FOLDER, os.O_RDONLY)]
        arguments = fds[0], Budget(request["limit"]), request["owners"], request["leave_out"]
        if stat.S_ISREG(os.fstat(sources[0]).st_mode):
            reply = ListingPacker(*arguments).pack_listing(sources[0])
        else:
            reply = Packer(*arguments).pack(*sources)
        fds = fds[:1]
    if "unpack" in request:
        is_base = request["unpack"] == "base"
        Unpacker(FOLDER, Budget(request["limit"]), request["owners"], is_base).unpack(fds)
    if request["durable"]:
        import ctypes

        if ctypes.CDLL(None, use_errno=True).syncfs(os.open(FOLDER, os.O_RDONLY)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return reply


resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
sys.setrecursionlimit(2 * MAX_PATH)
message, received, _, _ = socket.recv_fds(socket.socket(fileno=0), 1 << 16, 250)
try:
    answer = serve(json.loads(message), received)
except Refused as refusal:
    answer = {"refusal": str(refusal)[:1000]}
except OSError as error:
    answer = {"refusal": f"cannot be stored: {error}"[:1000], "errno": error.errno or 0}
except (tarfile.TarError, ValueError, ArithmeticError, MemoryError, RecursionError) as error:
    answer = {"refusal": f"is damaged: {error}"[:1000]}
print(json.dumps(answer))
