"""The addresses and names that rooms get on private networks."""

from ipaddress import IPv4Address

import pytest

from sandroom import InvalidRequestError
from sandroom.rooms.private_networks import MAX_NETWORKS, Endpoint, plan_networks


def addresses(member):
    return [str(interface.address) for interface in member.interfaces]


def test_stated_subnets_and_addresses_go_first():
    members = plan_networks(
        {"ours": None, "theirs": "172.29.0.0/23"},
        {
            "both": [Endpoint("ours"), Endpoint("theirs")],
            "fixed": [Endpoint("theirs", address="172.29.0.2")],
            "none": [],
        },
    )
    assert {name: addresses(member) for name, member in members.items()} == {
        "both": ["172.29.2.2/24", "172.29.0.3/23"],
        "fixed": ["172.29.0.2/23"],
    }


def test_a_name_leads_to_a_room_on_a_shared_network_until_that_has_left():
    names = ["DB_1", "localhost", "8.8.8.8", "12", "a,b", "[::1]"]
    members = plan_networks(
        {"a": None, "b": None},
        {
            "web": [Endpoint("a", ["web"])],
            "db": [Endpoint("b", names)],
            "spare": [Endpoint("b", ["db_1"])],
        },
    )
    web, db = members["web"], members["db"]
    assert db.hosts == ["172.29.1.0/24", "db_1", "172.29.1.2", "172.29.1.3"]
    assert [web.find_peer(host) for host in ("db_1", "172.29.1.2", "::1")] == [None] * 3
    assert db.find_peer("172.29.1.200") == "172.29.1.200"
    found, ports = [db.find_peer("db_1")], db.interfaces[0].bridge.ports
    for address in ("172.29.1.2", "172.29.1.3"):
        ports[IPv4Address(address)] = []
        found.append(db.find_peer("db_1"))
    assert found == ["172.29.1.2", "172.29.1.3", ""]


@pytest.mark.parametrize(
    ("subnets", "asked", "message"),
    [
        ({"a": "10.0.0.1/24"}, [], "cannot be used"),
        ({"a": "fd00::/64"}, [], "cannot be used"),
        ({"a": "10.0.0.0/31"}, [], "cannot be used"),
        ({"a": "127.1.0.0/16"}, [], "is reserved"),
        ({"a": "198.18.0.0/15"}, [], "is reserved"),
        ({"a": "241.0.0.0/8"}, [], "is reserved"),
        ({"a": "10.0.0.0/8", "b": "10.5.0.0/24"}, [], "another network has"),
        (dict.fromkeys(map(str, range(MAX_NETWORKS + 1))), [], "is the most"),
        ({"a": "10.0.0.0/24"}, ["10.0.1.2"], "is not in the network a"),
        ({"a": "10.0.0.0/24"}, ["10.0.0.255"], "is not in the network a"),
        ({"a": "10.0.0.0/24"}, ["10.0.0.1"], "already in use"),
        ({"a": "10.0.0.0/24"}, ["10.0.0.9", "10.0.0.9"], "already in use"),
        ({"a": "10.0.0.0/24"}, ["nine"], "not an IPv4 address"),
        ({"a": "10.0.0.0/30"}, [None, None], "no address left"),
        ({"a": "10.0.0.0/16"}, [None] * 257, "257 interfaces"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(subnets, asked, message):
    rooms = {str(number): [Endpoint("a", address=each)] for number, each in enumerate(asked)}
    with pytest.raises(InvalidRequestError, match=message):
        plan_networks(subnets, rooms)


def test_names_must_fit_in_a_variable():
    aliases = [f"{'a' * 60}{number}" for number in range(64)]
    with pytest.raises(InvalidRequestError, match="more than 32 KiB"):
        plan_networks({"a": None}, dict.fromkeys("abcdefghi", (Endpoint("a", aliases),)))
