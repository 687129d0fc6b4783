"""Reads proxies, npm's files and Docker's, and decides which redirects are followed."""

import json
from ipaddress import ip_address
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandroom.api.rules import parse_rule
from sandroom.images import docker_daemon
from sandroom.network import apt_client, http1, npmrc
from sandroom.network.client_settings import ClientSettings, RegistryHost
from sandroom.network.policy import Destination, Policy, Refusal
from sandroom.network.proxy_settings import Proxies, Proxy, ProxyError, is_excluded
from sandroom.network.redirects import RedirectPolicy, location_of, may_follow
from sandroom.network.requests import Origin, Outbound
from sandroom.network.secrets import Masker

TRICKY = "a0é:@/#?%;=[]'\"\\ \n"


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.parametrize(
    ("no_proxy", "excluded", "others"),
    [
        ("*", "a.example 10.0.0.1", ""),
        ("*,b.example,*.example", "b.example", "a.example"),
        ("A.Example", "a.example x.a.example a.example.", "xa.example example"),
        (" .a.example. , b c", "a.example x.a.example b c", "a.example.org"),
        ("10.0.0.0/8,fd00::/8,::1,[::2]", "10.1.2.3 fd00::5 ::1 ::2", "11.0.0.1 10.example ::3"),
        ("0.0.1,10.0.0.0/99,.", "", "10.0.0.1 a.example"),
        ("a.example:443,b.example:80,[::1]:443", "a.example ::1", "b.example"),
    ],
)
def test_no_proxy(no_proxy, excluded, others):
    hosts = f"{excluded} {others}".split()
    assert [host for host in hosts if is_excluded(no_proxy, host, 443)] == excluded.split()


