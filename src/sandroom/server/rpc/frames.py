"""Turns messages into WebSocket frames. A large one is never whole in memory. Does no I/O."""

from collections.abc import Iterator
from typing import Any

from sandroom.api import tagged, wire
from sandroom.api.json_encoder import Encoder, is_small
from sandroom.api.replay_buffer import Frame
from sandroom.api.slices import Steps

_FRAGMENT = 256 << 10
_BASIC_KINDS = ("bytes", "bigint", "number")


class LargeFrame:
    """A message that is sent in fragments. Unless its JSON is kept, it is encoded each time."""

    def __init__(
        self, message: object, size: int, json: list[bytes] | None, length: int, data: list[bytes]
    ) -> None:
        """`length` is that of the JSON, whether it is kept or not. `data` is attached to it."""
        self.is_binary = bool(data)
        self._message = message
        self._size = size
        self._json = json
        self._length = length
        self._data = data

    def __len__(self) -> int:
        """About the bytes that it holds."""
        return self._size

    def fragments(self) -> Iterator[bytes]:
        """An empty one is only a chance to pause."""
        if self.is_binary:
            yield wire.LENGTH.pack(self._length)
        yield from self._json or Encoder(attach=self.is_binary).pieces(self._message)
        for data in self._data:
            for start in range(0, len(data), _FRAGMENT):
                yield data[start : start + _FRAGMENT]


def frame_of(message: object, size: int, *, attach: bool) -> Steps[Frame | LargeFrame]:
    """Encodes all of the message once, so that its length is known and no error comes later.

    JSON that is far shorter than the message's `size` in memory is kept in its place. A session
    counts what is kept, and its client acknowledges by the bytes that it has read. If the first
    were much larger, the session would pause for an acknowledgement that never comes.
    """
    if is_small(message):
        return wire.dumps(message, attach=attach)
    encoder, length = Encoder(attach=attach), 0
    json: list[bytes] = []
    longest_kept = max(_FRAGMENT, size // 2)
    for piece in encoder.pieces(message):
        length += len(piece)
        if length > longest_kept:
            json.clear()
        elif piece:
            json.append(piece)
        yield
    if not json:
        return LargeFrame(message, size, None, length, encoder.attached)
    if (total := length + sum(map(len, encoder.attached))) > _FRAGMENT:
        return LargeFrame(None, total, json, length, encoder.attached)
    if encoder.attached:
        return b"".join([wire.LENGTH.pack(length), *json, *encoder.attached])
    return b"".join(json).decode()


def with_basic_tags(value: Any) -> Any:
    """Rewrites tagged JSON for a client that has not asked for every kind of tag.

    A set becomes a list, a key becomes a string, and a date or the like becomes its text.
    """
    if isinstance(value, list):
        return [with_basic_tags(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value.get(tagged.TAG):
        case None:
            return {key: with_basic_tags(item) for key, item in value.items()}
        case ["map" | "entries", pairs]:
            pairs = with_basic_tags(pairs)
            record = {key if isinstance(key, str) else wire.dumps(key): it for key, it in pairs}
            if len(record) < len(pairs):  # such as 1 and "1"
                return pairs
            return tagged.tag("entries", [*record.items()]) if tagged.TAG in record else record
        case ["text", literal]:
            return wire.loads(literal.encode(), bounded=False)
        case [kind, content] if kind not in _BASIC_KINDS:
            return with_basic_tags(content)
    return value
