"""Decides on which backends each test runs, in what order, and on which worker.

A backend is a wall of the engine in this process, a server ("remote"), or the Helm chart in
Kubernetes ("cluster"). Tests in tests/conformance run on all of them. Other tests run on the
container wall, unless they are marked. pyproject.toml describes the markers.
"""

import os

import pytest

from support.walls import wall_of

# From the quickest to the slowest.
BACKENDS = ("container", "remote", "gvisor", "microvm", "cluster")
# A cluster shares neither loopback nor files with the test, and its settings cannot be changed.
LOCAL_FIXTURES = {"servers", "restart"}


def pytest_configure(config):
    for name in BACKENDS:
        config.addinivalue_line("markers", f"{name}: added to each test's run on this backend")


def _is_conformance(test):
    return test.path.parent.name == "conformance"


def _fits_a_cluster(metafunc):
    is_marked = metafunc.definition.get_closest_marker("not_in_cluster")
    return not is_marked and LOCAL_FIXTURES.isdisjoint(metafunc.fixturenames)


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if marker := test.get_closest_marker("backends"):
        names = list(marker.args)
    elif _is_conformance(test):
        names = [name for name in BACKENDS if name != "cluster"]
    else:
        return
    for needs in test.iter_markers("needs"):
        names = [name for name in names if getattr(wall_of(name), needs.args[0])]
    if _is_conformance(test) and "remote" in names and _fits_a_cluster(metafunc):
        names.append("cluster")
    cases = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in names]
    metafunc.parametrize("backend", cases, indirect=True)


def _backend_of(item):
    """Gives None for a test that is not run once for each of several backends."""
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _is_selected(item, first_cases):
    """On the slow backends, the first case of a conformance test stands for its others."""
    backend = _backend_of(item)
    wanted = os.environ.get("BACKENDS", " ".join(BACKENDS)).split()
    if backend and backend not in wanted:
        return False
    if not _is_conformance(item) or backend in ("container", "remote"):
        return True
    if os.environ.get("EVERY_CASE") and backend != "cluster":
        return True
    if first_cases.setdefault((backend, item.function), item) is not item:
        return False
    if item.get_closest_marker("vm_sample"):
        return True
    is_first_of_file = first_cases.setdefault((backend, item.module), item) is item
    return backend != "microvm" and (is_first_of_file or not item.get_closest_marker("host_side"))


def _place_in_run(item):
    """Keeps each backend's tests together, so that it keeps its saved states.

    The slowest backends go first, then the long tests of the system tier, and then the families, so
    that the workers end at about the same time.
    """
    backend = _backend_of(item) or "container"
    return (
        not item.get_closest_marker("runs_first"),
        -BACKENDS.index(backend),
        bool(item.get_closest_marker("runs_last")),
        backend == "container" and item.path.parent.name != "system",
        backend == "container" and not item.get_closest_marker("family"),
    )


def _worker_group(item):
    """A worker takes a group whole, and so builds what its tests share only once."""
    backend = _backend_of(item)
    if backend not in (None, "container"):
        return backend
    family = item.get_closest_marker("family")
    return family.args[0] if family else item.module.__name__


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    first_cases, selected, deselected = {}, [], []
    for item in items:
        (selected if _is_selected(item, first_cases) else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = sorted(selected, key=_place_in_run)
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(_worker_group(item)))
        if _backend_of(item) == "cluster":  # whichever test is first has to start it
            item.add_marker(pytest.mark.timeout(1200))