def test_lower_case_wins_and_all_proxy_comes_last(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks://all")
    monkeypatch.setenv("HTTPS_PROXY", "upper")
    monkeypatch.setenv("https_proxy", "bot:a/b#c@d@lower:3128/")
    proxies = Proxies.from_environment()
    assert proxies.proxy_for("a", 80, tls=False) == Proxy("socks5h", "all", 1080)
    assert proxies.proxy_for("a", 443, tls=True) == Proxy("http", "lower", 3128, "bot", "a/b#c@d")


@pytest.mark.parametrize("url", ["ftp://bot:CANARY@a", "http://bot:CANARY@", "bot:CANARY@a:b"])
def test_a_bad_proxy_is_not_quoted(url):
    with pytest.raises(ProxyError) as error:
        Proxy.parse(url)
    assert "CANARY" not in str(error.value) and not error.value.__context__


@settings(max_examples=50)
@given(st.text(TRICKY, min_size=1), st.text(TRICKY), st.sampled_from(["a.example", "::1"]))
def test_any_login_survives_a_url(user, password, host):
    proxy = Proxy("socks5h", host, 9, user, password)
    assert Proxy.parse(proxy.url) == proxy and repr(proxy) == repr(Proxy("socks5h", host, 9))


@settings(max_examples=50)
@given(st.text(TRICKY), st.text(TRICKY))
def test_npmrc_reads_any_quoted_value(value, rest):
    assert npmrc.parse(f"//a/:_x = {json.dumps(value)}\r\n;{rest}")["//a/:_x"] == value


def test_npmrc(monkeypatch):
    monkeypatch.setenv("OWN", "v")
    text = "a=${OWN}${UNSET?}${UNSET} ; note\n#b=1\nca[]='x'\nca[]=y\\#z\nt=ab==\n[s]\nc=1"
    assert npmrc.parse(text) == {"a": "v${UNSET}", "ca": ["x", "y#z"], "t": "ab=="}


def test_apts_proxy_for_one_host_wins(monkeypatch):
    monkeypatch.setenv("no_proxy", "own.example,near.example")
    options = {"http::proxy": "http://usual", "http::proxy::direct.example": "DIRECT"}
    options["http::proxy::own.example"] = "socks5h://own"

    def used(host, tls):
        proxy = apt_client._proxies(options, host).proxy_for(host, 1, tls=tls)
        return proxy and proxy.host

    for tls in (False, True):
        hosts = ("a.example", "direct.example", "own.example", "near.example")
        assert [used(host, tls) for host in hosts] == ["usual", None, "own", None]


def test_a_host_that_two_tools_share_is_verified_if_either_does():
    strict = RegistryHost("a", 443, True, has_client=True)
    lax = RegistryHost("a", 443, True, True, ClientSettings(unverified=frozenset("a")), True)
    assert lax.shared_with(strict).is_verified and strict.shared_with(lax).is_verified
    assert not RegistryHost("a", 443, True).shared_with(lax).is_verified


@pytest.mark.parametrize(
    ("path", "location", "is_followed"),
    [
        ("/files/a.whl", "https://files.cdn.test/files/a.whl?signature=1", True),
        ("/@scope%2fa/-/a.tgz", "//cdn.test:9000/blob", True),
        ("/files/a.whl", "/other/a.whl", False),
        ("/files/a.whl", "http://cdn.test/a.whl", False),
        ("/files/a.whl", "ftp://cdn.test/a.whl", False),
        ("/files/a.whl", "https://bot:word@cdn.test/a.whl", False),
        ("/files/a.whl", "https://host.sandroom.internal:9/a.whl", False),
        ("/files/a.whl", f"https://cdn.test/?key={quote('the login')}", False),
        ("/files/a.whl", "https://cdn.test/a.test/b/@v/list", False),
        ("/get?file=a", "https://cdn.test/a", False),
        ("/simple/a/", "https://cdn.test/simple/a/", False),
        ("/to/CDN%252etest", "https://x.cdn.test/", False),
        ("/to/11.0.0.1", "https://11.0.0.1/", False),
        ("/%2f/a", "https://cdn.test/", False),
        ("/files/%2e%2e/a", "https://cdn.test/a", False),
    ],
)
def test_which_redirects_are_followed(path, location, is_followed):
    asked = Outbound(Origin(Destination("index.test", 443), True), path, [])
    response = http1.Response(302, b"", [(b"Location", location.encode())], 0, True)
    target = location_of(response, asked)
    assert bool(target and may_follow(asked, target, Masker([b"the login"]))) == is_followed


def test_a_redirect_leads_no_further_inwards_than_its_registry_lies():
    never = ["169.254.169.254", "100.100.100.200", "fd00:ec2::254", "168.63.129.16", "0.0.0.0"]
    never += ["::ffff:169.254.169.254", "fe80::1"]
    addresses = ["11.0.0.1", "10.0.0.2", "10.0.0.1", "fd12::1", "127.0.0.1", "10.9.9.9", *never]

    def reached(**where):
        policy = RedirectPolicy(Policy([parse_rule("10.0.0.2")]), **where)
        for address in addresses:
            try:
                to = Destination("cdn.test", 443)
                policy.check_address(to, ip_address(address), ip_address("10.9.9.9").__eq__)
                yield address
            except Refusal:
                pass

    assert list(reached(is_private=False, is_local=False)) == addresses[:2]
    assert list(reached(is_private=True, is_local=False)) == addresses[:4]
    assert list(reached(is_private=False, is_local=True)) == addresses[:6]


def test_a_public_registry_does_not_vouch_for_a_name_that_only_the_proxy_resolves():
    room = Policy([parse_rule("named.test")])
    policy = RedirectPolicy(room, is_private=False, is_local=False)
    assert policy.vouches_for(Destination("named.test", 80))
    assert not policy.vouches_for(Destination("cdn.test", 80))


def test_dockers_daemon_json(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(docker_daemon, "SYSTEM_FOLDER", tmp_path)
    mirrors = ["https://a.test/", "http://bot:word@near", "https://[::1]:5/hub", "nonsense"]
    stated = {"registry-mirrors": mirrors, "insecure-registries": ["b.test:5000", "10.0.0.0/8"]}
    (tmp_path / "daemon.json").write_text(json.dumps(stated | {"debug": True}))
    config = docker_daemon.read_daemon_config()
    assert config.mirrors == "a.test/,near:80,[::1]:5/hub" and len(config.insecure_ranges) == 1
    hosts = [("near", 80), ("b.test", 5000), ("b.test", 443), ("a.test", 443)]
    assert [each for each in hosts if config.names_as_insecure(Destination(*each))] == hosts[:2]
    (tmp_path / "daemon.json").write_text("{")
    assert not docker_daemon.read_daemon_config().mirrors and "malformed" in caplog.text
