"""Copying between sockets, which splices a bulk transfer, and waiting on a watched socket."""

import asyncio
import errno
import os
import random
import socket
from contextlib import ExitStack, closing

import pytest

from sandroom.linux import sockets
from sandroom.linux.sockets import CHUNK, AsyncSocket

DATA = random.Random(1).randbytes(3 << 20)
# What is sent on a Unix socket has arrived by the time that the call returns.
on_unix = pytest.mark.parametrize("pair", ["unix"], indirect=True)


@pytest.fixture(params=["tcp", "unix"])
def pair(request):
    """Makes connected sockets, whose buffers hold more than a plain copy takes at once."""

    def connect():
        if request.param == "unix":
            ends = socket.socketpair()
        else:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * CHUNK)
                ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
        for end in ends:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * CHUNK)
        return [opened.enter_context(closing(AsyncSocket(end))) for end in ends]

    with ExitStack() as opened:
        yield connect


def copy(pair, count, arrived):
    """Sends DATA through `copy_to`, and adds what comes out to `arrived`."""
    (sender, source), (sink, receiver) = pair(), pair()

    async def send():
        await sender.send(DATA)
        sender.end_sending()

    async def receive():
        while piece := await receiver.receive():
            arrived.extend(piece)

    async def run():
        sending, receiving = asyncio.create_task(send()), asyncio.create_task(receive())
        try:
            await source.copy_to(sink, count)
        finally:
            sending.cancel()
            sink.end_sending()
            await receiving

    asyncio.run(run())


def test_a_bulk_transfer_arrives_whole_and_is_counted(pair):
    sizes, arrived = [], bytearray()
    copy(pair, sizes.append, arrived)
    assert arrived == DATA
    assert sum(sizes) == len(DATA)


def test_a_transfer_needs_no_spare_descriptors(pair, monkeypatch):
    def no_pipe():
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(os, "pipe", no_pipe)
    copy(pair, lambda size: None, arrived := bytearray())
    assert arrived == DATA


@on_unix
def test_a_spliced_piece_that_is_refused_is_not_passed_on(pair):
    paid, arrived = [], bytearray()

    def count(size):
        if size > CHUNK:  # which a copied piece never is
            raise LookupError
        paid.append(size)

    with pytest.raises(LookupError):
        copy(pair, count, arrived)
    assert arrived == DATA[: sum(paid)]


def test_what_a_full_socket_cannot_take_is_given_back(pair):
    (sender, source), (sink, _) = pair(), pair()
    filled, unsent = 0, b""
    while not unsent:
        asyncio.run(sender.send(DATA[:CHUNK]))
        asyncio.run(sockets.ready(source.socket.fileno()))
        sizes = []
        unsent = sockets._splice(source.socket, sink.socket, sizes.append)
        filled += sum(sizes)
    assert (DATA[:CHUNK] * (filled // CHUNK + 1))[:filled].endswith(unsent)


@pytest.mark.parametrize("pair", ["tcp"], indirect=True)
def test_a_reset_is_not_taken_for_the_end_of_a_spliced_transfer(pair):
    (sender, source), (sink, _) = pair(), pair()
    sender.reset_on_close()
    sender.close()
    asyncio.run(sockets.ready(source.socket.fileno()))
    with pytest.raises(ConnectionResetError):
        sockets._splice(source.socket, sink.socket, lambda size: None)


@on_unix
@pytest.mark.parametrize("ending", ["unread data", "stop_watching", "close"])
def test_a_watched_socket_leaves_the_loop(pair, ending):
    async def run():
        sender, watched = pair()
        fd, loop = watched.socket.fileno(), asyncio.get_running_loop()
        watched.start_watching()
        for message in (b"one", b"two"):
            loop.call_soon(sender.socket.send, message)
            assert await watched.receive() == message
        if ending == "unread data":
            await sender.send(b"three")
            for _ in range(4):
                await asyncio.sleep(0)
        else:
            getattr(watched, ending)()
        assert not loop.remove_reader(fd)

    asyncio.run(run())
