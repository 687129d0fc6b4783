"""The frames between the host and roomd, with no I/O. guest/roomd/wire.h is the other end."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum

from sandroom.api.errors import InvalidRequestError

PROTOCOL_VERSION = 1
HEADER = struct.Struct("<IIBB")  # payload size, stream, kind, argument
WORD = struct.Struct("<I")
MAX_ARGUMENTS, MAX_SCRIPT = 4 << 20, 32 << 20
MAX_PAYLOAD = MAX_ARGUMENTS + MAX_SCRIPT  # to the room
MAX_CHUNK = 64 << 10  # from the room
WINDOW = 512 << 10  # bytes that either side may send on a stream before it gets more credit

# The kinds of frame that the host sends. roomd sends CREDIT, SYNC, SOCKET and PROBE too.
SPAWN, ADOPT, INPUT, INPUT_END, CREDIT, SIGNAL = range(1, 7)
RESIZE, SYNC, SOCKET, RELAY, FREEZE, THAW, SUDO, PROBE = range(7, 15)
OOM_SCORE, KILL_LARGEST = 15, 16  # see guest/roomd/oom.c
# The kinds that only roomd sends.
HELLO, STARTED, OUTPUT, EXITED, FAILED, OOM_KILLED, DISK_USED, RESTORED = range(64, 72)
LOOKUP = 96  # both ways: see guest/roomd/resolver.c
FORGET_LOOKUPS = 255  # in place of a LOOKUP frame's slot
RENEWS_PIPES = 1  # as the argument of a SYNC frame: see guest/roomd/renew.c
EARLIER = 2  # is added to the argument of an OUTPUT frame from a pipe that was replaced
# The flags of a SOCKET or RELAY frame.
IPV6, LISTENS, REDIRECTED = 1, 2, 4
# The flags of a SPAWN frame.
PTY, DUPLEX, BUILTIN, ANNOUNCE, PASSED_STDIN, UNTAGGED, PASSED_MORE = 1, 2, 4, 8, 16, 32, 64
GROUPS = 128
# The payload of a FREEZE frame. The answer is a SYNC with 0, or the errno that prevents a save.
TO_SAVE, TO_FLUSH = b"\0", b"\1"


class Scope(IntEnum):
    """Which processes a SIGNAL frame is for."""

    GROUP = 0  # the command's process group
    TREE = 1  # everything that the command started
    ROOM = 2
    RECENT = 3  # the group, and what it started since its last input is killed
    MARKED = 4  # the process alone, and what it started under a mark is killed


class ProtocolError(Exception):
    """The room sent something that roomd never would."""


def encode(stream: int, kind: int, payload: bytes | memoryview = b"", argument: int = 0) -> bytes:
    return HEADER.pack(len(payload), stream, kind, argument) + payload


def word(payload: bytes) -> int:
    if len(payload) != WORD.size:
        raise ProtocolError("a frame has the wrong size")
    return int.from_bytes(payload, "little")


def spawn_payload(
    argv: Sequence[str],
    env: Mapping[str, str],
    cwd: str,
    ids: tuple[int, int],
    flags: int = 0,
    size: tuple[int, int] = (0, 0),
    script: bytes = b"",
) -> bytes:
    """The process can read `script` from a pipe, at its descriptor 9."""
    strings = "\0".join([cwd, *argv, *map("=".join, env.items()), ""])
    payload = struct.pack("<7I", flags, *ids, *size, len(argv), len(env))
    payload += strings.encode(errors="surrogateescape")
    if len(payload) > MAX_ARGUMENTS:
        raise InvalidRequestError(
            "The command and its environment exceed 4 MiB.", "Pass the data as stdin or a file."
        )
    if len(script) > MAX_SCRIPT:
        raise InvalidRequestError(
            "The command exceeds 32 MiB once it is quoted.", "Pass the data as stdin or a file."
        )
    return payload + script


class FrameReader:
    """Holds at most one incomplete frame, and refuses a large one from its header."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
        """Yields (stream, kind, argument, payload)."""
        data, start = self._rest + data, 0
        while len(data) - start >= HEADER.size:
            size, stream, kind, argument = HEADER.unpack_from(data, start)
            if size > MAX_CHUNK:
                raise ProtocolError(f"a frame of {size} bytes exceeds the limit of {MAX_CHUNK}")
            end = start + HEADER.size + size
            if end > len(data):
                break
            yield stream, kind, argument, data[end - size : end]
            start = end
        self._rest = data[start:]
