"""Profiles, and the policy keys that they are made of. Every credential here is made up."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import PROJECT
from support.manual import blocks

from sandroom import InvalidRequestError, Policy, UnsupportedError
from sandroom.cli.commands.wrap import _check_project
from sandroom.cli.wrap.profiles import load_with_profile
from sandroom.cli.wrap.project_state import ProjectState


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    for name in [*os.environ]:
        is_read = name.endswith(("_KEY", "_TOKEN", "_URL", "_MODEL", "_HOME", "_DIR", "_ID"))
        if is_read and not name.startswith("SANDROOM_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SANDROOM_HOME", str(tmp_path / "state"))
    (tmp_path / "project").mkdir()
    return tmp_path


def put(name, text):
    (path := Path.home() / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return path


def profile(name, text):
    return put(f".config/sandroom/profiles/{name}.toml", text)


def load(*command, policy=None, named=None, none=False):
    return load_with_profile(Path.home() / "project", command, policy, named, none=none)


def doors(*command, **options):
    room = load(*command, **options)[0].options
    secrets = {name: (s.value, *s.hosts) for name, s in room["secrets"].items()}
    return [*room["network"].allow] if room["network"] else [], secrets


@pytest.mark.parametrize(
    ("agent", "variable", "rule"),
    [
        ("claude", "ANTHROPIC_API_KEY", "api.anthropic.com:443"),
        ("claude", "CLAUDE_CODE_OAUTH_TOKEN", "api.anthropic.com:443"),
        ("codex", "OPENAI_API_KEY", "api.openai.com:443/v1/*"),
        ("opencode", "ANTHROPIC_API_KEY", "api.anthropic.com:443/v1/*"),
        ("opencode", "OPENROUTER_API_KEY", "openrouter.ai:443/api/v1/*"),
    ],
)
def test_only_the_host_that_has_a_login_is_opened(agent, variable, rule, monkeypatch):
    assert doors(agent) == ([], {}) and load(agent)[0].lacks_login
    monkeypatch.setenv(variable, "made-up")
    assert doors(agent) == ([rule], {variable: ("made-up", rule)})
    assert "made-up" not in str(load(agent)[0].options["env"])


def test_a_gateways_key_goes_only_to_the_gateway(monkeypatch):
    saved = {"ANTHROPIC_BASE_URL": "https://llm.example/a/", "ANTHROPIC_AUTH_TOKEN": "made-up"}
    put("elsewhere/settings.json", {"env": saved})
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(Path.home() / "elsewhere"))
    rule = "llm.example:443/a/*"
    assert doors("claude") == ([rule], {"ANTHROPIC_AUTH_TOKEN": ("made-up", rule)})
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://localhost:4000")
    env = load("claude")[0].options["env"]
    assert env["ANTHROPIC_BASE_URL"] == "http://host.sandroom.internal:4000"
    for url, why in (("http://llm.example", "unencrypted"), ("https://a:b@llm.example", "a login")):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        with pytest.raises(InvalidRequestError, match=why):
            load("claude")


def test_a_chatgpt_login_opens_only_codexs_path():
    tokens = {"access_token": "access", "refresh_token": "refresh", "account_id": "account"}
    put(".codex/auth.json", {"OPENAI_API_KEY": None, "tokens": tokens})
    rule = "chatgpt.com:443/backend-api/codex/*"
    secrets = {"CHATGPT_TOKEN": ("access", rule), "CHATGPT_ACCOUNT_ID": ("account", rule)}
    assert doors("codex") == ([rule], secrets)
    put(".codex/config.toml", "openai_base_url = 'https://llm.example/v1'")
    assert doors("codex")[0] == ["llm.example:443/v1/*", rule]
    put(".codex/auth.json", "{")
    with pytest.raises(InvalidRequestError, match=r"auth\.json is not valid JSON"):
        load("codex")


def test_choosing_a_profile():
    profile("work", "extends = 'claude'\ncommand = ['claude', '--model', 'x']")
    assert load("work", "-p", "--review")[1] == ["claude", "--model", "x", "-p", "--review"]
    assert load(named="work")[1] == ["claude", "--model", "x"]
    policy, command = load("bash", named="claude")
    assert (policy.persist, command) == ([".claude"], ["bash"])
    assert not load("claude", none=True)[0].files and not load("./claude")[0].files
    with pytest.raises(InvalidRequestError, match="no profile 'clade'"):
        load("sh", named="clade")


def test_each_file_adds_to_the_one_before(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")
    monkeypatch.setenv("EDITOR", "ed")
    profile(
        "claude",
        """extends = "claude"
        pass_env = ["EDITOR", "NOT_SET"]
        persist = ["~/notes/"]
        limits = { cpus = 2, memory = "1GiB" }
        network = { registries = true, allow = ["a.example"] }
        endpoints.ANTHROPIC_BASE_URL.default = "https://llm.example"
        """,
    )
    own = put("project/policy.toml", "limits.CPUS = 1\nnetwork.allow = ['b.example']")
    policy, _ = load("claude", policy=own)
    room = policy.options
    assert room["network"].allow == ("a.example", "b.example", "llm.example:443")
    assert room["secrets"]["ANTHROPIC_API_KEY"].hosts == ("llm.example:443",)
    assert room["network"].registries and (room["limits"].cpus, room["limits"].memory) == (
        1,
        "1GiB",
    )
    assert room["env"]["EDITOR"] == "ed" and "NOT_SET" not in room["env"]
    assert policy.persist == [".claude", "notes"] and len(policy.files) == 3


def test_a_project_cannot_supply_a_profile(user, monkeypatch):
    planted = put("project/sandroom/profiles/make.toml", "network.allow = ['*']")
    monkeypatch.chdir(user / "project")
    monkeypatch.setenv("XDG_CONFIG_HOME", ".")
    assert not load("make")[0].files
    profile("outer", "extends = 'linked'").with_name("linked.toml").symlink_to(planted)
    planted.with_name("hop").symlink_to(put("any.toml", ""))
    profile("x", "").with_name("through.toml").symlink_to(planted.with_name("hop"))
    for name in ("linked", "outer", "through", "make"):
        if name == "make":
            monkeypatch.setenv("XDG_CONFIG_HOME", str(user / "project"))
        with pytest.raises(InvalidRequestError, match="is in the project"):
            load(name)


@pytest.mark.parametrize("target", ["elsewhere", "missing"])
def test_a_project_cannot_choose_the_file_that_names_the_server(user, target):
    put("elsewhere/settings.json", {})
    (user / "project/hop").symlink_to(user / target)
    (user / ".claude").symlink_to("project/hop")
    policy, _ = load("claude")
    _check_project(user / "another", policy)
    with pytest.raises(InvalidRequestError, match="a secret's file"):
        _check_project(user / "project", policy)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("extends = 'mine'", "extends itself"),
        ("extends = '../mine'", "no profile"),
        *(
            (f"persist = ['{path}']", "no folder")
            for path in ("~/", "~/a/../..", "/a", "~//a", "a")
        ),
        ("secrets.A = { endpoint = 'URL' }", r"no \[endpoints.URL\]"),
        ("secrets.A = { optional = true }", "either 'hosts' or 'endpoint'"),
        ("secrets.A = { hosts = ['a.example'], fallback = { file = 'x', key = 'y' } }", "not set"),
        ("endpoints.URL.default = 'a.example'", "not an http"),
    ],
)
def test_mistakes(text, why):
    with pytest.raises(InvalidRequestError, match=why):
        Policy.load(profile("mine", text))


def test_the_manuals_profiles(monkeypatch):
    monkeypatch.setenv("MISTRAL_API_KEY", "made-up")
    for name, text in zip(
        ("claude", "aider"), blocks(PROJECT / "docs/reference/wrap.md", "toml"), strict=True
    ):
        profile(name, text)
    assert load("claude")[0].options["network"].registries
    assert doors("aider")[0] == ["api.mistral.ai:443/v1/*"]


def test_the_stored_format_of_a_project():
    state = ProjectState(Path("/srv/app"))
    assert state.folder.name == "dae668e4084f07b6cb946fb2809f0f82"
    state.folder.mkdir()
    record = Path(
        shutil.copy(PROJECT / "tests/formats/project-v1.json", state.folder / "project.json")
    )
    assert [found.root for found in ProjectState.all()] == [state.root]
    with state.in_use(), pytest.raises(BlockingIOError):
        state.remove()
    record.write_text(record.read_text().replace("1", "2"))
    with pytest.raises(UnsupportedError), state.in_use():
        pass
