"""What a tenant's policy allows: network rules and limits."""

from hypothesis import given
from hypothesis import strategies as st
from support import HOST

from sandroom import Limits
from sandroom.api.rules import parse_rule
from sandroom.api.tenants import TenantPolicy, contains

HOSTS = ["*", "*.a.test", "*.b.a.test", "a.test", "b.a.test", "c.b.a.test", "ba.test", "10.0.0.1"]
RULES = st.tuples(
    st.sampled_from(["", "GET ", "GET,POST "]),
    st.sampled_from(HOSTS),
    st.sampled_from(["", ":443", ":8", ":*"]),
    st.sampled_from(["", "/*", "/a", "/a*", "/a/b", "/b/*"]),
).map(lambda parts: parse_rule("".join(parts)))


@given(st.lists(RULES, min_size=8, max_size=8))
def test_a_contained_rule_allows_nothing_more(rules):
    requests = [
        ((host, port), (method, path))
        for host in (*HOSTS[3:], HOST)
        for port in (8, 80, 443)
        for method in ("GET", "PUT")
        for path in ("/", "/a", "/a/b", "/a/../c", "/b/c")
    ]
    allowed = [
        {r for r in requests if rule.covers(*r[0]) and rule.permits(*r[1])} for rule in rules
    ]
    for outer, wide in zip(rules, allowed, strict=True):
        assert contains(outer, outer)
        for inner, narrow in zip(rules, allowed, strict=True):
            assert not contains(outer, inner) or narrow <= wide, (outer, inner)


def test_an_install_is_held_to_the_ceilings():
    policy = TenantPolicy(limits=Limits(memory="256MiB", cpus=1))
    wanted = {"memory": 4 << 30, "cpus": None, "processes": 8}
    assert policy.under_ceilings(wanted) == {"memory": 256 << 20, "cpus": 1, "processes": 8}
