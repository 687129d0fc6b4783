import asyncio
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from support import Servers
from support.kube.left_out import why_left_out

import sandroom
from sandroom.api.settings import Settings
from sandroom.images.tools.monitors import find_kernel, find_runsc
from sandroom.storage import garbage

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


def guest_tools():
    """runsc and a kernel, fetched once for all runs."""
    if "SANDROOM_RUNSC" in os.environ or not shutil.which("apt-get"):
        return {}
    cache = Settings(home=str(Path(sys.prefix, "sandroom-tools")))
    runsc, kernel = (asyncio.run(find(cache))[0] for find in (find_runsc, find_kernel))
    return {"SANDROOM_RUNSC": str(runsc), "SANDROOM_KERNEL": str(kernel)}


@pytest.fixture(scope="session", autouse=True)
def home():
    folder = tempfile.mkdtemp(prefix="sandroom-home-")  # mode 700, like a real home folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDROOM_HOME", folder)
        for name, value in guest_tools().items():
            patch.setenv(name, value)
        yield folder
        sandroom.shutdown()
    garbage.discard(Path(folder))


# The conformance suite: these run on each backend.
CONFORMANCE = """
    exec cells processes files limits wall egress secrets mounts functions ports packages preload
    sleep_and_usage snapshots isolate_room
"""
FAMILIES = ("agent", "database", "image", "isolate", "server", "e2b", "verify")
BACKENDS = ("container", "remote", "gvisor", "microvm", "cluster")


def pytest_generate_tests(metafunc):
    name = metafunc.definition.path.stem.removeprefix("test_")
    marker = metafunc.definition.get_closest_marker("backends")
    if marker or name in CONFORMANCE.split():
        usual = BACKENDS[:2] if name == "isolate_room" else BACKENDS[:4]
        chosen = [*(marker.args if marker else usual)]
        if name in CONFORMANCE.split() and "remote" in chosen and not why_left_out(metafunc):
            chosen.append("cluster")
        metafunc.parametrize("backend", chosen, indirect=True)


# Emulation is slow. Unless EVERY_CASE is set, a VM runs these: some of each area.
VM_SAMPLE = """
    streams_options a_timeout_kills_the_whole output_is_exact a_terminal_resizes memory_stops
    a_timeout_keeps_output one_disk_limit processes_are_limited host_files_are_absent host_listeners
    copy_on_write_gives an_echo_is_masked traffic_to_an_exposed usage_follows files_deletions_modes
    a_fork_has_the_doors it_is_under_the_rooms large_and_chunked a_refusal_names
    from_a_cell_a_script write_list_stat test_watch
"""


def is_run(item, seen):
    """On the slower walls, the first case of a test stands for the others."""
    backend = backend_of(item)
    if backend not in (None, *os.environ.get("BACKENDS", " ".join(BACKENDS)).split()):
        return False
    is_shared = item.path.stem.removeprefix("test_") in CONFORMANCE.split()
    is_whole = os.environ.get("EVERY_CASE") and backend != "cluster"
    if not is_shared or backend in ("container", "remote") or is_whole:
        return True
    if seen.setdefault((backend, item.function), item) is not item:
        return False
    return backend != "microvm" or any(part in item.originalname for part in VM_SAMPLE.split())


def backend_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("backend")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each backend's tests run together, so that it keeps its saved states."""
    seen = {}
    items[:] = [item for item in items if is_run(item, seen)]
    # The longest go first, so that both workers end together.
    items.sort(key=lambda item: item.path.stem == "test_kubernetes")  # it kills nodes
    items.sort(key=lambda item: -BACKENDS.index(backend_of(item) or "container"))
    items.sort(key=lambda item: item.path.stem != "test_installation")
    for item in items:  # a worker takes a group whole, and builds what its tests share once
        module = item.path.stem
        family = next((name for name in FAMILIES if module.startswith(f"test_{name}")), module)
        backend = backend_of(item) or "container"
        is_own = backend == "container" or module == "test_cgroup_v2"
        item.add_marker(pytest.mark.xdist_group(family if is_own else backend))
        if backend == "cluster":  # whichever is first starts it
            item.add_marker(pytest.mark.timeout(1200))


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
        from support.server import InProcess

        return InProcess()

    def stop(self):
        sandroom.shutdown()
        if self.server:
            self.server.close()
            self.server = None


@pytest.fixture(scope="session")
def backends(home):
    yield (backends := Backends())
    backends.stop()


@pytest.fixture(autouse=True)
def backend(request, backends, enforced, monkeypatch):
    backends.use(name := getattr(request, "param", "container"), monkeypatch)
    return name


@pytest.fixture(scope="module")
def served(home):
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
def enforced(home):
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
def new_home(restart, home, tmp_path, enforced):
    """Empty, but for what takes long to make."""
    (folder := tmp_path / "home").mkdir()
    for name in ("tools", "roots"):
        if Path(home, name).exists():
            (folder / name).symlink_to(Path(home, name))
    restart(home=folder)
    yield folder
    sandroom.shutdown()
    from sandroom.storage.garbage import discard

    discard(folder / "depot")
