"""The path of every protocol's calls: rate limit, draining, paging, idempotency and metrics."""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from sandroom.api import wire
from sandroom.api.capture import Emit
from sandroom.api.errors import (
    BusyError,
    ConnectionLostError,
    InternalError,
    InvalidRequestError,
    SandroomError,
    unavailable,
)
from sandroom.api.json_encoder import Encoder, is_small
from sandroom.api.operations import table
from sandroom.api.operations.base import Operation
from sandroom.api.slices import current_account, current_hold, give_way
from sandroom.server.logs import log, log_failure
from sandroom.server.middleware.accounts import TenantAccount
from sandroom.server.middleware.idempotency import Idempotency
from sandroom.server.middleware.identities import Identities, Identity
from sandroom.server.middleware.metrics import Metrics
from sandroom.server.middleware.open_transfers import OpenTransfers, names_transfer
from sandroom.server.middleware.paging import Paging, page_of
from sandroom.server.middleware.remainders import Remainders
from sandroom.server.middleware.scheduler import Scheduler
from sandroom.server.middleware.states import StateFeed
from sandroom.service.handler import Caller

R = TypeVar("R")
Dispatch = Callable[[Caller, Operation[Any], Emit | None], Awaitable[Any]]
MAX_CALLS = 2048  # under way, for each tenant


def _cut_short() -> ConnectionLostError:
    return ConnectionLostError(
        "The server stopped while this call was under way. It may or may not have run.",
        "Once the server is back, look at what it did before you call again.",
    )


def as_sandroom_error(error: Exception) -> SandroomError:
    """Gives an error that a client may see. Any other is a bug, whose details go to the log."""
    if isinstance(error, SandroomError):
        return error
    log_failure(error)
    return InternalError("Sandroom has a bug.")


async def _fingerprint(request: object) -> str:
    encoder = Encoder(sort_keys=True)
    if is_small(request):
        return encoder.whole(request)
    digest = hashlib.sha256()
    for piece in encoder.pieces(request):
        digest.update(piece)
        await give_way()
    return digest.hexdigest()


class ActiveCall(NamedTuple):
    op: Operation[Any]
    started: float  # by time.monotonic


