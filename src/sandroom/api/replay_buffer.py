"""Lets two ends of an RPC session go on after a dropped connection, with nothing lost or repeated.

Each end counts the messages that it has received, and keeps those that it has sent until the other
says that it has them. On a new connection, each sends again from the other's count.
"""

from collections import deque
from collections.abc import Sized
from typing import Generic, TypeVar

Frame = str | bytes
F = TypeVar("F", bound=Sized)
LINGER = 60  # seconds for which a session outlasts its connection
_ACK_AFTER_MESSAGES, _ACK_AFTER_BYTES = 64, 1 << 20


class ReplayBuffer(Generic[F]):
    def __init__(self) -> None:
        self.received = 0
        self.size = 0  # of all that is kept
        self._kept: deque[F] = deque()
        self._acknowledged = 0
        self.written = self.ever_written = 0
        self._last_ack = self._unacked_bytes = 0

    def __len__(self) -> int:
        return len(self._kept)

    def put(self, frame: F) -> int:
        """Queues a frame, and returns its position, counted from 1."""
        self._kept.append(frame)
        self.size += len(frame)
        return self._acknowledged + len(self._kept)

    def take(self) -> F | str | None:
        """Returns the next frame to write. An acknowledgement comes first, and is not counted."""
        if self.is_ack_due:
            self._last_ack, self._unacked_bytes = self.received, 0
            return (
                f'{{"jsonrpc":"2.0","method":"rpc.ack","params":{{"received":{self._last_ack}}}}}'
            )
        index = self.written - self._acknowledged
        if index >= len(self._kept):
            return None
        self.written += 1
        self.ever_written = max(self.ever_written, self.written)
        return self._kept[index]

    @property
    def has_unwritten(self) -> bool:
        return self.written - self._acknowledged < len(self._kept)

    @property
    def is_ack_due(self) -> bool:
        unacked = self.received - self._last_ack
        return unacked >= _ACK_AFTER_MESSAGES or self._unacked_bytes >= _ACK_AFTER_BYTES

    def count(self, frame: Frame) -> None:
        self.received += 1
        self._unacked_bytes += len(frame)

    def acknowledge(self, count: object) -> None:
        if not isinstance(count, int) or not self._acknowledged <= count <= self.ever_written:
            raise ValueError(f"{count!r:.40} is not a count of messages that were sent")
        while self._acknowledged < count:
            self.size -= len(self._kept.popleft())
            self._acknowledged += 1
        self.written = max(self.written, count)

    def resume(self, count: object) -> None:
        self.acknowledge(count)
        self.written = self._acknowledged
