"""Takes one request, with descriptors, from the socket on stdin, and prints the reply."""

import json
import os
import resource
import socket
import sys
import tarfile
from typing import Any

from _sandroom.packer import MAX_PATH, Budget, Refused
from _sandroom.packer.pack import Packer
from _sandroom.packer.unpack import Unpacker

FOLDER = "/.sandroom/packer"


def serve(request: dict[str, Any], fds: list[int]) -> dict[str, Any]:
    """Packs the folder into the one descriptor, or unpacks all of them into it, lowest first."""
    budget, folder = Budget(request["limit"]), os.open(FOLDER, os.O_RDONLY)
    if "pack" in request:
        return {"digest": Packer(fds[0], budget, request["owners"]).pack(folder)}
    Unpacker(FOLDER, budget, request["owners"], request["unpack"] == "base").unpack(fds)
    return {}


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
