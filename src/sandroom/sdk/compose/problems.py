"""Collects what is wrong with a compose project, so that one error can name all of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from sandroom.api.errors import InvalidRequestError

# Aliases, variables and includes can each multiply a small file. So all that reading makes is
# counted, in characters, and each value as VALUE_COST more.
_MAX_COST = 8 << 20
VALUE_COST = 64
_MAX_SHOWN = 200


class Place(NamedTuple):
    file: str
    line: int = 0  # 0 if the caller gave a mapping, and not a file
    keys: tuple[str, ...] = ()

    def __str__(self) -> str:
        where = f"{self.file}, line {self.line}" if self.line else self.file
        return f"{where}: {'.'.join(self.keys):.300}" if self.keys else where


class BadValue(Exception):
    """A value cannot be used. Whoever catches this knows where the value is."""


class Refused(BadValue):
    """A value is valid in Compose, but is not honoured. The caller can have it left out."""


def _printable(text: str) -> str:
    """Escapes control characters, since the file's words end up on the caller's terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:1000])


class Problems:
    def __init__(self, ignore: Sequence[str] = ()) -> None:
        self.warnings: dict[str, None] = {}
        self._ignore = [f"{key}." for key in ignore]
        self._errors: dict[tuple[Place, str], None] = {}
        self._refused: dict[str, None] = {}
        self._cost = 0

    def add(self, place: Place, message: str) -> None:
        self._errors[place, message] = None

    def has_any(self, *keys: str) -> bool:
        """Whether there is an error at these keys, or beneath them."""
        return any(place.keys[: len(keys)] == keys for place, _ in self._errors)

    def warn(self, place: Place, message: str) -> None:
        if len(self.warnings) < _MAX_SHOWN:
            self.warnings[_printable(f"{place}: {message}")] = None

    def refuse(self, place: Place, message: str) -> bool:
        """Adds an error and returns True, unless the caller has said to go on without the key."""
        # The caller names a key as it is within a service, network or volume.
        key = ".".join(place.keys[2:] or place.keys)
        if any(f"{key}.".startswith(ignored) for ignored in self._ignore):
            return False
        if key:
            self._refused[f"{key:.80}"] = None
        self.add(place, message)
        return True

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """Records a BadValue that ends the block, and goes on after it."""
        try:
            yield
        except Refused as error:
            self.refuse(place, str(error))
        except BadValue as error:
            self.add(place, str(error))

    def spend(self, cost: int) -> None:
        self._cost += cost
        if self._cost > _MAX_COST:
            raise InvalidRequestError(
                "The compose project is too large once its aliases, variables and files are read.",
                "Look for an anchor or a variable that repeats another many times.",
            )

    def raise_any(self) -> None:
        if not self._errors:
            return
        errors = sorted(self._errors, key=lambda error: error[0][:2])
        lines = [_printable(f"{place}: {message}") for place, message in errors[:_MAX_SHOWN]]
        if len(errors) > _MAX_SHOWN:
            lines.append(f"And {len(errors) - _MAX_SHOWN} more.")
        hint = "Correct the file."
        if self._refused:
            keys = list(self._refused)[:20]
            hint = (
                f"Nothing grants what is refused. To run ordinary rooms without it, pass "
                f"ignore={keys}, or name each key with --ignore or in SANDROOM_COMPOSE_IGNORE."
            )
        raise InvalidRequestError("\n  ".join(["The compose project cannot run:", *lines]), hint)
