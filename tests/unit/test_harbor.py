"""The decisions of the Harbor environment that need neither Harbor nor a room."""

import os
import random

import pytest
from support import must

from sandroom import ForbiddenError, Network
from sandroom.api.tenants import TenantPolicy
from sandroom.integrations.harbor_files import is_excluded, stays_inside
from sandroom.integrations.harbor_network import default_ceiling, for_allowlist

DEFAULT = default_ceiling(is_embedded=True)


@pytest.mark.parametrize(
    ("hosts", "ceiling", "allowed"),
    [
        (["a.example", "*.b.example"], ["*:*"], ["a.example:*", "*.b.example:*"]),
        (["a.example"], ["*"], ["a.example:80", "a.example:443"]),
        (["*.example"], ["GET https://a.example/v1/*", "b.test"], ["GET a.example:443/v1/*"]),
        (["10.0.0.5", "fd00::5"], ["10.0.0.5:22", "[fd00::5]:*"], ["10.0.0.5:22", "[fd00::5]:*"]),
        (["*.internal"], ["host.sandroom.internal:5432"], None),
        (["a.test"], ["*.example"], None),
        ([], ["*"], []),
    ],
)
def test_a_task_gets_what_both_it_and_its_caller_allow(hosts, ceiling, allowed):
    ceiling = Network(ceiling, registries=True, max_requests=7)
    if allowed is None:
        with pytest.raises(ForbiddenError, match="does not allow"):
            for_allowlist(hosts, ceiling)
    else:
        assert for_allowlist(hosts, ceiling) == Network(allowed, max_requests=7)


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "10.0.0.5", "169.254.169.254", "::1", "host.sandroom.internal"]
)
def test_a_task_cannot_name_an_address_or_the_host(host):
    with pytest.raises(ForbiddenError, match="does not allow"):
        for_allowlist([host], DEFAULT)


@pytest.mark.parametrize("host", ["0x7f.1", "2130706433", "127.1"])
def test_nor_an_address_in_another_spelling(host):
    with pytest.raises(ValueError, match="Bad network rule"):
        for_allowlist([host], DEFAULT)


def test_the_default_lends_no_login():
    assert DEFAULT.registries == default_ceiling(is_embedded=False).registries == "anonymous"


def test_a_new_tenant_may_ask_for_the_default():
    TenantPolicy().check_network(default_ceiling(is_embedded=False))


def test_no_chain_of_kept_symlinks_leads_out(tmp_path):
    chance, kept = random.Random(1), 0
    for number in range(150):
        (root := tmp_path / str(number) / "root").joinpath("a/b").mkdir(parents=True)
        names = [f"{folder}{link}" for folder in ("", "a/", "a/b/") for link in "xy"]
        for name in names:
            target = "/".join(chance.choices(["..", "..", ".", "a", "b", "x", "y"], k=3))
            if stays_inside(name, target):
                (root / name).symlink_to(target)
                kept += 1
        for name in names:
            if (root / name).exists():
                assert (root / name).resolve().is_relative_to(root)
    assert kept > 100 and not stays_inside("a/x", "/etc")


def test_exclusions_agree_with_tar(tmp_path):
    for name in ("a/b/c.txt", "a/c.log", "b/a/d", "ab"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    names = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    for pattern in ("a", "./a", "b/a", "*.txt", "a/*", "a*", "c.*", "a/", "*/d", "[ab]/c*"):
        packed = must("tar", "cvf", os.devnull, f"--exclude={pattern}", "-C", tmp_path, ".")
        expected = {line[2:].rstrip("/") for line in packed.split()} - {""}
        assert {name for name in names if not is_excluded(name, [pattern])} == expected, pattern
