"""A compose file's builds get no login of the host's, and no host of the file's choosing."""

import os

import pytest
from support.images import busybox_layer, entry, layout, tar

from sandroom import Compose, Image, ImageError, Network
from sandroom.network import tool_settings
from sandroom.rooms.doors.proxy import PROXY_PORT

pytestmark = pytest.mark.family("image")


@pytest.fixture
def stack(tmp_path):
    def start(dockerfile, **options):
        (tmp_path / "Dockerfile").write_text(dockerfile)
        return Compose({"services": {"a": {"build": "."}}}, folder=tmp_path, **options)

    return start


def test_a_login_is_lent_only_on_the_callers_word(stack, servers, monkeypatch):
    index = servers.start(lambda _: b"private")
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//bot:made-up-password@"))
    fetch = f'curl -s "$PIP_INDEX_URL"; curl -s {index.url}; true'
    dockerfile = f"FROM host\nRUN {fetch} {os.urandom(4).hex()}"
    for network in (None, Network(["*:*"], registries="anonymous")):
        with stack(dockerfile, network=network) as services:
            services["a"].exec(fetch)
        assert not index.requests
    stack(dockerfile, build_network=Network(registries=True)).close()
    assert index.requests[0].headers["Authorization"].startswith("Basic ")


def test_only_an_official_image_opens_its_own_sources(stack, tmp_path, monkeypatch):
    # A POST to an open source is refused for its method, so no name is looked up.
    monkeypatch.setitem(tool_settings._TOOLS, "npm", lambda _: None)  # as on a host without npm
    sources = tar(
        entry("etc/apt/sources.list", "deb http://apt.invalid/ ./"),
        entry("usr/bin/npm", "#!/bin/sh\ncat /npmrc", mode=0o755),
        entry("npmrc", "http://npm.invalid/"),
    )
    image = Image.from_oci(layout(tmp_path / "oci", busybox_layer(), sources))
    official, strangers = f"os-{os.urandom(4).hex()}", f"stranger/{os.urandom(4).hex()}"
    post = r"POST http://$h.invalid/ HTTP/1.1\r\nHost: $h.invalid\r\nConnection: close\r\n\r\n"
    steps = f"""
        RUN echo http://later.invalid/ >/npmrc
        RUN for h in apt npm later; do printf "{post}" | nc 127.0.0.1 {PROXY_PORT}; done; false"""

    def opened(start):
        with pytest.raises(ImageError, match="It was denied") as failure:
            stack(start + steps, network=Network(registries=True))
        return [host for host in ("apt", "npm", "later") if f"POST {host}." in str(failure.value)]

    try:
        image.build(official)
        image_id = image.build(strangers).id
        assert opened(f"FROM {official} AS first\nFROM first") == ["apt", "npm"]
        assert opened(f"FROM {strangers}") == opened(f"FROM {image_id}") == []
    finally:
        Image.remove(official)
        Image.remove(strangers)
