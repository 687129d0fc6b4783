"""Points E2B's real SDKs at a server on the loopback, and at nothing else."""

import os

import pytest


def variables(served, **policy):
    """For a new tenant, which by default can reach nothing."""
    token = served.token(**{"allow": (), "registries": False} | policy)
    urls = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL"), served.url)
    return urls | {"E2B_API_KEY": token, "E2B_DOMAIN": "e2b.invalid"}


@pytest.fixture(autouse=True)
def tenant(served, monkeypatch):
    """Calling it changes to another, with those terms."""
    for name in list(os.environ):
        if name.startswith("E2B_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    clients = []

    def become(**policy):
        for name, value in variables(served, **policy).items():
            monkeypatch.setenv(name, value)
        clients.append(served.http(token := os.environ["E2B_API_KEY"]))
        return token

    become()
    yield become
    for http in clients:
        for room in http.get("/api/rooms").json().get("items", ()):
            http.delete(f"/api/rooms/{room['id']}")
