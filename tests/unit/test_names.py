"""The addresses of a room's names, its denials, and how a dialler picks among real addresses."""

import asyncio
import base64
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from sandroom.api.audit import RecentDenials
from sandroom.api.images import Contents
from sandroom.api.results import Denial
from sandroom.api.rules import MAX_NAMES, parse_rule
from sandroom.api.specs import Network
from sandroom.network import java_trust, names
from sandroom.network.dialer import Dialer
from sandroom.network.egress import Egress
from sandroom.network.names import AddressTable
from sandroom.network.policy import Destination, Policy, Refusal
from sandroom.network.proxy_settings import Proxies
from sandroom.network.trust import TrustStore
from sandroom.storage import archives
from sandroom.storage.catalog import SnapshotRecord


def test_a_flood_of_names_neither_fills_the_table_nor_moves_an_address():
    table = AddressTable()
    early = table.address_of("early.example")
    flood = [table.address_of(f"{n}.example") for n in range(MAX_NAMES - 10)]
    table.pin(["late.example"])
    late = table.address_of("late.example")
    flood += [table.address_of(f"{n}.example") for n in range(len(flood), MAX_NAMES + 9000)]
    assert len(table.names) <= MAX_NAMES
    assert (table.names[early], table.names[late]) == ("early.example", "late.example")
    assert table.names[flood[-1]] == f"{len(flood) - 1}.example"
    dropped = MAX_NAMES - 20
    assert flood[dropped] not in table.names
    assert table.address_of(f"{dropped}.example") == flood[dropped]


def test_the_table_that_a_snapshot_gets_has_no_rule_that_the_room_never_used():
    egress = Egress(None, None, None)
    egress.set_network(Network(["used.example"]), [parse_rule("private-mirror.example")])
    egress.addresses.address_of("used.example")
    assert list(egress.addresses.names.values()) == ["used.example"]
    from_before_a_crash = AddressTable().address_of("private-mirror.example")
    assert egress.addresses.name_at(from_before_a_crash) == "private-mirror.example"


def test_a_snapshot_with_a_full_table_of_long_names_can_be_imported():
    table = AddressTable()
    for number in range(MAX_NAMES):
        table.address_of(str(number).rjust(253, "x"))
    record = SnapshotRecord(
        name="s", room="r", wall="container", contents=Contents(), addresses=table.names
    )
    assert len(record.encoded()) < archives._MAX_RECORD * 0.6  # the rest is for its other fields


def test_names_that_collide_keep_their_addresses_in_a_copy(monkeypatch):
    monkeypatch.setattr(names, "_SIZE", 64)
    first, second = AddressTable(), AddressTable()
    given = {name: first.address_of(name) for name in "abcdefghijklmnopqrst"}
    assert len(set(given.values())) == len(given)
    for name in reversed(given):
        second.address_of(name)
    assert second.names != first.names
    second.adopt(first.names | {int(ip_address("10.0.0.1")): "not.an.address.of.ours"})
    assert all(second.names[address] == name for name, address in given.items())
    assert all(map(names.stands_for_a_name, second.names))


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("db.example.com", None),
        ("a.b.example.org", None),
        ("example.org", "example.org"),
        ("notexample.org", "notexample.org"),
        ("x.db.example.com", "x.db.example.com"),
        ("host.sandroom.internal", "host.sandroom.internal:PORT"),
    ],
)
def test_a_name_resolves_only_if_some_port_of_it_is_allowed(name, missing):
    policy = Policy([*map(parse_rule, ["db.example.com:5432", "*.example.org", "*.internal"])])
    if not missing:
        return policy.decide_name(name)
    with pytest.raises(Refusal) as refused:
        policy.decide_name(name)
    assert refused.value.rule == missing


def test_denials_are_distinct_bounded_and_from_after_the_start():
    recent = RecentDenials()
    recent.add(Denial("before", ""))
    start = recent.count
    assert recent.since(start) == []
    for target in ["once", *["often"] * 1000]:
        recent.add(Denial(target, ""))
    assert [denial.target for denial in recent.since(start)] == ["once", "often"]
    for number in range(1000):
        recent.add(Denial(str(number), ""))
    assert len(recent.since(start)) == 20


def test_javas_store_keeps_its_entries_and_only_the_latest_authority():
    def pem(text):
        return b"-----BEGIN CERTIFICATE-----%b-----END CERTIFICATE-----" % base64.b64encode(text)

    first = java_trust.key_store(pem(b"first"), pem(b"one") + pem(b"two"))
    second = java_trust.key_store(pem(b"a second"), pem(b"not used"), first)
    assert second == java_trust.key_store(pem(b"a second"), pem(b"one") + pem(b"two"))
    assert not java_trust.is_a_distributions(second) and not java_trust.is_a_distributions(b"")
    packaged = first.replace(b"sandroom-", b"debian:ca")
    added = java_trust.key_store(pem(b"a second"), b"", packaged)
    assert java_trust.is_a_distributions(added) and int.from_bytes(added[8:12]) == 4
    assert packaged[12:-20] in added


class StandIn(Dialer):
    """Opens no socket. IPv6 addresses never answer, and 11.0.0.2 refuses."""

    def __init__(self, *addresses):
        super().__init__(TrustStore((), None))
        self._proxies, self.addresses = Proxies(), [*map(ip_address, addresses)]
        self.dialled, self.given_up = [], []

    async def resolve(self, host):
        return self.addresses

    def is_own(self, address):
        return False

    async def connect(self, address, port):
        self.dialled.append(str(address))
        if str(address) == "11.0.0.2":
            raise ConnectionRefusedError(111, "Connection refused")
        try:
            await asyncio.sleep(0 if address.version == 4 else 3600)
        except asyncio.CancelledError:
            self.given_up.append(str(address))
            raise
        return SimpleNamespace(address=str(address))

    def reach(self):
        policy, to = Policy([parse_rule("example.com")]), Destination("example.com", 443)
        return asyncio.run(self.open(policy, to, tls=False)).sock.address


def test_dead_addresses_are_raced_and_not_waited_for():
    dialer = StandIn("2a00::1", "2a00::2", "2a00::3", "11.0.0.1")
    assert dialer.reach() == "11.0.0.1"
    assert dialer.dialled[:2] == ["2a00::1", "11.0.0.1"] and "2a00::1" in dialer.given_up
    assert StandIn("11.0.0.2", "11.0.0.1").reach() == "11.0.0.1"
    with pytest.raises(Refusal, match="Connection refused"):
        StandIn("11.0.0.2", "11.0.0.2").reach()


@pytest.mark.parametrize("made_up", ["64:ff9b::b00:1", "64:ff9b:1::a00:1", "fd00:64::b00:1"])
def test_a_dns64_answer_is_passed_over_and_never_dialled(made_up):
    dialer = StandIn(made_up, "11.0.0.1")
    assert dialer.reach() == "11.0.0.1" and dialer.dialled == ["11.0.0.1"]
    for answers in ([made_up], [made_up, "10.0.0.1"], ["fd00::5", "11.0.0.1"]):
        dialer = StandIn(*answers)
        with pytest.raises(Refusal, match="not a public address"):
            dialer.reach()
        assert not dialer.dialled
