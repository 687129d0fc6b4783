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
def restart(monkeypatch):
    """Gives the test an engine with these SANDROOM_* settings."""

    def apply(**settings):
        sandroom.shutdown()
        for name, value in settings.items():
            monkeypatch.setenv(f"SANDROOM_{name.upper()}", str(value))

    yield apply
    sandroom.shutdown()


@pytest.fixture
def servers(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with Servers(tmp_path, monkeypatch) as started:
        yield started
