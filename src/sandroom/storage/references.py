"""Counts the references to stored things, for the whole home and for each tenant.

A change costs as much as the names that it touches, however large the store is.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field


@dataclass(eq=False)
class Account:
    """The names that someone refers to, directly or through others, each counted once."""

    counts: Counter[str] = field(default_factory=Counter)
    bytes: int = 0


@dataclass
class _Thing:
    needs: tuple[str, ...]
    size: int = 0
    accounts: set[Account] = field(default_factory=set)


class References:
    """`needs_of` gives the names that a name refers to. `on_change` hears of each name that
    enters or leaves an account.
    """

    def __init__(
        self,
        needs_of: Callable[[str], tuple[str, ...]],
        on_change: Callable[[Account, str], None],
    ) -> None:
        self.accounts: defaultdict[str | None, Account] = defaultdict(Account)
        self.unmeasured: set[str] = set()  # whose size is still taken as 0
        self._needs_of = needs_of
        self._on_change = on_change
        self._things: dict[str, _Thing] = {}

    def add(self, account: Account, names: Iterable[str]) -> None:
        pending = list(names)
        while pending:
            account.counts[name := pending.pop()] += 1
            if account.counts[name] > 1:
                continue
            if name not in self._things:
                self._things[name] = _Thing(self._needs_of(name))
                self.unmeasured.add(name)
            thing = self._things[name]
            thing.accounts.add(account)
            account.bytes += thing.size
            pending += thing.needs
            self._on_change(account, name)

    def remove(self, account: Account, names: Iterable[str]) -> None:
        pending = list(names)
        while pending:
            account.counts[name := pending.pop()] -= 1
            if account.counts[name]:
                continue
            del account.counts[name]
            thing = self._things[name]
            thing.accounts.remove(account)
            account.bytes -= thing.size
            pending += thing.needs
            if not thing.accounts:
                del self._things[name]
                self.unmeasured.discard(name)
            self._on_change(account, name)

    def reload(self, name: str) -> None:
        """Reads a thing again after it has appeared, changed or gone."""
        if not (thing := self._things.get(name)):
            return
        self.unmeasured.add(name)
        before, thing.needs = thing.needs, self._needs_of(name)
        for account in list(thing.accounts):
            self.add(account, thing.needs)
            self.remove(account, before)

    def set_size(self, name: str, size: int) -> None:
        thing = self._things[name]
        for account in thing.accounts:
            account.bytes += size - thing.size
        thing.size = size
        self.unmeasured.discard(name)

    def size(self, name: str) -> int:
        return self._things[name].size

    def accounts_of(self, name: str) -> set[Account]:
        return set(self._things[name].accounts) if name in self._things else set()

    def reach(self, names: Iterable[str], seen: set[str]) -> list[str]:
        """Returns these names and all that they need, but for those in `seen`, and adds to that."""
        found, pending = [], list(names)
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                found.append(name)
                thing = self._things.get(name)
                pending += thing.needs if thing else self._needs_of(name)
        return found
