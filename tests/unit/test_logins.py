"""Reading Docker's login file, and running its credential helpers."""

import base64
import json
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import eventually

from sandroom.api.operations.images import Login
from sandroom.sdk.image import logins
from sandroom.sdk.image.logins import LoginError, find_login

LOGIN = Login("bot", "made:up")
ENTRY = {"auth": base64.b64encode(b"bot:made:up").decode()}
HUB, HUB_KEY = "registry-1.docker.io", "https://index.docker.io/v1/"
ECHO_KEY = """[ "$1" = get ] && printf '{"Username": "%s", "Secret": "%s"}' "${0##*-}" "$(cat)" """


@pytest.fixture
def docker(tmp_path, monkeypatch):
    """Writes a login file, and helpers with these shell scripts."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.delenv("SANDROOM_REGISTRY", raising=False)

    def write(file, **helpers):
        (tmp_path / "config.json").write_text(file if isinstance(file, str) else json.dumps(file))
        for name, script in helpers.items():
            (program := tmp_path / f"docker-credential-{name}").write_text(f"#!/bin/sh\n{script}")
            program.chmod(0o755)

    return write


def login_of(registry):
    return find_login(f"{registry}/app", f"{registry}/app:latest")


@pytest.mark.parametrize(
    ("key", "registry", "is_found"),
    [
        ("a.test", "a.test", True),
        ("https://A.test/v2/", "a.test", True),
        ("http://a.test:5000", "a.test:5000", True),
        (HUB_KEY, HUB, True),
        ("index.docker.io", HUB, True),
        ("docker.io", HUB, True),
        (HUB, HUB, True),
        ("a.test", "a.test:5000", False),
        ("a.test:5000", "a.test", False),
        ("a.test", "b.a.test", False),
        ("a.test", "a.test.b.test", False),
        ("https://b.test/a.test", "a.test", False),
        (HUB_KEY, "mirror.docker.io", False),
        ("a.test", "registry-1.a.test", False),
    ],
)
def test_a_login_is_only_for_its_own_registry(docker, key, registry, is_found):
    docker({"auths": {key: ENTRY}})
    assert login_of(registry) == (LOGIN if is_found else None)


@pytest.mark.parametrize(
    ("entry", "login"),
    [
        ({"username": "bot", "password": "made:up", "email": "a@b.test"}, LOGIN),
        ({"auth": "Ym90Og==", "identitytoken": "made-up"}, Login("bot", "", "made-up")),
        ({}, None),
        (None, None),
    ],
)
def test_the_forms_of_an_entry(docker, entry, login):
    docker({"auths": {"https://a.test": ENTRY, "a.test": entry}, "HttpHeaders": {}})
    assert login_of("a.test") == login


def test_the_file_is_in_the_home_folder_unless_another_is_named(docker, tmp_path, monkeypatch):
    (tmp_path / ".docker").mkdir()
    (tmp_path / ".docker/config.json").write_text(json.dumps({"auths": {"a.test": ENTRY}}))
    assert login_of("a.test") is None
    docker("\n")
    assert login_of("a.test") is None
    monkeypatch.delenv("DOCKER_CONFIG")
    assert login_of("a.test") == LOGIN


def test_a_server_cannot_choose_whose_login_it_gets(docker, monkeypatch):
    docker({"auths": {"a.test": ENTRY, HUB_KEY: ENTRY}})
    for registry in ("a.test", "registry-1.a.test"):
        assert find_login("app", f"{registry}/library/app:1") is None
    for registry in ("a.test", HUB):
        assert find_login("b.test/app", f"{registry}/app:1") is None
    for name in ("app", "docker.io/app"):
        assert find_login(name, f"{HUB}/library/app:1") == LOGIN
    monkeypatch.setenv("SANDROOM_REGISTRY", "a.test/mirror")
    assert find_login("app", "a.test/mirror/library/app:1") == LOGIN


def test_docker_hubs_login_is_not_a_token_that_is_kept_beside_it(docker):
    docker({"auths": {f"{HUB_KEY}access-token": {"password": "other"}, HUB_KEY: ENTRY}})
    assert login_of(HUB) == LOGIN


def test_which_helper_is_asked_and_for_which_key(docker):
    helpers = {"a.test": "own", "b.test": "", "c.test": "empty", "d.test": "token"}
    auths = {"b.test": ENTRY, "c.test": ENTRY, "https://e.test": {}}
    docker(
        {"credsStore": "default", "credHelpers": helpers, "auths": auths},
        own=ECHO_KEY,
        default=ECHO_KEY,
        empty="echo credentials not found in native keychain; exit 1",
        token="""echo '{"ServerURL": "d.test", "Username": "<token>", "Secret": "made-up"}'""",
    )
    assert login_of("a.test") == Login("own", "a.test")
    assert login_of("b.test") == login_of("c.test") == LOGIN
    assert login_of("d.test") == Login("", "", "made-up")
    assert login_of("e.test") == Login("default", "https://e.test")
    assert login_of("f.test") == Login("default", "f.test")
    assert login_of(HUB) == Login("default", HUB_KEY)


@pytest.mark.parametrize(
    ("file", "script", "words"),
    [
        ('{"auths": canary', "", "not JSON"),
        ({"auths": {"a.test": "canary"}}, "", "not JSON"),
        ({"auths": {"a.test": {"auth": "canary"}}}, "", "a.test in .* base64"),
        ({"credsStore": "made-up-absent"}, "", "made-up-absent is not on PATH"),
        ({"credsStore": "../test"}, "", "not the name"),
        ({"credsStore": "test"}, "echo canary; echo canary >&2; exit 3", "exit code 3"),
        ({"credsStore": "test"}, "echo canary", "not a login"),
    ],
)
def test_an_error_names_its_cause_and_quotes_nothing(docker, file, script, words):
    docker(file, test=script)
    with pytest.raises(LoginError, match=words) as raised:
        login_of("a.test")
    assert "canary" not in f"{raised.value.message} {raised.value.hint}"


def test_a_helper_that_hangs_is_ended(docker, monkeypatch):
    monkeypatch.setattr(logins, "HELPER_TIMEOUT", 0.1)
    docker({"credsStore": "test"}, test="exec sleep 600")
    with pytest.raises(LoginError, match="gave no answer"):
        login_of("a.test")


def test_pulls_that_ask_at_once_share_one_run(docker, tmp_path, monkeypatch):
    waiting = []

    class Counted(Future):
        def result(self, timeout=None):
            waiting.append(threading.current_thread())
            return super().result(timeout)

    monkeypatch.setattr(logins, "Future", Counted)
    os.mkfifo(gate := tmp_path / "gate")
    docker({"credsStore": "test"}, test=f"echo >> {tmp_path}/runs; cat {gate}; {ECHO_KEY}")
    with ThreadPoolExecutor(4) as workers:
        found = workers.map(login_of, ["a.test"] * 4)
        eventually(lambda: len(waiting) == 3)
        gate.write_text("")
        assert set(found) == {Login("test", "a.test")}
    assert (tmp_path / "runs").read_text() == "\n"


@settings(
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.text().filter(lambda name: ":" not in name), st.text(min_size=1), st.text())
def test_any_login_is_read_back_and_any_text_is_read_or_refused(docker, name, password, junk):
    password = password.replace("\0", "0")
    auth = base64.b64encode(f"{name}:{password}".encode()).decode()
    docker({"auths": {"a.test": {"auth": auth}, "b.test": {"auth": junk}}})
    assert login_of("a.test") == Login(name, password)
    try:
        assert isinstance(login_of("b.test"), Login | None)
    except LoginError as error:
        assert "base64" in error.message
