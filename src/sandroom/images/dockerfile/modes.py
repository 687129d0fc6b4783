"""Applies a symbolic mode, such as `u=rwX,go-w`, as chmod does with a umask of 0."""

import re
import stat

_CLAUSE = r"[ugoa]*(?:[-+=](?:[ugo]|[rwxXst]*))+"
_SYMBOLIC = re.compile(rf"{_CLAUSE}(?:,{_CLAUSE})*")
_CLASSES = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_RIGHTS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}


def is_symbolic(text: str) -> bool:
    return len(text) <= 200 and bool(_SYMBOLIC.fullmatch(text))


def _bits(letters: str, mode: int) -> int:
    if letters in _SHIFTS:  # the rights that this class has
        return (mode >> _SHIFTS[letters] & 7) * 0o111
    is_executable = stat.S_ISDIR(mode) or mode & 0o111
    return sum(
        _RIGHTS[letter] for letter in set(letters.replace("X", "x" if is_executable else ""))
    )


def changed(mode: int, text: str) -> int:
    """Takes and gives a mode with its file type. `text` has passed `is_symbolic`."""
    for clause in text.split(","):
        classes, *actions = re.split("(?=[-+=])", clause)
        affected = 0
        for letter in classes or "a":
            affected |= _CLASSES[letter]
        for action in actions:
            bits = _bits(action[1:], mode) & affected
            if action[0] == "=":
                mode &= ~affected
            mode = mode & ~bits if action[0] == "-" else mode | bits
    return mode
