"""What the host grants to an isolate. Its code can reach nothing else."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal, Protocol

from msgspec import Struct

from sandroom.api.specs import Function

if TYPE_CHECKING:
    from concurrent.futures import Future

    from sandroom.api.audit import Settle

# Starts a request from a method, URL, headers and body. The future fails with FunctionError.
Fetch = Callable[[str, str, list[tuple[str, str]], bytes | None], "Future[object]"]


class Ledger(Protocol):
    """Records host-function calls. It is called on the isolate's thread, which it may block."""

    def begin(self, name: str, key: str) -> "Settle":
        """Records that a call starts. Raises FunctionError if it cannot be recorded."""

    def refuse(self, name: str, reason: str) -> None: ...


class Grants(Struct, kw_only=True):
    functions: Mapping[str, Function]
    modules: Mapping[str, str]
    env: Mapping[str, str]
    seed: str | None
    clock: int | Literal["real"] | None  # a number is where it starts, in milliseconds since 1970
    fetch: Fetch | None = None
    ledger: Ledger | None = None
