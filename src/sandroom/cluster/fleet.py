"""The nodes that a gateway knows, and when it declares one lost.

A node is lost once it neither answers this gateway nor writes heartbeats to the store. Its row is
then deleted, which it notices if it comes back, and so a room that was called lost stays lost.
"""

import asyncio
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import httpx2
import msgspec

from sandroom.api.errors import ConnectionLostError, RoomLostError, StoreError, UnavailableError
from sandroom.cluster.discovery import Addresses, KubernetesNodes, StaticNodes
from sandroom.cluster.peer import Peer
from sandroom.cluster.status import STATUS_PATH, Status
from sandroom.server.logs import log, log_failure
from sandroom.server.middleware.states import StateFeed
from sandroom.store.nodes import NodeRegistry

NODE_TIMEOUT = 8
_NODE_TIMEOUT_IF_REFUSED = 3  # nothing listens at its address
_POLL_INTERVAL = 0.5
_PIN_CLEANUP_INTERVAL = 3600
LOST = "The room was lost: its node has gone."
_UNSURE = "The room's node does not answer. A call that was under way may or may not have run."


class Fleet:
    """Polls the nodes. Each is known by its run, the id of one start of its process."""

    def __init__(
        self,
        source: StaticNodes | KubernetesNodes,
        node_registry: NodeRegistry,
        tls: ssl.SSLContext,
    ) -> None:
        self.peers: dict[str, Peer] = {}  # by run
        self.node_registry = node_registry
        self.states = StateFeed()
        self.displaced: dict[str, str] = {}  # followed rooms that outlived their node: the token
        self._source = source
        self._tls = tls
        self._addresses: Addresses = {}
        self._http = httpx2.AsyncClient(
            verify=tls,
            trust_env=False,
            timeout=NODE_TIMEOUT,
            limits=httpx2.Limits(max_connections=None),
        )
        self._polls: dict[str, asyncio.Task[None]] = {}
        self._refusing: set[str] = set()  # addresses
        self._beats: dict[str, tuple[int, float]] = {}  # by run: its heartbeats, and since when
        self._evicted: dict[str, str] = {}  # by address: a run that may not know it yet
        self._counting: asyncio.Task[dict[str, int]] | None = None
        self._counting_lock = asyncio.Lock()
        self._last_errors: dict[str, str] = {}

    def _log_reachability(self, about: str, error: Exception | None) -> None:
        """Logs an error in reaching something, unless it is the same as last time."""
        if not error:
            self._last_errors.pop(about, None)
        elif self._last_errors.get(about) != (text := repr(error)):
            self._last_errors[about] = text
            log("unreachable", "warning", what=about, message=text[:300])

    def ready(self) -> list[Peer]:
        return [
            peer
            for peer in self.peers.values()
            if peer.is_responding and self._addresses.get(peer.address)
            if not (peer.status.draining or peer.status.is_full)
        ]

    async def post(self, peer: Peer, path: str, body: str | bytes) -> bytes:
        """Calls one of the routes that a node has for gateways."""
        try:
            reply = await self._http.post(f"https://{peer.address}{path}", content=body)
            return reply.raise_for_status().content
        except (httpx2.HTTPError, OSError):
            raise UnavailableError("A node cannot be reached.") from None

    async def _poll(self, address: str) -> None:
        status: Status | None = None
        try:
            reply = await self._http.get(f"https://{address}{STATUS_PATH}")
            status = msgspec.json.decode(reply.raise_for_status().content, type=Status)
            self._log_reachability(address, None)
        except (httpx2.HTTPError, OSError, msgspec.DecodeError) as error:
            self._log_reachability(address, error)
            if isinstance(error, httpx2.ConnectError):
                self._refusing.add(address)
        for peer in self.peers.values():
            if peer.address == address:
                peer.is_responding = bool(status and status.run == peer.run)
        if not status:
            return
        self._refusing.discard(address)
        was_evicted = self._evicted.get(address) == status.run
        is_leaving = status.draining and status.run not in self._beats
        if status.run in self.peers:
            peer = self.peers[status.run]
            peer.status = status
            peer.last_seen = time.monotonic()
            peer.placed = 0
        elif not (was_evicted or is_leaving):
            self.peers[status.run] = Peer(address, status, self._tls, self.states)
            log("node.joined", name=status.name, run=status.run, address=address)

    async def _discover(self) -> None:
        try:
            self._addresses = await self._source.find()
            self._log_reachability("Kubernetes", None)
        except (httpx2.HTTPError, OSError, ValueError, LookupError) as error:
            self._log_reachability("Kubernetes", error)  # the nodes that were known go on

    async def _poll_all(self) -> None:
        self._polls = {address: poll for address, poll in self._polls.items() if not poll.done()}
        addresses = {*self._addresses, *(peer.address for peer in self.peers.values())}
        for address in addresses - self._polls.keys():
            self._polls[address] = asyncio.create_task(self._poll(address))
        self._refusing &= addresses
        self._evicted = {at: run for at, run in self._evicted.items() if at in addresses}
        for gone in self._last_errors.keys() - addresses - {"Kubernetes", "the store"}:
            del self._last_errors[gone]

    def _is_silent(self, run: str, since: float) -> bool:
        if not (peer := self.peers.get(run)):
            return time.monotonic() - since > NODE_TIMEOUT
        is_replaced = any(
            p.address == peer.address and p.is_responding for p in self.peers.values()
        )
        is_gone = not peer.is_responding and (is_replaced or peer.address in self._refusing)
        timeout_seconds = _NODE_TIMEOUT_IF_REFUSED if is_gone else NODE_TIMEOUT
        return time.monotonic() - max(since, peer.last_seen) > timeout_seconds

    def _beat(self, run: str, count: int) -> tuple[int, float]:
        """Gives the count of a run's heartbeats, and when that count was first seen."""
        before = self._beats.get(run)
        return before if before and before[0] == count else (count, time.monotonic())

    async def _reap(self) -> None:
        """Declares silent nodes lost, and drops the peers whose rows have left the store."""
        known = list(self.peers.values())  # which had joined before the store is read
        try:
            counts = await asyncio.to_thread(self.node_registry.heartbeats)
            self._log_reachability("the store", None)
            self._beats = {run: self._beat(run, count) for run, count in counts.items()}
            for run, (count, since) in list(self._beats.items()):
                if not self._is_silent(run, since):
                    continue
                if await asyncio.to_thread(self.node_registry.end, run, count):
                    del counts[run]
                    log("node.lost", "error", run=run)
        except StoreError as error:
            self._beats = dict.fromkeys(self._beats, (-1, 0))  # no node could write a heartbeat
            return self._log_reachability("the store", error)
        for peer in known:
            if peer.run not in counts:
                with suppress(StoreError):
                    await self._note_displaced(peer)
                self._evicted[peer.address] = self.peers.pop(peer.run).run
                log("node.left", name=peer.status.name, run=peer.run)
                await peer.disconnect(RoomLostError, LOST)

    async def _note_displaced(self, peer: Peer) -> None:
        """Keeps the rooms that a node has stored or handed over from being reported as closed."""
        followed, locate = peer.followed(), self.node_registry.locate
        stored = await asyncio.to_thread(
            lambda: [room for room in followed if locate(room).outlived_its_node]
        )
        for room in stored:
            peer.unfollow(room)
            self.displaced[room] = followed[room]

    async def _maintain_peers(self) -> None:
        for peer in list(self.peers.values()):
            # A node this silent is still here only if the store is down, or hears its heartbeats.
            if peer.last_seen < time.monotonic() - 2 * NODE_TIMEOUT:
                await peer.disconnect(ConnectionLostError, _UNSURE)
            await peer.maintain()

    async def _forget_old_pins(self) -> None:
        with suppress(StoreError):
            await asyncio.to_thread(self.node_registry.forget_old_pins)

    async def refresh(self) -> None:
        await self._discover()
        await self._poll_all()
        if self._polls:
            await asyncio.wait(self._polls.values(), timeout=2)

    async def _live_runs(self) -> set[str]:
        """Asks the store which runs are alive, by a query that begins after this call.

        Concurrent callers share the query, since any visitor can cause one.
        """

        async def count() -> dict[str, int]:
            async with self._counting_lock:
                self._counting = None
                return await asyncio.to_thread(self.node_registry.heartbeats)

        self._counting = self._counting or asyncio.create_task(count())
        return set(await asyncio.shield(self._counting))

    async def owner(self, run: str | None) -> Peer | None:
        """Gives the node of a run, or None if that run has ended or never existed."""
        if not run or run in self.peers:
            return self.peers.get(run or "")
        if run not in await self._live_runs():
            return None
        await self.refresh()
        if run not in self.peers:
            raise UnavailableError("The room's node cannot be reached.")
        return self.peers[run]

    async def discover_new_nodes(self) -> None:
        """Finds the nodes that have only just joined, so that a list leaves none out."""
        with suppress(StoreError):
            if await self._live_runs() - self.peers.keys():
                await self.refresh()

    async def should_retry(self, peer: Peer) -> bool:
        """Waits a moment after a node was not reached, and says whether to try the call again."""
        await asyncio.sleep(_POLL_INTERVAL)
        return peer.run not in self.peers or (
            not peer.is_responding and peer.last_seen > time.monotonic() - 2 * NODE_TIMEOUT
        )

    async def monitor(self) -> None:
        async def every(seconds: float, work: Callable[[], Awaitable[None]]) -> None:
            while True:
                await asyncio.sleep(seconds)
                try:
                    await work()
                except Exception as error:  # a gateway that stopped watching would fail silently
                    log_failure(error)

        try:
            await asyncio.gather(
                every(2 * _POLL_INTERVAL, self._discover),
                every(_POLL_INTERVAL, self._poll_all),
                every(_POLL_INTERVAL, self._reap),
                every(2 * _POLL_INTERVAL, self._maintain_peers),
                every(_PIN_CLEANUP_INTERVAL, self._forget_old_pins),
            )
        finally:
            for poll in self._polls.values():
                poll.cancel()

    async def close(self) -> None:
        for peer in self.peers.values():
            await peer.disconnect(ConnectionLostError, "The gateway is shutting down.")
        await self._http.aclose()
        await self._source.close()
