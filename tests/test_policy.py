import math

import pytest
from support import PROJECT, cli

import sandroom
from sandroom import Function, Limits, Mount, Network, Policy, Secret

SAMPLE = (PROJECT / "tests/formats/policy-v1.toml").read_text()


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.replace("[limits]", "[Limits]")
        .replace("memory", "MEMORY")
        .replace("MiB", " mib")
        .encode(),
    ],
)
def test_format_1_however_it_was_saved(tmp_path, monkeypatch, saved):
    monkeypatch.setenv("HOST_TOKEN", "real-value")
    (tmp_path / "policy.toml").write_bytes(saved)
    policy = Policy.load(tmp_path / "policy.toml")
    assert policy.options.pop("limits").resolve() == Limits(memory=256 << 20, timeout=30).resolve()
    assert policy.expose == [8000]
    assert policy.options == {
        "wall": "container",
        "packages": ["pandas"],
        "preload": ["pandas"],
        "env": {"MODE": "test"},
        "network": Network(["api.example.com", "GET *.example.org:8443/v1/*"], True, 100, "1GiB"),
        "mounts": [Mount(tmp_path / "data", "/data", copy_on_write=True)],
        "secrets": {"TOKEN": Secret("real-value", ["api.example.com"])},
        "functions": {"maths.root": Function(math.sqrt, 5, 2)},
    }


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"[netwrok]", "Did you mean 'network'"),
        (b"[network]\nalow = []", "Did you mean 'allow'"),
        (b"[[mounts]]\nsource = 'a'\ntarget = '/a'\nwriteable = true", "Did you mean 'writable'"),
        (b"[limits]\ncpus = 1\nCPUS = 2", "twice"),
        (b"[network]\nallow = 'example.com'", "network.allow"),
        (b"[network]\nregistries = 'no'", "network.registries"),
        (b"[network]\nallow = ['exa mple']", "Bad network rule"),
        (b"[secrets.A]\nhosts = ['a.example']\nvalue = 'x'", "Unknown key 'value'"),
        (b"[functions.f]\ncall = 'no_such:thing'", "cannot be imported"),
        (b"version = 2", "version"),
        (b"[limits", "not valid TOML"),
        (b"a = " + b"[" * 50_000, "not valid TOML"),
        (b"#" * (2 << 20), "1 MiB"),
        ("wall = 'container'".encode("utf-16"), "UTF-8"),
    ],
    ids=range(14),
)
def test_mistakes_are_named(tmp_path, content, words):
    (tmp_path / "policy.toml").write_bytes(content)
    with pytest.raises(sandroom.InvalidRequestError, match=words):
        Policy.load(tmp_path / "policy.toml")


def test_flags_add_to_a_policy(tmp_path, servers):
    first, second = servers.start(), servers.start()
    (tmp_path / "key").write_text("real-value\r\n", encoding="utf-8-sig")
    (tmp_path / "p.toml").write_text(
        f"[limits]\ntimeout = 0.001\n[network]\nallow = ['{first.rule}']\n"
        f"[secrets.KEY]\nfile = 'key'\nhosts = ['{first.rule}']\n"
        "[functions.root]\ncall = 'math:sqrt'"
    )
    flags = ["--policy", tmp_path / "p.toml", "--timeout", "1m", "--allow", second.rule]
    done = cli(
        "exec", *flags, "sh", "-c", f'curl -s -H "X: $KEY" {first.url} {second.url}; host root 9'
    )
    assert done.stdout == "hellohello3.0\n" and first.requests[0].headers["X"] == "real-value"
