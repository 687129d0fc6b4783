import os
import shutil
import tempfile

import pytest
from hypothesis import settings
from support import Servers

import sandroom

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=200, database=None)
settings.load_profile("quick")

# In CI any other skip is a failure. These come from the runs as an ordinary user, whose whole
# point is an account that lacks something.
ALLOWED_SKIPS = ("this account has no range of ids", "this account has no cgroups")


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
    folder = tempfile.mkdtemp(prefix="sandroom-home-")  # mode 700, like a real home folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDROOM_HOME", folder)
        yield folder
        sandroom.shutdown()
    shutil.rmtree(folder)


# The conformance suite: these run embedded, and again through a server.
CONFORMANCE = """
    exec cells processes files limits wall egress secrets mounts functions ports packages preload
    sleep_and_usage snapshots isolate_room
"""


def pytest_generate_tests(metafunc):
    is_shared = metafunc.module.__name__.removeprefix("test_") in CONFORMANCE.split()
    if is_shared and not os.environ.get("ONLY_EMBEDDED"):
        is_local = metafunc.definition.get_closest_marker("embedded")
        metafunc.parametrize("backend", ["embedded", "remote"][: 2 - bool(is_local)], indirect=True)


class Remote:
    """One server for many tests, until one of them changes the settings."""

    server = None

    def use(self, monkeypatch):
        from server_support import InProcess

        self.server = self.server or InProcess()
        monkeypatch.setenv("SANDROOM_URL", self.server.url)
        monkeypatch.setenv("SANDROOM_TOKEN", self.server.token)

    def stop(self):
        sandroom.shutdown()
        if self.server:
            self.server.close()
            self.server = None


@pytest.fixture(scope="session")
def remote(home):
    yield (remote := Remote())
    remote.stop()


@pytest.fixture(autouse=True)
def backend(request, remote, monkeypatch):
    if (name := getattr(request, "param", "embedded")) == "remote":
        remote.use(monkeypatch)
    return name


@pytest.fixture(scope="session")
def served(home):
    """One `sandroom serve` for many tests, each of which makes tenants of its own."""
    from server_support import Served

    with Served() as server:
        yield server
        assert not server.logged("failure")


@pytest.fixture
def room():
    with sandroom.Room() as room:
        yield room


@pytest.fixture(scope="session")
def enforced(home):
    with sandroom.Room() as room:
        return room.enforced


@pytest.fixture
def needs_root_user(enforced):
    if not enforced.root_user:
        pytest.skip("this account has no range of ids")


@pytest.fixture
def needs_cgroups(enforced):
    if not (enforced.memory and enforced.cpus):
        pytest.skip("this account has no cgroups")


@pytest.fixture
def restart(monkeypatch, backend, remote):
    """Gives the test an engine with these SANDROOM_* settings."""

    def apply(**settings):
        remote.stop()
        for name, value in settings.items():
            monkeypatch.setenv(f"SANDROOM_{name.upper()}", str(value))
        if backend == "remote":
            remote.use(monkeypatch)

    yield apply
    remote.stop()


@pytest.fixture
def servers(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with Servers(tmp_path, monkeypatch) as started:
        yield started
