"""Decides which layers to merge, so that a chain of any length stays shallow. Does no I/O.

As in a log-structured merge tree, layers are merged once several of a like size have piled up. A
byte is then copied again only when its layer doubles, and a stack's depth grows as a logarithm.
"""

from collections.abc import Sequence

_PILE = 8
_MOST_PER_BYTE = 32
_DEEPEST, _DEEPEST_AFTER_A_MERGE = 96, 64
_ENTRY_WEIGHT = 16 << 10  # making a file takes about as long as copying so many bytes


def weight(size: int, entries: int = 0) -> int:
    """Returns what copying a layer costs."""
    return size + (entries + 1) * _ENTRY_WEIGHT


def next_merge(weights: Sequence[int], shared: int) -> slice | None:
    """Returns the layers to merge into one, if any. `weights` are the stack's, lowest first.

    The lowest `shared` layers are an image's, say, and are left alone unless the stack is too deep.
    """
    count = len(weights)
    for start in range(shared, count - _PILE + 1):
        total = sum(weights[start:])
        # The top layer must be of a like size too. Otherwise each of a thousand forks could pay for
        # the same large merge, after a change of one line.
        if 2 * max(weights[start:]) <= total <= _MOST_PER_BYTE * weights[-1]:
            return slice(start, count)
    if count <= _DEEPEST:
        return None
    length = count - _DEEPEST_AFTER_A_MERGE + 1
    start = min(range(count - length + 1), key=lambda first: sum(weights[first : first + length]))
    return slice(start, start + length)
