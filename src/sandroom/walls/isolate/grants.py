"""All that an isolate can reach."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Literal, Protocol

from msgspec import Struct

from sandroom.api.audit import Settle
from sandroom.api.specs import Function

# (method, URL, headers, body), to a future that fails with FunctionError
Fetch = Callable[[str, str, list[tuple[str, str]], bytes | None], Future[object]]


class Ledger(Protocol):
    """Called on the isolate's thread, which it may hold up."""

    def begin(self, name: str) -> Settle:
        """Raises FunctionError if the call cannot be recorded."""

    def refuse(self, name: str, reason: str) -> None: ...


class Grants(Struct, kw_only=True):
    functions: Mapping[str, Function]
    modules: Mapping[str, str]
    env: Mapping[str, str]
    seed: str | None
    clock: int | Literal["real"] | None  # a number is where it starts, in milliseconds since 1970
    fetch: Fetch | None = None
    ledger: Ledger | None = None
