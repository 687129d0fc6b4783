"""sudo for an E2B sandbox, in which no program can gain privileges by being setuid.

A shell of the room's root reads the FIFO. `ask` writes the name of a socket to it, and the shell
starts `serve`, which connects, takes the caller's streams, and runs the command. No wall is
involved: the room's root is as confined as its user.

This file runs by itself, on any Python from 3.9.
"""

from __future__ import annotations

import getopt
import json
import os
import pwd
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

FIFO = "/dev/shm/.sudo"
_USAGE = "usage: sudo [-EHinsS] [-u USER] [NAME=VALUE]... [COMMAND]"
_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGWINCH)
_TIMEOUT = 30


def _request(words: list[str]) -> dict[str, Any]:
    names = ["user=", "login", "shell", "preserve-env", "set-home", "non-interactive"]
    found, argv = getopt.getopt(words, "EHinsSvku:", names)
    options = dict(found)
    user = pwd.getpwnam(options.get("-u") or options.get("--user") or "root")
    # The rest of the environment stays, since the proxy's variables are the only way out.
    env = dict(os.environ, HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
    env.update(SUDO_USER=os.environ.get("USER", ""), SUDO_UID=str(os.getuid()))
    while argv and "=" in argv[0] and argv[0].partition("=")[0].isidentifier():
        name, _, env[name] = argv.pop(0).partition("=")
    is_login = bool({"-i", "--login"} & options.keys())
    if is_login or {"-s", "--shell"} & options.keys():
        shell = ["bash", "-l"] if is_login else ["bash"]
        argv = [*shell, "-c", '"$@"', "bash", *argv] if argv else shell
    if not (argv or {"-v", "-k"} & options.keys()):
        raise getopt.GetoptError("there is no command")
    cwd = user.pw_dir if is_login else os.getcwd()
    return {"argv": argv or ["true"], "env": env, "cwd": cwd, "ids": user[2:4]}


def ask(words: list[str]) -> int:
    """The client's side. It forwards signals to the command, and returns its exit code."""
    request, name = _request(words), f"sudo-{os.urandom(16).hex()}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("\0" + name)
        listener.listen()
        listener.settimeout(_TIMEOUT)
        os.write(os.open(FIFO, os.O_WRONLY | os.O_NONBLOCK), f"{name}\n".encode())
        peer = listener.accept()[0]
    socket.send_fds(peer, [b"\0"], [0, 1, 2])
    peer.sendall(json.dumps(request).encode() + b"\n")
    peer.recv(1)  # the server has read the request, so further bytes are signal numbers
    for number in _FORWARDED:
        signal.signal(number, lambda caught, _: peer.send(bytes([caught])))
    return (peer.recv(1) or b"\1")[0]


def _start(request: dict[str, Any], streams: list[int]) -> subprocess.Popen[bytes]:
    uid, gid = request["ids"]
    if os.getuid() not in (0, uid):
        os.write(streams[2], b"sudo: this server's rooms have one user, who runs the command\n")
        uid, gid = os.getuid(), os.getgid()
    for number in _FORWARDED:  # a shell's background jobs ignore some
        signal.signal(number, signal.SIG_DFL)
    return subprocess.Popen(
        request["argv"],
        stdin=streams[0],
        stdout=streams[1],
        stderr=streams[2],
        cwd=request["cwd"],
        env=request["env"],
        user=uid,
        group=gid,
        start_new_session=True,
    )


def serve(name: str) -> None:
    """The side that runs as root, for the client that listens on the socket of this name."""
    peer = socket.socket(socket.AF_UNIX)
    peer.connect("\0" + name)
    streams = socket.recv_fds(peer, 1, 3)[1]
    request = json.loads(peer.makefile("rb").readline())
    peer.send(b"\0")
    woken, waker = socket.socketpair()
    signal.signal(signal.SIGCHLD, lambda *_: waker.send(b"\0"))
    try:
        child = _start(request, streams)
    except OSError as error:
        os.write(streams[2], f"sudo: {error.filename}: {error.strerror}\n".encode())
        peer.send(b"\1")
        return
    while (code := child.poll()) is None:
        number = signal.SIGKILL.value  # if the caller is gone
        with suppress(OSError, IndexError):
            readable, _, _ = select.select([woken, peer], [], [])
            number = readable[0].recv(1)[0]
        with suppress(ProcessLookupError):
            os.killpg(child.pid, number)  # 0, from the waker, does nothing
    peer.send(bytes([code if code >= 0 else 128 - code]))


if __name__ == "__main__":
    try:
        if sys.argv[1] == "ask":
            sys.exit(ask(sys.argv[2:]))
        serve(sys.argv[2])
    except getopt.GetoptError as problem:
        sys.exit(f"sudo: {problem}\n{_USAGE}")
    except (OSError, KeyError) as problem:
        sys.exit(f"sudo: {problem}")
