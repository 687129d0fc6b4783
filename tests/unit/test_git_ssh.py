import random
import shlex

import pytest

from sandroom import ForbiddenError, InvalidRequestError, Network, Secret
from sandroom.api.tenants import TenantPolicy
from sandroom.network.git_ssh import parse_command
from sandroom.network.http1 import Request
from sandroom.network.policy import Refusal

FETCH, PUSH = "git-upload-pack 'acme/app.git'", "git-receive-pack '/acme/app.git'"


def parse(*words):
    target = "".join(f"/{word.encode().hex()}" for word in words)
    return parse_command(Request("SSH", target, [], {}, 0, False))


@pytest.mark.parametrize(
    ("rule", "words", "is_allowed"),
    [
        ("ssh://example.com", ["git@example.com", FETCH], True),
        ("SSH://Example.com.", ["-o", "SendEnv=GIT_PROTOCOL", "EXAMPLE.com", PUSH], True),
        ("ssh://example.com", ["git@example.org", FETCH], False),
        ("ssh://example.com", ["-p", "2222", "example.com", FETCH], False),
        ("ssh://example.com:2222", ["-p", "2222", "example.com", FETCH], True),
        ("ssh://[fd00::5]", ["-6", "git@fd00::5", FETCH], True),
        ("ssh://git@example.com", ["root@example.com", FETCH], False),
        ("ssh://git@example.com/acme/app.git", ["git@example.com", PUSH], True),
        ("ssh://example.com/acme/*", ["example.com", FETCH], True),
        ("ssh://example.com/other/*", ["example.com", FETCH], False),
        ("GET ssh://example.com", ["example.com", FETCH], True),
        ("GET ssh://example.com", ["example.com", PUSH], False),
        ("  GET  ssh://example.com ", ["example.com", PUSH], False),
        ("  ssh://example.com ", ["example.com", PUSH], True),
        ("GET ssh://example.com", ["example.com", "git-lfs-transfer a/b download"], True),
        ("GET ssh://example.com", ["example.com", "git-lfs-transfer a/b upload"], False),
        ("example.com:22", ["example.com", FETCH], False),
        ("*:*", ["example.com", FETCH], False),
    ],
)
def test_a_rule_lends_the_login_for_what_it_names(rule, words, is_allowed):
    command = parse(*words)
    assert command.is_allowed_by(Network([rule]).ssh_rules()) == is_allowed
    suggested = Network([command.rule]).ssh_rules()
    assert command.is_allowed_by(suggested)
    push = command._replace(service="git-receive-pack", operation=None)
    assert push.is_allowed_by(suggested) == (command.method == "POST")


@pytest.mark.parametrize(
    "words",
    [
        ["example.com"],
        ["example.com", "id"],
        ["example.com", f"{FETCH}; id"],
        ["example.com", FETCH, "id"],
        ["example.com", "git-upload-pack '--help'"],
        ["example.com", "git-upload-pack 'acme/../other'"],
        ["example.com", "git-lfs-authenticate acme/app.git download"],
        ["-o", "User=root", "example.com", FETCH],
        ["-A", "example.com", FETCH],
    ],
)
def test_nothing_but_one_git_command_is_run(words):
    with pytest.raises(Refusal, match="only to fetch and push"):
        parse(*words)


def test_whatever_is_accepted_reaches_a_shell_as_plain_words():
    rng, accepted = random.Random(1), 0
    for _ in range(4000):
        text = list(f"git@example.com\0{FETCH}")
        for _ in range(rng.randint(1, 3)):
            text.insert(rng.randrange(len(text) + 1), rng.choice("ab/. -'\"$`;%\\\n\0@:é"))
        try:
            command = parse(*"".join(text).split("\0"))
        except Refusal:
            continue
        accepted += 1
        *_, dashes, host, line = command.argv()
        assert dashes == "--" and shlex.split(line) == ["git-upload-pack", command.path]
        assert all(shlex.quote(word) == word for word in (host, command.user or "git"))
        assert "-" not in (host[0], command.path[0])
    assert accepted > 50


def test_an_ssh_rule_opens_no_port():
    assert Network(["ssh://example.com"]).rules() == []


@pytest.mark.parametrize(
    "rule", ["ssh://*", "ssh://*.example.com", "ssh://example.com:*", "PUT ssh://example.com"]
)
def test_an_ssh_rule_names_one_server(rule):
    with pytest.raises(InvalidRequestError, match="names one host"):
        Network([rule])


def test_mistaken_rules_are_explained():
    with pytest.raises(InvalidRequestError, match=r"write ssh://git@example.com/acme/app.git"):
        Network(["git@example.com:acme/app.git"])
    with pytest.raises(InvalidRequestError, match="plain user name") as refusal:
        Network(["ssh://git:plum@example.com"])
    assert "plum" not in str(refusal.value)
    with pytest.raises(InvalidRequestError, match="not HTTP"):
        Secret("value", ["ssh://example.com"])


def test_only_host_access_lends_the_servers_login():
    network = Network(["ssh://example.com"])
    with pytest.raises(ForbiddenError):
        TenantPolicy(allow=("*:*", "example.com:22")).check_network(network)
    with pytest.raises(InvalidRequestError, match="host_access"):
        TenantPolicy(allow=network.allow)
    TenantPolicy(host_access=True).check_network(network)


def test_extending_a_network_keeps_its_budgets():
    first = Network(["a.example"], registries=True, max_requests=5, max_bytes=9)
    both = first.extended(Network(["b.example", "a.example"], max_bytes=7))
    assert both == Network(["a.example", "b.example"], True, max_requests=5, max_bytes=7)
