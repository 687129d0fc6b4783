"""Real programs do the jobs of compatibility.toml in rooms, and outside as the control.

Every job runs in one container on the host's system, and in the control. EVERY_CASE=1 adds a Debian
image and gVisor, and makes test_installation.py run all of that as an ordinary user too.
"""

import os
import re
import shutil
import tomllib
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import must
from support.control import control
from support.images import debian_layout

from sandroom import Image, Limits, Mount, Network, Room

pytestmark = [pytest.mark.timeout(1800), pytest.mark.runs_first]
JOBS = tomllib.loads(Path(__file__).with_name("compatibility.toml").read_text())
IS_ROOT = os.geteuid() == 0
# A place is the control, or a system and a wall.
PLACES = ["control", "host-container"] if IS_ROOT else ["host-container"]
if os.environ.get("EVERY_CASE"):
    PLACES += ["host-gvisor", "debian-container", "debian-gvisor"]

PREAMBLE = """
exec 2>&1
set -eo pipefail
PATH=/opt/go/bin:/opt/rust/bin:$PATH
retry() { for _ in {1..300}; do "$@" && return; sleep 0.1; done; return 1; }
cd "$(mktemp -d)"
"""
ADD_USER = """
echo 'app:*:1000:1000::/home/app:/bin/bash' >>/etc/passwd
echo 'app:x:1000:' >>/etc/group
install -d -o app -g app /home/app
"""
INSTALL = """
sudo apt-get update
sudo DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends {}
"""


def host_tools():
    """Gives folders of the host by where they are mounted. Installing them would take minutes."""
    tools = {"/opt/playwright-core": Path(find_spec("playwright").origin).parent / "driver/package"}
    if IS_ROOT:  # an ordinary user cannot read these, and installs Debian's
        from support.services import from_conda_forge

        tools["/opt/go"] = from_conda_forge("go", "go-nocgo")
        if shutil.which("rustc"):
            tools["/opt/rust"] = Path(must("rustc", "--print", "sysroot").strip())
    return tools


def packages_for(names, path):
    """Lists what the jobs need, apart from the programs that are on `path`."""
    jobs = (JOBS[name] for name in names)
    lacking = (job for job in jobs if not shutil.which(job.get("program", ""), path=path))
    return sorted({package for job in lacking for package in job["packages"]})


def path_on_host(tools):
    return ":".join(["/usr/local/bin", "/usr/bin", *(f"{folder}/bin" for folder in tools.values())])


@contextmanager
def installed_room(system, wall, names, snapshots):
    """Gives a room that has the jobs' programs. Its memory, CPU and processes are the defaults."""
    tools, image = host_tools(), None
    packages = packages_for(names, path_on_host(tools))
    if system == "debian":
        tools = {"/opt/playwright-core": tools["/opt/playwright-core"]}
        packages = packages_for(names, path="")
        image = Image.from_oci(debian_layout()).run(ADD_USER).user("app")
    options = {
        "sudo": True,
        "network": Network(registries=True),
        "mounts": [Mount(folder, target) for target, folder in tools.items()],
        "limits": Limits() if system == "host" and IS_ROOT else Limits(disk="8GiB"),
    }
    # The install takes five times as long on gVisor, so that starts from a container's files.
    if system not in snapshots:
        with Room(image=image, **options) as room:
            done = room.exec(PREAMBLE + INSTALL.format(" ".join(packages)), timeout=1500)
            assert done.ok, done.stdout[-5000:]
            if f"{system}-gvisor" in PLACES:
                snapshots[system] = room.snapshot()
            if wall == "container":
                yield room
                return
    with Room(wall=wall, snapshot=snapshots[system], **options) as room:
        yield room


def run_in(room, script):
    done = room.exec(script, timeout=280)
    return done.stopped_by or done.exit_code, done.stdout


@pytest.fixture(scope="module")
def snapshots():
    """The files of each system after its install."""
    return {}


@pytest.fixture(scope="module", params=PLACES)
def place(request, backends, snapshots, tmp_path_factory):
    """Gives a function that runs a script there, and returns its status and output."""
    # A run of a few jobs, as with -k, installs only what they need.
    cases = (item for item in request.session.items if item.function is test_a_program_does_its_job)
    names = {case.callspec.params["name"] for case in cases}
    if request.param == "control":
        tools = host_tools()
        packages = packages_for(names, path_on_host(tools))
        with control(tmp_path_factory.mktemp("control"), packages, tools) as run_script:
            yield run_script
        return
    backends.use("container", monkeypatch=None)  # now, since a change of backend closes all rooms
    with installed_room(*request.param.split("-"), names, snapshots) as room:
        yield partial(run_in, room)


def check(name, run_script):
    status, output = run_script(PREAMBLE + JOBS[name]["script"])
    assert status == 0, output
    assert re.search(".*".join(map(re.escape, JOBS[name]["prints"])), output, re.DOTALL), output


@pytest.mark.parametrize("name", JOBS)
def test_a_program_does_its_job(place, name):
    check(name, place)


def test_an_images_user_installs_a_service_with_sudo():
    with installed_room("debian", "container", ["redis"], snapshots={}) as room:
        check("redis", partial(run_in, room))
