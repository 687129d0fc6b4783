"""The names of images, and the hosts from which a pull or a build may fetch."""

import httpx2
import pytest
from support import HOST

import sandroom
from sandroom import ImageError
from sandroom.images import oci, pulling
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
        ("LOCALHOST/a", "localhost/a:latest"),
        ("[::1]:5000/a/b__c:1", "[::1]:5000/a/b__c:1"),
        (f"r.example/a:1@sha256:{'0' * 64}", f"r.example/a@sha256:{'0' * 64}"),
        *((bad, None) for bad in ("", "a/../b", "r.example/a?b", "https://r.example/a", "a:" * 99)),
        *((bad, None) for bad in ("me:word@r.example/a", "r.example:*/a", "a" * 500 + "!")),
    ],
)
def test_references(text, full):
    if full:
        assert str(oci.full_reference(text, "hub.example")) == full
        return
    with pytest.raises(sandroom.InvalidRequestError) as raised:
        oci.full_reference(text, "hub.example")
    assert "word" not in str(raised.value)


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
