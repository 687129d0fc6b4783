"""Multiplexes streams over the socket to one roomd, and trusts nothing that comes back."""

import asyncio
import itertools
import os
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from sandroom.api.errors import RoomLostError, SandroomError, SpawnError
from sandroom.api.slices import Account, current_account
from sandroom.linux.sockets import AsyncSocket, Listener
from sandroom.protocol import frames
from sandroom.protocol.frames import WORD, FrameReader, ProtocolError, Scope
from sandroom.protocol.stream import OnOutput, Stream

_RECEIVE_SIZE = 96 << 10  # under malloc's mmap threshold
_BULK = 4096  # on a server, the read after one of this size waits for the tenant's turn
_FRAMES_IN_TURN = 32
_SOCKET_TIMEOUT = 30
_MAX_QUEUED = 256 << 20
_FRAME_COST = 200  # the memory that a queued frame takes besides its bytes
_SO_ORIGINAL_DST = 80  # for IPv6 too
SOCKADDR_SIZE = 28

# Gets a name that the room looks up, and a function to call once with its IPv4 address, or b"".
OnLookup = Callable[[bytes, Callable[[bytes], None]], None]


def _no_such_name(name: bytes, answer: Callable[[bytes], None]) -> None:
    answer(b"")


class Connection:
    """The channel to one roomd. Once `failure` is set, the room cannot be used any more."""

    def __init__(self, channel: socket.socket) -> None:
        self.failure: SandroomError | None = None
        self.on_lost: Callable[[SandroomError], object] | None = None
        self.on_lookup: OnLookup = _no_such_name
        self._unanswered: set[int] = set()  # the slots of lookups
        self._loop = asyncio.get_running_loop()
        self._reader = FrameReader()
        self._account: Account | None = None  # of the tenant that uses the room
        self._undelivered: deque[tuple[int, int, int, bytes]] = deque()
        self._numbers = itertools.count(1)
        self._streams: dict[int, Stream] = {}
        self._wanted_sockets: dict[int, asyncio.Future[socket.socket]] = {}
        self._received_fds: deque[int] = deque()
        self._unsent: deque[tuple[bytes, Sequence[int]]] = deque()
        self._held_back: list[tuple[bytes, Sequence[int]]] | None = None
        self._queued = 0  # unsent and held back
        self._urgent: set[int] = set()  # streams that are not held back
        self.explain_end: Callable[[], str] = lambda: "its first process ended"
        self.attach(channel)

    def attach(self, channel: socket.socket) -> None:
        """Starts reading from a socket: the first one, or that of a kernel restored from disk."""
        self._socket = channel
        channel.setblocking(False)
        self._loop.add_reader(channel.fileno(), self._receive)

    def detach(self) -> None:
        """Closes the socket, and leaves the streams open."""
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def new_stream(self, on_output: OnOutput) -> Stream:
        if self.failure:
            raise self.failure
        self._account = current_account.get() or self._account
        stream = Stream(next(self._numbers), self.send, on_output)
        self._streams[stream.number] = stream
        return stream

    def spawn(self, payload: bytes, on_output: OnOutput, *, end_input: bool = False) -> Stream:
        stream = self.new_stream(on_output)
        data = frames.encode(stream.number, frames.SPAWN, payload)
        if end_input:  # in the same write, to save waking roomd twice
            data += frames.encode(stream.number, frames.INPUT_END)
        self.transmit(data)
        return stream

    def signal_room(self, number: int) -> None:
        self.send(0, frames.SIGNAL, WORD.pack(Scope.ROOM), number)

    def forget_lookups(self) -> None:
        """Makes roomd ask again for the names that it has just been told."""
        self.send(0, frames.LOOKUP, b"", frames.FORGET_LOOKUPS)

    async def listen(self, port: int, flags: int = 0) -> Listener:
        """Listens on a port of the room's loopback. `flags` may be IPV6 and REDIRECTED."""
        return await self._open_socket(port, flags | frames.LISTENS)

    async def original_destination(self, accepted: AsyncSocket) -> bytes:
        """Gives the sockaddr that the client of a REDIRECTED listener had dialled.

        Call it once, before reading from the socket.
        """
        is_ipv6 = accepted.socket.family == socket.AF_INET6
        level = socket.IPPROTO_IPV6 if is_ipv6 else socket.IPPROTO_IP
        return accepted.socket.getsockopt(level, _SO_ORIGINAL_DST, SOCKADDR_SIZE)

    async def dial(self, address: str, port: int) -> socket.socket:
        """Connects to an IPv4 address or to ::1, from inside the room."""
        inner = await self._open_socket(0, frames.IPV6 if ":" in address else 0)
        try:
            await self._loop.sock_connect(inner, (address, port))
        except BaseException:
            inner.close()
            raise
        return inner

    async def _open_socket(self, port: int, flags: int) -> socket.socket:
        """Asks roomd for a TCP socket, which either listens on loopback or is unconnected."""
        if self.failure:
            raise self.failure
        number = next(self._numbers)
        reply: asyncio.Future[socket.socket] = self._loop.create_future()
        self._wanted_sockets[number] = reply
        self.send(number, frames.SOCKET, WORD.pack(port), flags)
        await asyncio.wait([reply], timeout=1)
        if not reply.done():
            self.lose_unless(reply.done, _SOCKET_TIMEOUT, "it stopped answering")
        return await reply

    def send(self, stream: int, kind: int, payload: bytes = b"", argument: int = 0) -> None:
        self.transmit(frames.encode(stream, kind, payload, argument), urgent=stream in self._urgent)

    def transmit(self, data: bytes, fds: Sequence[int] = (), *, urgent: bool = False) -> None:
        """Queues encoded frames. `urgent` ones are not held back. The caller keeps its `fds`."""
        self._queued += len(data) + _FRAME_COST
        if self._queued > _MAX_QUEUED:
            self.lose("it gave credit and did not read")
        if self.failure:
            return
        entry = data, [os.dup(fd) for fd in fds]
        if self._held_back is not None and not urgent:
            self._held_back.append(entry)
        else:
            self._unsent.append(entry)
            if len(self._unsent) == 1 and not self._flush():
                self._loop.add_writer(self._socket.fileno(), self._resume_sending)

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Delays all frames but urgent ones until the block ends. It cannot be nested."""
        held: list[tuple[bytes, Sequence[int]]] = []
        self._held_back = held
        try:
            yield
        finally:
            self._held_back = None
            for data, fds in held:
                self._queued -= len(data) + _FRAME_COST
                self.transmit(data, fds)
                for fd in fds:
                    os.close(fd)

    def lose_unless(self, answered: Callable[[], object], timeout: float, cause: str) -> None:
        """Declares the room lost unless `answered()` is true after `timeout` seconds.

        Time in which the request may have been held back does not count.
        """

        def check(was_held: bool) -> None:
            is_held = self._held_back is not None
            if not (answered() or self.failure) and (was_held or is_held):
                self._loop.call_later(timeout, check, is_held)
            elif not answered():
                self.lose(cause)

        self._loop.call_later(timeout, check, self._held_back is not None)

    def _resume_sending(self) -> None:
        if self._flush() and not self.failure:
            self._loop.remove_writer(self._socket.fileno())

    def _flush(self) -> bool:
        """Sends what the socket will take. Returns False if it is full."""
        while self._unsent:
            data, fds = self._unsent[0]
            try:
                sent = (
                    socket.send_fds(self._socket, [data], fds) if fds else self._socket.send(data)
                )
            except BlockingIOError:
                return False
            except OSError:
                self.lose(self.explain_end())
                return True
            for fd in fds:
                os.close(fd)
            self._unsent.popleft()
            self._queued -= sent
            if sent < len(data):
                self._unsent.appendleft((data[sent:], ()))
            else:
                self._queued -= _FRAME_COST
        return True

    def _receive(self) -> None:
        if self._read_some() and self._account:
            self._loop.remove_reader(self._socket.fileno())
            self._account.call_in_turn(partial(self._receive_in_turn, self._account, self._socket))

    def _receive_in_turn(self, account: Account, channel: socket.socket) -> None:
        if channel.fileno() < 0:  # it was detached meanwhile
            return
        if self._read_some():
            account.call_in_turn(partial(self._receive_in_turn, account, channel))
        elif channel.fileno() >= 0:
            self._loop.add_reader(channel.fileno(), self._receive)

    def _read_socket(self) -> bytes:
        # Unless one is wanted, the kernel drops any descriptor that the room sends.
        if len(self._received_fds) < len(self._wanted_sockets):
            data, fds, _, _ = socket.recv_fds(self._socket, _RECEIVE_SIZE, 1)
            self._received_fds.extend(fds)
        else:
            data = self._socket.recv(_RECEIVE_SIZE)
        if not data:
            raise ConnectionResetError
        return data

    def _read_some(self) -> bool:
        """Delivers some frames, and says whether the room is sending much."""
        is_bulk, waiting = bool(self._undelivered), self._undelivered
        try:
            if not waiting:
                is_bulk = len(data := self._read_socket()) >= _BULK
                waiting.extend(self._reader.feed(data))
            for _ in range(_FRAMES_IN_TURN if self._account else len(waiting)):
                if not waiting:
                    break
                self._deliver(*waiting.popleft())
        except BlockingIOError:
            pass
        except ProtocolError as error:
            self.lose(str(error))
        except OSError:
            self.lose(self.explain_end())
        return (is_bulk or bool(waiting)) and self._socket.fileno() >= 0

    def _deliver(self, number: int, kind: int, argument: int, payload: bytes) -> None:
        if stream := self._streams.get(number):
            stream.receive(kind, argument, payload)
            if stream.ended:
                self._streams.pop(number, None)
        elif number in self._wanted_sockets and kind == frames.SOCKET:
            received = self._take_socket()
            if (reply := self._wanted_sockets.pop(number)).done():
                received.close()
            else:
                reply.set_result(received)
        elif number in self._wanted_sockets and kind == frames.FAILED:
            code = frames.word(payload) % 256
            if not (reply := self._wanted_sockets.pop(number)).done():
                reply.set_exception(SpawnError(f"The room has no socket: {os.strerror(code)}."))
        elif kind == frames.LOOKUP and not number and argument not in self._unanswered:
            self._unanswered.add(argument)
            self.on_lookup(payload, partial(self._answer_lookup, argument))
        else:
            raise ProtocolError(f"it sent a frame for stream {number}, which is not open")

    def _answer_lookup(self, slot: int, address: bytes) -> None:
        self._unanswered.remove(slot)
        self.send(0, frames.LOOKUP, address, slot)

    def _take_socket(self) -> socket.socket:
        if not self._received_fds:
            raise ProtocolError("it promised a socket and sent none")
        received = socket.socket(fileno=self._received_fds[0])  # OSError if it is no socket
        self._received_fds.popleft()
        if received.family == socket.AF_UNIX or received.type != socket.SOCK_STREAM:
            received.close()
            raise ProtocolError("it sent a socket that is not TCP")
        received.setblocking(False)
        received.set_inheritable(False)
        return received

    def lose(self, cause: str) -> None:
        """Declares the room lost, and tells `on_lost`."""
        self.lose_with(RoomLostError(f"The room was lost: {cause}."))

    def lose_with(self, failure: SandroomError) -> None:
        if not self.failure:
            self.close(failure)
            if self.on_lost:
                self.on_lost(failure)

    def close(self, failure: SandroomError) -> None:
        """Closes the channel. Everything that still waits on the room gets `failure`."""
        if self.failure:
            return
        self.failure = failure
        self.on_lookup = _no_such_name
        self.detach()
        for fd in itertools.chain(self._received_fds, *(fds for _, fds in self._unsent)):
            os.close(fd)
        self._unsent.clear()
        self._undelivered.clear()
        while self._streams:
            self._streams.popitem()[1].end(failure)
        for reply in self._wanted_sockets.values():
            if not reply.done():
                reply.set_exception(failure)
