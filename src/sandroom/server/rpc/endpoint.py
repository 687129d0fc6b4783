"""JSON-RPC 2.0 on a WebSocket: connections, and the sessions that can outlast them."""

import asyncio
import itertools
from collections import Counter
from contextlib import suppress

from starlette.websockets import WebSocket, WebSocketDisconnect

from sandroom.api.errors import (
    BusyError,
    InvalidRequestError,
    NotFoundError,
    StoreError,
    UnauthorizedError,
)
from sandroom.api.json_encoder import PIECE
from sandroom.api.replay_buffer import LINGER
from sandroom.api.slices import give_way
from sandroom.server.http.listener import FRAGMENT
from sandroom.server.http.replies import token_of
from sandroom.server.middleware.calls import Middleware
from sandroom.server.rpc.frames import LargeFrame
from sandroom.server.rpc.session import Session

MAX_SESSIONS = 1024  # for each tenant
_RECHECK_SECONDS = 1
_STREAK = 8  # messages in a row, after which other work may go first
_UNAUTHORIZED, _OVERFLOWED = 4401, 4429


class Rpc:
    """The /rpc endpoint, with every session of this process."""

    def __init__(self, middleware: Middleware) -> None:
        self._middleware = middleware
        self._resumable: dict[tuple[str, str], Session] = {}
        # Each session has the task that serves its connection, or else the timer that will end it.
        self._owners: dict[Session, asyncio.Task[None] | asyncio.TimerHandle] = {}
        self._counts: Counter[str] = Counter()

    async def _session_for(self, socket: WebSocket, token: str | None) -> Session:
        """Gives the session that the connection resumes, or else a new one."""
        who = await self._middleware.identities.of(token)
        self._middleware.identities.check_rate(who.caller)
        self._middleware.charge_to(who.caller)
        query = socket.query_params
        name = query.get("session", "")
        if len(name) > 64:
            raise InvalidRequestError("A session's name has at most 64 characters.")
        key = who.token_id, name
        if session := self._resumable.get(key):
            try:
                session.replay_buffer.resume(int(query.get("received", "")))
            except ValueError as error:
                raise InvalidRequestError(f"Bad `received`: {error}."[:200]) from None
            return session
        if "received" in query:
            raise NotFoundError("That session has ended.", "Start a new one.")
        if self._counts[who.caller.tenant] >= MAX_SESSIONS:
            raise BusyError(f"This tenant has {MAX_SESSIONS} RPC sessions.")
        self._counts[who.caller.tenant] += 1
        session = Session(self._middleware, who, name, query, self._on_overflow)
        if name:
            self._resumable[key] = session
        return session

    def _on_overflow(self, session: Session) -> None:
        """A session that has a connection is ended by `_supervise`."""
        if isinstance(timer := self._owners.get(session), asyncio.TimerHandle):
            timer.cancel()
            self._owners[session] = asyncio.get_running_loop().call_later(0, self._end, session)

    def _end(self, session: Session) -> None:
        del self._owners[session]
        self._resumable.pop((session.who.token_id, session.name), None)
        self._counts[session.who.caller.tenant] -= 1
        session.end()

    async def close(self) -> None:
        """Ends every session. Call it once no connection is left."""
        tasks: list[asyncio.Task[object]] = []
        for session, owner in list(self._owners.items()):
            owner.cancel()
            self._end(session)
            tasks += session.tasks  # which now include the cancelling of its transfers
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, socket: WebSocket, session: Session, token: str | None) -> None:
        counts = itertools.count(1)
        while (message := await socket.receive())["type"] == "websocket.receive":
            try:
                session.who, session.refusal = await self._middleware.identities.of(token), None
            except StoreError as error:  # dropping the connection would only make the client wait
                session.refusal = error
            frame = message["bytes"] if message.get("text") is None else message["text"]
            await session.receive(frame)
            if next(counts) % _STREAK == 0 or len(frame) > PIECE:
                await give_way()
            if not session.name:  # a resumable one has to go on reading acknowledgements
                await session.has_space.wait()
        raise WebSocketDisconnect(message["code"])

    async def _write(self, socket: WebSocket, session: Session) -> None:
        if session.name:
            await socket.send_text(session.hello())
        for count in itertools.count(1):
            if isinstance(frame := await session.next_frame(), LargeFrame):
                await self._write_fragments(socket, session, frame)
            else:
                kind = "text" if isinstance(frame, str) else "bytes"
                await socket.send({"type": "websocket.send", kind: frame})
            if session.has_backlog and (count % _STREAK == 0 or len(frame) > PIECE):
                await give_way()
            del frame  # or it would be held until there is another

    async def _write_fragments(
        self, socket: WebSocket, session: Session, frame: LargeFrame
    ) -> None:
        message = {"type": "websocket.send", FRAGMENT: True, "is_binary": frame.is_binary}
        is_first = True
        for data in frame.fragments():
            if data:
                await socket.send(message | {"bytes": data, "is_first": is_first, "is_last": False})
                is_first = False
                session.update_backpressure()  # which tells its hold that the client is reading
            await give_way()
        await socket.send(message | {"bytes": b"", "is_first": False, "is_last": True})

    async def _supervise(self, session: Session, token: str | None) -> None:
        """Raises once the token is no longer valid, or the client has left too much unread."""
        while not session.has_overflowed.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_SECONDS):
                    await session.has_overflowed.wait()
            with suppress(StoreError):  # calls that are under way go on
                await self._middleware.identities.of(token)
        raise BusyError("Too much is unread.")

    async def serve(self, socket: WebSocket) -> None:
        token, task = token_of(socket), asyncio.current_task()
        session = await self._session_for(socket, token)
        if previous := self._owners.get(session):
            previous.cancel()
        assert task
        self._owners[session] = task
        code = None  # of the close. With none, the connection broke and the session may resume.
        jobs = []
        try:
            offered = "sandroom" in socket.scope["subprotocols"]
            await socket.accept("sandroom" if offered else None)
            jobs = [
                asyncio.create_task(self._write(socket, session)),
                asyncio.create_task(self._read(socket, session, token)),
                asyncio.create_task(self._supervise(session, token)),
            ]
            await asyncio.gather(*jobs)
        except UnauthorizedError:
            code = _UNAUTHORIZED
        except BusyError:
            code = _OVERFLOWED
        except WebSocketDisconnect as closed:
            code = closed.code if closed.code == 1000 else None
        except (OSError, RuntimeError):  # the connection has broken
            pass
        except asyncio.CancelledError:
            if self._owners.get(session) is task:
                raise
        finally:
            for job in jobs:
                job.cancel()
            can_resume = session.name and not code and not session.has_overflowed.is_set()
            if self._owners.get(session) is task and can_resume:
                loop = asyncio.get_running_loop()
                self._owners[session] = loop.call_later(LINGER, self._end, session)
            elif self._owners.get(session) is task:
                self._end(session)
        if code in (_UNAUTHORIZED, _OVERFLOWED):
            with suppress(OSError, RuntimeError, WebSocketDisconnect):
                async with asyncio.timeout(1):
                    await socket.close(code)
