"""Other sandboxes. Each runs one command in a folder, with the host's system and no network."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sandroom.api.results import Result
from sandroom.api.settings import Settings
from sandroom.verify.bench.worker import NotMeasuredError

SYSTEM = [path for path in ("/usr", "/lib", "/lib64", "/bin", "/etc") if os.path.exists(path)]
PYTHON = os.path.realpath(sys.executable)
_READABLE = SYSTEM if Path(sys.base_prefix).is_relative_to("/usr") else [*SYSTEM, sys.base_prefix]
ROOTLESS = ["--rootless"] if os.geteuid() else []  # a flag of runsc itself, and of `runc spec`
RUNSC_FLAGS = ["--platform=systrap", "--network=none", "--ignore-cgroups", "--overlay2=none"]
RUNSC_FLAGS += ROOTLESS
_PATH = "/usr/local/bin:/usr/bin:/bin"


class Job(NamedTuple):
    argv: list[str]
    folder: str
    env: dict[str, str]
    timeout: float | None


Peer = Iterator[Callable[[Job], Result]]


def job(argv: list[str], folder: str, env: dict[str, str], timeout: float | None) -> Job:
    return Job(argv, folder, {"PATH": _PATH, "HOME": folder, **env}, timeout)


def program(name: str) -> str:
    if not (found := shutil.which(name)):
        raise NotMeasuredError(f"{name} is not installed.")
    return found


def bubblewrap_program() -> Path:
    from sandroom.images.tools.bubblewrap import find_bubblewrap

    return asyncio.run(find_bubblewrap(Settings.from_environment()))


def srt_path() -> str:
    """A PATH with all that sandbox-runtime needs."""
    folders = [os.path.dirname(program(name)) for name in ("srt", "node", "socat", "rg")]
    return ":".join([str(bubblewrap_program().parent), *folders, _PATH])


def spawn(command: Sequence[str | Path], job: Job, **env: str) -> Result:
    with subprocess.Popen(
        command,
        cwd=job.folder,
        env=job.env | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=job.timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return Result(exit_code=137, stopped_by="timeout")
    return Result(exit_code=process.returncode, stdout_bytes=stdout, stderr_bytes=stderr)


def bubblewrap() -> Peer:
    command = [str(bubblewrap_program()), "--unshare-all", "--unshare-user", "--die-with-parent"]
    command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    command += [word for path in _READABLE for word in ("--ro-bind", path, path)]
    yield lambda job: spawn([*command, "--bind", job.folder, job.folder, *job.argv], job)


def oci_defaults(runtime: str, folder: str, *spec_flags: str) -> dict[str, Any]:
    """Returns an OCI runtime's default configuration, which it writes to `folder`."""
    subprocess.run([runtime, "spec", "--bundle", folder, *spec_flags], check=True)
    defaults: dict[str, Any] = json.loads(Path(folder, "config.json").read_text())
    defaults["process"].pop("rlimits", None)
    return defaults


def oci_config(defaults: dict[str, Any], job: Job) -> dict[str, Any]:
    def bind(path: str, mode: str) -> dict[str, Any]:
        return {"destination": path, "source": path, "type": "bind", "options": ["rbind", mode]}

    env = [f"{name}={value}" for name, value in job.env.items()]
    process = {"terminal": False, "args": job.argv, "cwd": job.folder, "env": env}
    mounts = [*defaults["mounts"], {"destination": "/tmp", "source": "tmpfs", "type": "tmpfs"}]
    mounts += [*(bind(path, "ro") for path in _READABLE), bind(job.folder, "rw")]
    return defaults | {"process": defaults["process"] | process, "mounts": mounts}


def oci_bundle(parent: str, config: dict[str, Any]) -> Path:
    bundle = Path(tempfile.mkdtemp(dir=parent))
    (bundle / "config.json").write_text(json.dumps(config))
    (bundle / "rootfs").mkdir()
    return bundle


def _oci(runtime: Sequence[str], state: str, *spec_flags: str) -> Callable[[Job], Result]:
    """Returns a runner for an OCI runtime, based on that runtime's default configuration."""
    defaults = oci_defaults(runtime[0], state, *spec_flags)
    runtime = [*runtime, f"--root={state}/state"]

    def run(job: Job) -> Result:
        bundle = oci_bundle(state, oci_config(defaults, job))
        result = spawn([*runtime, "run", f"--bundle={bundle}", bundle.name], job)
        if result.stopped_by:
            spawn([*runtime, "delete", "--force", bundle.name], job._replace(timeout=None))
        return result

    return run


def runc() -> Peer:
    with tempfile.TemporaryDirectory() as state:
        yield _oci([program("runc")], state, *ROOTLESS)


@contextmanager
def runsc_state() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield folder
        finally:
            subprocess.run(["umount", f"{folder}/state/null-netns"], capture_output=True)


def runsc() -> Peer:
    from sandroom.api.errors import WallUnavailableError
    from sandroom.images.tools.runsc import find_runsc

    os.environ["SANDROOM_OFFLINE"] = "1"  # one that the gvisor wall has fetched counts
    try:
        found, _ = asyncio.run(find_runsc(Settings.from_environment()))
    except WallUnavailableError:
        raise NotMeasuredError("runsc is not installed.") from None
    with runsc_state() as state:
        yield _oci([str(found), *RUNSC_FLAGS], state)


def _result(done: Any) -> Result:
    return Result(exit_code=done.exit_code, stdout_bytes=done.stdout, stderr_bytes=done.stderr)


def nono() -> Peer:
    import nono_py

    def run(job: Job) -> Result:
        allowed = nono_py.CapabilitySet()
        for path in _READABLE:
            allowed.allow_path(path, nono_py.AccessMode.READ)
        allowed.allow_path(job.folder, nono_py.AccessMode.READ_WRITE)
        allowed.allow_file("/dev/null", nono_py.AccessMode.READ_WRITE)
        allowed.block_network()
        env = list(job.env.items())
        return _result(nono_py.sandboxed_exec(allowed, job.argv, job.folder, job.timeout, env))

    yield run


def sandlock() -> Peer:
    from sandlock import Sandbox

    def run(job: Job) -> Result:
        paths: Any = {"fs_readable": _READABLE, "fs_writable": [job.folder, "/dev/null"]}
        sandbox = Sandbox(**paths, cwd=job.folder, clean_env=True, env=job.env)
        return _result(sandbox.run(job.argv, job.timeout))

    yield run


def srt() -> Peer:
    """Runs sandbox-runtime's command. The `pool` row times its library instead."""
    command, path = program("srt"), srt_path()
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "settings.json")
        network: dict[str, list[str]] = {"allowedDomains": [], "deniedDomains": []}
        files = {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
        settings.write_text(json.dumps({"network": network, "filesystem": files}))
        yield lambda job: spawn(
            [command, "--settings", settings, "-c", shlex.join(job.argv)], job, PATH=path
        )


PEERS = {peer.__name__: peer for peer in (bubblewrap, runc, runsc, nono, sandlock, srt)}
