"""Calls the functions that the host granted: `host.posts.read(7)`, or `host posts.read 7`."""

import _thread
import json
import os
import sys
from typing import Any

from _sandroom import tagged

_USAGE = """usage: host [FUNCTION [VALUE | NAME=VALUE]...]
A value is JSON where it can be, unless the function takes a string there."""
_idle: list[Any] = []  # connections for reuse; one whose call was interrupted is never put back
_lock = _thread.allocate_lock()
os.register_at_fork(after_in_child=_idle.clear)


class HostError(Exception):
    """The host refused the call, or its function raised."""


def _connect() -> Any:
    import socket

    if "SANDROOM_FUNCTIONS_PORT" not in os.environ:
        raise HostError("This room was granted no host functions. Pass functions= to the room.")
    connection = socket.socket()
    connection.connect(("127.0.0.1", int(os.environ["SANDROOM_FUNCTIONS_PORT"])))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _has_ended(connection: Any) -> bool:
    import socket

    try:
        return not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def _read_line(connection: Any) -> str:
    """The host sends one line for each call, so nothing can follow its end."""
    line = bytearray()
    while not line.endswith(b"\n") and (data := connection.recv(1 << 16)):
        line += data
    return line.decode()


def _call(name: str, args: object, kwargs: object, **more: object) -> Any:
    try:
        fields = tagged.encode({"args": args, "kwargs": kwargs}, takes_records=True)
        request = json.dumps({"name": name, **fields, **more})
    except (TypeError, ValueError) as error:
        raise TypeError(f"host.{name} cannot be given this argument: {error}") from None
    with _lock:
        while _idle and _has_ended(_idle[-1]):  # as in a room that was restored
            _idle.pop().close()
        connection = _idle.pop() if _idle else _connect()
    try:
        connection.sendall(request.encode() + b"\n")
        reply = json.loads(_read_line(connection))
    except (OSError, ValueError):
        raise HostError("The host ended the call. Arguments may take at most 4 MiB.") from None
    except BaseException:
        connection.close()  # so the host knows that nobody waits, and withdraws it from approval
        raise
    _idle.append(connection)
    if "error" in reply:
        raise HostError(reply["error"])
    return tagged.decode(reply)["value"]


class _Name:
    """A dotted name under `host`. Calling it calls the host function of that name."""

    Error = HostError

    def __init__(self, parts: tuple[str, ...] = ()) -> None:
        self._parts = parts

    def __getattr__(self, part: str) -> "_Name":
        if part.startswith("_"):
            raise AttributeError(part)
        return _Name((*self._parts, part))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return _call(".".join(self._parts), args, kwargs)

    def __repr__(self) -> str:
        return "<" + ".".join(("host", *self._parts)) + ">"


host = _Name()


def _value(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return text


def _printable(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return list(value)
    _, content = tagged.encode({"value": value})["value"][tagged.TAG]
    return content


def _show(value: object) -> str:
    """Returns JSON, with text for values such as dates. It has tags only if a key needs them."""
    try:
        return json.dumps(value, ensure_ascii=False, default=_printable)
    except (TypeError, ValueError):
        return json.dumps(tagged.encode({"value": value})["value"], ensure_ascii=False)


def main(words: list[str]) -> None:
    if not words or words[0].startswith("-"):
        print(_USAGE, "Granted:", *os.environ.get("SANDROOM_FUNCTIONS", "none").split(), sep="\n")
        return
    args: list[object] = []
    kwargs = {}
    as_written = {}  # the host takes these instead where the function wants a string
    for word in words[1:]:
        name, equals, text = word.partition("=")
        if equals and name.isidentifier():
            kwargs[name] = _value(text)
        else:
            name, text = str(len(args)), word
            args.append(_value(word))
        if not isinstance(_value(text), str):
            as_written[name] = text
    try:
        print(_show(_call(words[0], args, kwargs, words=as_written)))
    except HostError as error:
        sys.exit(f"host: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
