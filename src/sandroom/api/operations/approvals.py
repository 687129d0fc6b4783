"""Operations on the calls to host functions that wait for approval."""

from typing import Annotated

from msgspec import Meta

from sandroom.api.operations.base import OnRoom, Operation, R
from sandroom.api.results import Cell, PendingCall

Approver = Annotated[str, Meta(pattern=r"^[^\x00-\x1f]{0,200}\Z")]


class ListApprovals(Operation[list[PendingCall]], frozen=True, kw_only=True):
    """List the calls that wait for approval, oldest first: one room's, or the tenant's."""

    scope, route = "approvals", "GET /api/approvals"
    placement = "every_node"
    is_paged = True
    room: str | None = None


class OnCall(OnRoom[R], frozen=True, kw_only=True):
    scope = "approvals"
    call: str
    by: Approver = ""  # a person, whom the ledger names beside the token


class ApproveCall(OnCall[None], frozen=True, kw_only=True):
    """Let a call run: now, or in an isolate when its cell is resumed. A repeat does nothing."""

    route = "POST /api/rooms/{room}/approvals/{call}/approve"


class DenyCall(OnCall[None], frozen=True, kw_only=True):
    """Refuse a call, so that the code gets an error. A repeat does nothing."""

    route = "POST /api/rooms/{room}/approvals/{call}/deny"
    reason: str = ""


class ResumeCell(OnRoom[Cell], frozen=True, kw_only=True):
    """Continue an isolate's cell that stopped for approval, with these and earlier answers."""

    scope, route = "exec", "POST /api/rooms/{room}/resume"
    approve: list[str] = []  # noqa: RUF012
    deny: list[str] | dict[str, str] = []  # noqa: RUF012 (ids, or the reason for each)
    by: Approver = ""
    wait: bool = False  # first, until others have answered the rest of its calls
    timeout: float | str | None = None
