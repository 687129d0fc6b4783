"""Policy files, as people save them and get them wrong."""

import math

import pytest
from support import PROJECT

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
        (b"[network]\nallow = 'example.com'", "'allow' in .network. must be an array"),
        (b"[network]\nregistries = 'no'", "'registries' in .network. must be a boolean"),
        (b"[network]\nallow = ['exa mple']", "Bad network rule"),
        (b"[secrets.A]\nhosts = ['a.example']\nvalue = 'x'", "Unknown key 'value'"),
        (b"[functions.f]\ncall = 'no_such:thing'", "cannot be imported"),
        (b"version = 2", "version"),
        (b"version = '1'", "'version' in the policy must be the integer 1, not the string '1'"),
        (b"[env]\nPORT = 80", "'env.PORT' in the policy must be a string, not the integer 80"),
        (b"expose = [0]", "'expose' .* an integer from 1 to 65535"),
        (b"[mounts]\nsource = 'a'", "'mounts' .* an array in which each item is a table"),
        (b"[[mounts]]\nsource = 'a'", "'target' is missing in ..mounts.."),
        (b"[secrets]\nA = 'x'", "'secrets.A' .* a table"),
        (b"[functions.f]\ncall = 'math:pi'", 'functions."f".: .* must be callable'),
        (b"preload = ['a b']", "'preload'"),
        (b"hide = '.env'", "'hide' .* an array"),
        (b"clock = [1]", "'clock'"),
        (b"[limits", "not valid TOML"),
        (b"a = " + b"[" * 50_000, "not valid TOML"),
        (b"#" * (2 << 20), "1 MiB"),
        ("wall = 'container'".encode("utf-16"), "UTF-8"),
    ],
    ids=range(24),
)
def test_mistakes_are_named(tmp_path, content, words):
    (tmp_path / "policy.toml").write_bytes(content)
    with pytest.raises(sandroom.InvalidRequestError, match=words):
        Policy.load(tmp_path / "policy.toml")


KEYS = [line for line in SAMPLE.splitlines() if " = " in line]


@pytest.mark.parametrize("wrong", ["{ a = [1] }", "[[1]]", "1979-05-27"])
def test_every_key_of_a_wrong_type_is_named(tmp_path, monkeypatch, wrong):
    monkeypatch.setenv("HOST_TOKEN", "real-value")
    for line in KEYS:
        key = line.partition(" = ")[0]
        (tmp_path / "policy.toml").write_text(SAMPLE.replace(f"\n{line}\n", f"\n{key} = {wrong}\n"))
        with pytest.raises(sandroom.InvalidRequestError, match=rf"{key}\b.* (must|cannot) be "):
            Policy.load(tmp_path / "policy.toml")
