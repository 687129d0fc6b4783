"""One room's egress rules, secrets and budgets. All can change while connections are open."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from sandroom.api.audit import Audit
from sandroom.api.rules import Rule, SshRule, parse_rule
from sandroom.api.specs import Network, Secret
from sandroom.network.client_settings import RegistryHost
from sandroom.network.dialer import Dialer
from sandroom.network.http1 import Malformed
from sandroom.network.names import AddressTable
from sandroom.network.policy import Destination, Policy, Refusal
from sandroom.network.secrets import Vault

CONNECTION_ERRORS = (OSError, Malformed, Refusal)  # what can break off a request or a tunnel


class Egress:
    """The state that all of a room's proxy connections share."""

    def __init__(
        self, audit: Audit, dialer: Dialer, on_traffic: Callable[[int, int], None]
    ) -> None:
        self.audit = audit
        self.dialer = dialer
        self.policy = Policy([])
        self.ssh_rules: list[SshRule] = []
        self.vault = Vault()
        self.registries: Mapping[Destination, RegistryHost] = {}
        self.operator_allow: Sequence[str] | None = None  # for a tenant's room, as in its record
        self.addresses = AddressTable()
        # On private networks, gives a peer's address, "" if it has left, or None for another host.
        self.find_peer: Callable[[str], str | None] = lambda host: None
        # For each connection in use, a check that raises Refusal once it is no longer allowed.
        self._in_use: dict[asyncio.Task[None], Callable[[], object]] = {}
        self._on_traffic = on_traffic
        self.logins: set[str] = set()  # the names of those secrets that are the host's own
        self.requests = self.bytes = 0  # spent so far
        self._max_requests: int | None = None
        self._max_bytes: int | None = None

    def set_logins(self, logins: Mapping[str, Secret]) -> dict[str, str]:
        """Replaces the logins of the host's registries, and returns their placeholders."""
        for name in self.logins - logins.keys():
            self.vault.set(name, None)
        self.logins = set(logins)
        for login in logins.values():
            self.audit.hide(login.value)
        return {name: self.vault.set(name, login) for name, login in logins.items()}

    def set_network(
        self,
        network: Network,
        registry_rules: Sequence[Rule] = (),
        registries: Mapping[Destination, RegistryHost] | None = None,
    ) -> None:
        rules = network.rules()
        owners = rules if self.operator_allow is None else map(parse_rule, self.operator_allow)
        self.policy = Policy([*rules, *registry_rules], {rule.host for rule in owners})
        self.registries = registries or {}
        self.ssh_rules = network.ssh_rules()
        self.addresses.pin(self.policy.hosts)
        self._max_requests, self._max_bytes = network.request_budget(), network.byte_budget()
        self.close_disallowed()

    @contextmanager
    def while_allowed(self, check: Callable[[], object]) -> Iterator[None]:
        """Runs `check` now and whenever the rules change. A later refusal cancels this task."""
        task = asyncio.current_task()
        assert task
        check()
        self._in_use[task] = check
        try:
            yield
        finally:
            del self._in_use[task]

    def close_disallowed(self) -> None:
        """Cancels the requests and tunnels that the current rules no longer allow."""
        for task, check in list(self._in_use.items()):
            try:
                check()
            except Refusal:
                task.cancel()

    def must_inspect(self, to: Destination) -> bool:
        """Whether rules or secrets need a tunnel's requests read. Raises Refusal if denied."""
        is_ruled, registry = self.policy.decide(to), self.registries.get(to)
        return is_ruled or bool(self.vault.secrets_for(to) or (registry and registry.has_own_tls))

    @property
    def may_inspect(self) -> bool:
        return self.policy.needs_inspection or bool(self.vault.placeholders)

    def note_failure(self, target: str, error: Exception) -> Refusal:
        """Explains why an action broke off. A budget that ran out is a denial too."""
        if isinstance(error, Refusal):
            self.audit.note_denial(target, error.reason, error.rule)
            return error
        cause = f": {error}" if isinstance(error, Malformed) else ""
        return Refusal(f"The connection broke{cause}.", status=502)

    def spend_request(self) -> None:
        if self._max_requests is not None and self.requests >= self._max_requests:
            raise Refusal(
                f"This room has used its max_requests of {self._max_requests}.", status=429
            )
        self.spend_bytes()
        self.requests += 1

    def spend_bytes(self, sent: int = 0, received: int = 0) -> None:
        """Charges bytes to the room's budget. Call it before passing them on."""
        self.bytes += sent + received
        if self._max_bytes is not None and self.bytes > self._max_bytes:
            raise Refusal(f"This room has used its max_bytes of {self._max_bytes}.", status=429)
        self._on_traffic(sent, received)


class Meter:
    """Counts the bytes of one request or tunnel, and charges them to the room."""

    def __init__(self, egress: Egress) -> None:
        self._egress = egress
        self.totals = {"sent": 0, "received": 0}

    def sent(self, size: int) -> None:
        self._egress.spend_bytes(sent=size)
        self.totals["sent"] += size

    def received(self, size: int) -> None:
        self._egress.spend_bytes(received=size)
        self.totals["received"] += size