class Middleware:
    """Admits, counts and logs each call, and hands it to `dispatch`."""

    refuses_while_draining = True
    # What a refusal tells the caller to wait for. A node's rooms move, and a server's stay.
    stop_reason: Literal["restarting", "moved"] | None = "restarting"

    def __init__(self, dispatch: Dispatch, identities: Identities) -> None:
        self.identities = identities
        self.draining = False
        self.is_closed = False  # to new requests. Those that were admitted can still finish.
        self.under_way: dict[asyncio.Timeout, ActiveCall] = {}
        self._is_cut = False
        self.calls = 0  # that have ended
        self.active_calls = 0  # calls that a shutdown waits for
        self._dispatch = dispatch
        self.metrics = Metrics()
        self.idempotency = Idempotency()
        self.remainders = Remainders()
        self.states = StateFeed()
        self._active_by_tenant: Counter[str] = Counter()
        self._scheduler = Scheduler()
        self.accounts: dict[str, TenantAccount] = {}

    def charge_to(self, caller: Caller) -> TenantAccount:
        """Charges what this task does from now on, and the tasks that it starts, to the tenant."""
        if not (account := self.accounts.get(caller.tenant)):
            account = self.accounts[caller.tenant] = TenantAccount(caller.tenant, self._scheduler)
        account.follow(caller.policy)
        current_account.set(account)
        return account

    def _admit(self, caller: Caller, op: Operation[Any]) -> None:
        if self.is_closed:
            raise unavailable("The server is shutting down.", self.stop_reason)
        if self.draining and self.refuses_while_draining and op.starts_room:
            will_return = self.stop_reason == "restarting"
            raise unavailable("The server is shutting down.", "restarting" if will_return else None)
        if op.can_be_cancelled:  # a tenant that is at its limits can still clean up
            self.identities.check_rate(caller)
        most = MAX_CALLS if op.can_be_cancelled else 2 * MAX_CALLS
        if self._active_by_tenant[caller.tenant] >= most:
            raise BusyError(f"This tenant has {MAX_CALLS} calls under way.")

    async def _dispatch_counted(
        self, caller: Caller, account: TenantAccount, op: Operation[Any], emit: Emit | None
    ) -> Any:
        if self._is_cut and op.can_be_cancelled:
            raise _cut_short()
        self._active_by_tenant[caller.tenant] += 1
        scope, overflow = asyncio.timeout(None), None

        def stop() -> None:
            nonlocal overflow
            hold.close()
            if op.can_be_cancelled and not scope.expired():
                overflow = account.overflow_error()
                scope.reschedule(0)

        hold, outer_hold = account.hold(stop), current_hold.get()
        current_hold.set(hold)
        try:
            async with scope:
                self.under_way[scope] = ActiveCall(op, time.monotonic())
                await account.start_call(self._active_by_tenant[caller.tenant])
                return await self._dispatch(caller, op, emit)
        except TimeoutError:
            if scope.expired():
                raise overflow or _cut_short() from None
            raise
        finally:
            hold.close()
            current_hold.set(outer_hold)
            self.under_way.pop(scope, None)
            self._active_by_tenant[caller.tenant] -= 1

    def cut_calls(self) -> None:
        """Cancels the calls that are under way, but for those that commit or clean up."""
        self.is_closed = self._is_cut = True
        for scope, call in self.under_way.items():
            if call.op.can_be_cancelled and not scope.expired():
                scope.reschedule(0)

    async def call(
        self,
        who: Identity,
        op: Operation[R],
        emit: Emit | None = None,
        *,
        rate_limited: bool = True,
    ) -> R:
        """Runs an operation. A later call of a request that was admitted is not `rate_limited`."""
        caller = who.caller
        account = self.charge_to(caller)
        started = time.perf_counter()
        outcome = "cancelled"
        if op.delays_shutdown:
            self.active_calls += 1
        try:
            if rate_limited:
                self._admit(caller, op)
            work = self._dispatch_counted(caller, account, op, emit)
            result: R = await (work if op.can_be_cancelled else asyncio.shield(work))
            outcome = "ok"
            return result
        except Exception as error:
            known = as_sandroom_error(error)
            outcome = known.code
            raise known from None
        finally:
            if op.delays_shutdown:
                self.active_calls -= 1
            self.calls += 1
            name, seconds = table.name_of(type(op)), time.perf_counter() - started
            self.metrics.count_call(caller.tenant, name, outcome, seconds)
            room = getattr(op, "room", None)
            log(
                "call",
                operation=name,
                tenant=caller.tenant,
                token=who.token_id,
                room=room and room[:40],
                outcome=outcome,
                seconds=round(seconds, 6),
            )

    async def answer(
        self,
        who: Identity,
        kind: type[Operation[Any]],
        request: wire.Message,
        *,
        emit: Emit | None = None,
        key: object = None,
        strict: bool = True,
        bind: Callable[[Any], None] | None = None,
        transfers: OpenTransfers | None = None,
    ) -> Any:
        """Runs an operation that came as JSON, and gives its result ready for an encoder.

        `key` is an idempotency key. `bind` puts callables in place of the host functions that the
        request names.
        """
        if not isinstance(params := request.value, dict):
            raise InvalidRequestError("The request must be a JSON object.")
        fingerprint = "" if key is None else await _fingerprint([kind.route, params])
        paging = None
        if kind.is_paged:
            stated = {name: params.pop(name) for name in Paging.__struct_fields__ if name in params}
            paging = wire.convert(stated, Paging, strict=strict)
        if params.get("functions"):
            if not bind:
                raise InvalidRequestError("Host functions are called back over /rpc.", "Use that.")
            bind(params["functions"])
        op = wire.operation_from(kind, params, request.attached, strict=strict)

        async def work() -> Any:
            if paging:
                return await page_of(partial(self.call, who), op, paging, who, self.remainders)
            if transfers is not None and names_transfer(op):
                return await transfers.track(partial(self.call, who), op)
            return await wire.reply_of(await self.call(who, op, emit))

        if key is None:
            return await work()
        if not kind.route.startswith("POST") or request.attached:
            raise InvalidRequestError("This request takes no idempotency key.", "Leave it out.")
        return await self.idempotency.once(who.caller.tenant, key, fingerprint, work)
