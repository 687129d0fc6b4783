"""The names of images, and the hosts from which a pull or a build may fetch."""

import socket

import httpcore2
import httpx2
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import HOST

import sandroom
from sandroom import ImageError
from sandroom.images import oci, pulling, rate_limits, references
from sandroom.network.registries import public_sources


def test_only_loopback_may_be_plain_and_only_loopback_may_lead_there():
    def allows(registry, url):
        try:
            pulling.check_route(httpx2.URL(f"https://{registry}"), httpx2.URL(url))
        except ImageError:
            return False
        return True

    assert allows("a.example", "https://b.example/") and allows("localhost:1", "http://[::1]:2/")
    for url in ("http://a.example/", "https://localhost/", "http://127.0.0.2/", "ftp://a.example/"):
        assert not allows("a.example", url)
    assert not allows("localhost:1", "http://b.example/")


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("python", "hub.example/library/python:latest"),
        ("team/tool:V1.0", "hub.example/team/tool:V1.0"),
        ("docker.io/python:3", "hub.example/library/python:3"),
        ("index.docker.io/team/tool", "hub.example/team/tool:latest"),
        ("registry-1.docker.io/python", "registry-1.docker.io/library/python:latest"),
        ("docker.io.example/python", "docker.io.example/python:latest"),
        ("localhost:5000", "hub.example/library/localhost:5000"),
        *((bad, None) for bad in ("Team/a", "a" * 256, "0" * 64, f"sha256:{'0' * 64}")),
        ("LOCALHOST/a", "localhost/a:latest"),
        ("[::1]:5000/a/b__c:1", "[::1]:5000/a/b__c:1"),
        (f"r.example/a:1@sha256:{'0' * 64}", f"r.example/a@sha256:{'0' * 64}"),
        *((bad, None) for bad in ("", "a/../b", "r.example/a?b", "https://r.example/a", "a:" * 99)),
        *((bad, None) for bad in ("me:word@r.example/a", "r.example:*/a", "a" * 500 + "!")),
    ],
)
def test_references(text, full):
    if full:
        assert str(references.full_reference(text, "hub.example")) == full
        return
    with pytest.raises(sandroom.InvalidRequestError) as raised:
        references.full_reference(text, "hub.example")
    assert "word" not in str(raised.value)


@pytest.mark.parametrize("default", ["", "docker.io", "https://index.docker.io/"])
def test_docker_hub_is_the_default(default):
    for name in ("python", "library/python", "docker.io/python", "index.docker.io/library/python"):
        full = references.full_reference(name, default)
        assert str(full) == "registry-1.docker.io/library/python:latest"


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=8).map("".join)


NAMES = made_of("docker.io/", "index.", "library/", "localhost", *"aaA/.:-_@1", "sha256:", "0" * 64)


@given(NAMES, st.sampled_from(["", "r.test/p"]))
def test_a_full_reference_and_each_spelling_lead_to_the_same_place(text, default):
    """A login is sent with the full reference, so that must not be read as another."""
    try:
        full = references.full_reference(text, default)
    except sandroom.InvalidRequestError:
        return
    assert references.full_reference(str(full), "other.test") == full
    for spelling in references.other_spellings(text):
        assert references.full_reference(spelling, default) == full


def test_only_docker_hub_has_mirrors():
    def mirrored(name, mirrors):
        return list(map(str, references.at_mirrors(references.full_reference(name, ""), mirrors)))

    both = ["a.test/library/redis:7", "b.test:5000/hub/library/redis:7"]
    assert mirrored("redis:7", "https://a.test/, b.test:5000/hub") == both
    assert mirrored("r.test/redis", "a.test") == mirrored("redis", "") == []
    for bad in ("mirror", "me:word@a.test"):
        with pytest.raises(sandroom.InvalidRequestError, match="REGISTRY_MIRRORS") as raised:
            mirrored("redis", bad)
        assert "word" not in str(raised.value)


def test_which_names_look_like_a_slip():
    own = ["redis", "r.test/team/tool", "Acme/tools:1"]
    for slip in ("acme/tools", "acme/tool:1", "acme/toolss", "amce/tools:1", "acne/tools:1"):
        assert references.probably_meant(slip, own) == "Acme/tools:1"
    pinned = f"acme/tool@sha256:{'0' * 64}"
    for name in ("redis:7", "team/tool", "acme/too", "acme/db", "docker.io/acme/tool", pinned):
        assert references.probably_meant(name, own) is None


