"""A contender in a process of its own, which works only when it is asked to."""

import os
import pkgutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

import msgspec

from sandroom.api.errors import SandroomError

T = TypeVar("T")


class NotMeasuredError(Exception):
    """A contender cannot be measured here. The report shows the message as the reason."""


class Worker:
    """Runs a contender in a subprocess.

    `entry` names a generator function. That is given `argument`, sets up, and yields the function
    that answers each `ask`.
    """

    def __init__(self, entry: str, argument: object, env: Mapping[str, str] | None = None) -> None:
        command = [sys.executable, "-P", "-m", __name__, f"{__package__}.{entry}"]
        self._process = subprocess.Popen(
            [*command, msgspec.json.encode(argument).decode()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **(env or {})},
        )

    def ask(self, count: int, kind: type[T]) -> T:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # the worker has ended, and its last line says why
            os.write(self._process.stdin.fileno(), b"%d\n" % count)
        if not (line := self._process.stdout.readline()):
            raise NotMeasuredError(f"Its process ended with {self._process.wait()}.")
        reason, answer = msgspec.json.decode(line)
        if reason:
            raise NotMeasuredError(reason)
        return msgspec.convert(answer, kind)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def _reason(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"The Python module {error.name} is not installed."
    if isinstance(error, NotMeasuredError | SandroomError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def serve(entry: str, argument: Any) -> None:
    # The pipes move off stdin and stdout, so that what a contender reads or prints cannot hit them.
    with open(os.dup(0)) as questions, open(os.dup(1), "wb", buffering=0) as answers:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        try:
            with contextmanager(pkgutil.resolve_name(entry))(argument) as answer:
                for line in questions:
                    answers.write(msgspec.json.encode(("", answer(int(line)))) + b"\n")
        except Exception as error:
            answers.write(msgspec.json.encode((_reason(error), None)) + b"\n")


if __name__ == "__main__":
    # Contenders raise the NotMeasuredError of the imported module, not that of __main__.
    from sandroom.verify.bench import worker

    with suppress(KeyboardInterrupt, BrokenPipeError):
        worker.serve(sys.argv[1], msgspec.json.decode(sys.argv[2]))
