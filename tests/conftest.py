"""The fixtures that all tiers share. support/selection.py decides what runs where."""

import asyncio
import ipaddress
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from support import Servers, make_home
from support.selection import (  # noqa: F401 (pytest finds its hooks here)
    pytest_collection_modifyitems,
    pytest_configure,
    pytest_generate_tests,
)

import sandroom
from sandroom.api.settings import Settings
from sandroom.images.tools.kernel import find_kernel
from sandroom.images.tools.runsc import find_runsc
from sandroom.storage import garbage

# In CI any other skip is a failure. These come from the runs as an ordinary user, whose whole
# point is an account that lacks something.
ALLOWED_SKIPS = ("this account has no range of ids", "this account has no cgroups")


def _keep_from_docker_hub():
    """Makes a name with no registry an error, here and in each process that a test starts."""
    os.environ["SANDROOM_REGISTRY"] = "none-in-tests"  # which is not a host
    os.environ.pop("SANDROOM_REGISTRY_MIRRORS", None)
    getaddrinfo = socket.getaddrinfo

    def guarded(host, *rest, **more):
        if host and f".{os.fsdecode(host)}".rstrip(".").endswith((".docker.io", ".docker.com")):
            pytest.fail(f"No test may look up {host}.")
        return getaddrinfo(host, *rest, **more)

    socket.getaddrinfo = guarded


def _keep_from_e2b():
    """E2B's SDKs call its own service when they have no URL, unless they have another domain."""
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        del os.environ[name]
    os.environ["E2B_DOMAIN"] = "e2b.invalid"


def pytest_sessionstart(session):
    # No test may read the developer's own logins, or run their credential helpers.
    os.environ["DOCKER_CONFIG"] = "/nonexistent"
    _keep_from_docker_hub()
    _keep_from_e2b()
    if "TEST_CACHES" not in os.environ:  # the workers start later, and so inherit it
        os.environ["TEST_CACHES"] = folder = tempfile.mkdtemp(prefix="sandroom-caches-")
        session.config.add_cleanup(lambda: garbage.discard(Path(folder)))
    if session.config.pluginmanager.has_plugin("hypothesispytest"):  # a VM goes without
        from hypothesis import HealthCheck, settings

        settings.register_profile(
            "quick",
            derandomize=True,
            deadline=None,
            max_examples=200,
            database=None,
            suppress_health_check=[HealthCheck.too_slow],  # it measures the machine's load
        )
        settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        reason = str(report.longrepr)
        expected = os.environ.get("ACCOUNT_IS_LIMITED") and any(r in reason for r in ALLOWED_SKIPS)
        if not expected:
            report.outcome, report.longrepr = "failed", f"skipped in CI: {reason}"
    return report


@pytest.fixture(scope="session", autouse=True)
def home():
    """The workers share its package layers. A test that lists or prunes them takes `new_home`."""
    folder = tempfile.mkdtemp(prefix="sandroom-home-")  # mode 700, like a real home folder
    make_home(Path(folder), shared=("roots", "tools", "layers"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDROOM_HOME", folder)
        yield folder
        sandroom.shutdown()
    garbage.discard(Path(folder))


@pytest.fixture(scope="session")
def guest_tools():
    """Points the engine at runsc and a kernel, which are fetched once for all runs."""
    with pytest.MonkeyPatch.context() as patch:
        if "SANDROOM_RUNSC" not in os.environ and shutil.which("apt-get"):
            cache = Settings(home=str(Path(sys.prefix, "sandroom-tools")))
            patch.setenv("SANDROOM_RUNSC", str(asyncio.run(find_runsc(cache))[0]))
            patch.setenv("SANDROOM_KERNEL", str(asyncio.run(find_kernel(cache))[0]))
        yield


class Backends:
    """One engine or server for many tests, until one of them changes the settings."""

    name, server = "container", None

    def use(self, name, monkeypatch):
        if name != self.name:
            self.stop()
        self.name = name
        if name in ("remote", "cluster"):
            self.server = self.server or self._start_server()
            monkeypatch.setenv("SANDROOM_URL", self.server.url)
            monkeypatch.setenv("SANDROOM_TOKEN", self.server.token)
        elif name != "container":
            monkeypatch.setenv("SANDROOM_WALL", name)
            monkeypatch.setenv("SANDROOM_POOL", os.environ.get("SANDROOM_POOL", "0"))
            monkeypatch.setenv("SANDROOM_ACCELERATOR", os.environ.get("TEST_ACCELERATOR", "tcg"))

    def _start_server(self):
        if self.name == "cluster":
            from support.kube.release import release

            return release()
        from support.server import NO_QEMU, InProcess

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SANDROOM_QEMU", NO_QEMU)
            return InProcess()

    def stop(self):
        sandroom.shutdown()
        if self.server:
            self.server.close()
            self.server = None


@pytest.fixture(scope="session")
def backends(home, guest_tools):
    yield (backends := Backends())
    backends.stop()


@pytest.fixture(autouse=True)
def backend(request, backends, enforced, monkeypatch):
    backends.use(name := getattr(request, "param", "container"), monkeypatch)
    return name


@pytest.fixture(scope="module")
def served(home, guest_tools):
    """One `sandroom serve` for a module's tests, each of which makes tenants of its own."""
    from support.server import Served

    with Served() as server:
        yield server
        assert not server.logged("failure")


@pytest.fixture
def room():
    with sandroom.Room() as room:
        yield room


@pytest.fixture(scope="session")
def enforced(home, guest_tools):
    with sandroom.Room() as room:
        return room.enforced


@pytest.fixture
def needs_root_user(enforced):
    if not enforced.root_user:
        pytest.skip("this account has no range of ids")


@pytest.fixture
def needs_cgroups(enforced):
    if not all(enforced.mechanisms[limit].startswith("cgroup") for limit in ("memory", "cpus")):
        pytest.skip("this account has no cgroups")


@pytest.fixture
def restart(monkeypatch, backend, backends):
    """Gives the test an engine with these SANDROOM_* settings."""

    def apply(**settings):
        backends.stop()
        for name, value in settings.items():
            monkeypatch.setenv(f"SANDROOM_{name.upper()}", str(value))
        backends.use(backend, monkeypatch)

    yield apply
    backends.stop()


@pytest.fixture
def servers(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with Servers(tmp_path, monkeypatch) as started:
        yield started


@pytest.fixture
def internet(monkeypatch, servers):
    """Stands in for the resolver and the dialler: every connection goes to loopback."""
    from sandroom.network.dialer import Dialer

    connect = Dialer.connect

    class Internet:
        def __init__(self):
            self.names, self.looked_up, self.dialled = {"127.0.0.1": ["127.0.0.1"]}, [], []

    async def resolve(_, host):
        outside.looked_up.append(host)
        if host not in outside.names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown name")
        return [ipaddress.ip_address(address) for address in outside.names[host]]

    async def dial(dialer, address, port):
        outside.dialled.append(str(address))
        return await connect(dialer, ipaddress.ip_address("127.0.0.1"), port)

    outside = Internet()
    monkeypatch.setattr(Dialer, "resolve", resolve)
    monkeypatch.setattr(Dialer, "connect", dial)
    monkeypatch.setattr(Dialer, "is_own", lambda _, address: False)
    return outside


@pytest.fixture
def new_home(restart, tmp_path):
    """Empty, but for what takes long to make."""
    restart(home=(folder := make_home(tmp_path / "home")))
    yield folder
    sandroom.shutdown()
    from sandroom.storage.garbage import discard

    discard(folder / "depot")