def test_the_suite_cannot_look_docker_hub_up():
    with pytest.raises(pytest.fail.Exception, match="No test may"):
        # The flag keeps even a broken guard from asking a name server.
        socket.getaddrinfo(references.DOCKER_HUB, 443, flags=socket.AI_NUMERICHOST)


def test_platforms_are_read_as_docker_does():
    for wanted in ("linux/x86_64", "Linux/X86-64", "linux/amd64/v2", "amd64", "linux"):
        assert oci.is_native(wanted, "amd64")
    assert oci.is_native("linux/aarch64", "arm64") and oci.is_native("linux/arm64/v8", "arm64")
    for wanted in ("windows/amd64", "linux/386", "linux/arm/v8", "arm", ""):
        assert not oci.is_native(wanted, "amd64") and not oci.is_native(wanted, "arm64")


@pytest.mark.parametrize(
    ("listed", "architecture", "chosen"),
    [
        ("linux/arm/v7 linux/arm64/v9 linux/arm64/v8.2 linux/arm64/v8", "arm64", 3),
        ("linux/arm64/v9 linux/aarch64", "arm64", 1),
        ("linux/amd64/v3 windows/amd64 linux/amd64 linux/amd64/v1", "amd64", 2),
        ("unknown/unknown attestation none linux/amd64", "amd64", 3),
        ("attestation linux/s390x none", "amd64", 2),
        ("linux/arm/v8 unknown/unknown attestation", "arm64", None),
    ],
)
def test_which_entry_of_an_index_is_chosen(listed, architecture, chosen):
    def descriptor(number, text):
        fields = {"digest": f"sha256:{number:064}", "size": number}
        if text == "attestation":
            fields["annotations"] = {"vnd.docker.reference.type": "attestation-manifest"}
        elif text != "none":
            names = ("os", "architecture", "variant")
            fields["platform"] = dict(zip(names, text.split("/"), strict=False))
        return msgspec.convert(fields, oci.Descriptor)

    entries = [descriptor(*each) for each in enumerate(listed.split())]
    if chosen is None:
        with pytest.raises(ImageError, match="is for 'linux/arm'"):
            oci.choose(entries, architecture, "It")
    else:
        assert oci.choose(entries, architecture, "It").size == chosen


def test_how_long_a_pull_waits():
    def pause(failures=1, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        busy = pulling._RegistryBusy(httpx2.Response(429, headers=headers), "it")
        return pulling.pause_after(busy, failures)

    assert [pause(failures) for failures in range(1, 6)] == [0.5, 1, 2, 4, None]
    assert [pause(retry_after=text) for text in ("60", "0", "soon", "7200")] == [60, 0.5, 0.5, None]
    assert pause(ratelimit_remaining="0;w=21600") is None
    assert pause(ratelimit_remaining="0;w=21600", retry_after="9") == 9
    assert pause(ratelimit_remaining="7;w=21600") == 0.5
    assert pulling.pause_after(httpcore2.ConnectError(), 1) is None
    date = {"retry-after": "Thu, 01 Jan 1970 00:01:40 GMT"}
    assert [rate_limits.read_busy(date, now).retry_after for now in (40, 400)] == [60, 0]


@given(made_of("1 Jan ", "2026 ", "9" * 30, "00:00 ", "+9999", "GMT", ";w=", *"01.-²"))
def test_any_header_of_a_busy_registry_is_read(text):
    headers = dict.fromkeys(("retry-after", "ratelimit-limit", "ratelimit-remaining"), text)
    assert (rate_limits.read_busy(headers, 0).retry_after or 0) >= 0


def test_an_images_own_sources_open_only_public_names_for_reading():
    rules = public_sources(
        "deb [signed-by=/a] http://me:word@Mirror.Example.org/debian stable main\n"
        "# deb http://commented.example.org/\nURIs: https://b.example.org:8443/x\n"
        f"http://{HOST}:80/ http://127.0.0.1/ http://10.0.0.1/ http://[::1]/ http://0x7f.1/ "
        "http://*/ http://c.example.org:99999/"
    )
    assert [(rule.host, *rule.ports) for rule in rules] == [
        ("mirror.example.org", 80),
        ("b.example.org", 8443),
    ]
    assert all(rule.methods == {"GET", "HEAD"} and not rule.any_address for rule in rules)
