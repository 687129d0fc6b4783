"""Runs a job of a developer's in a room, with no sandbox, and under runc.

A default room keeps its files in memory, so the others have theirs on a tmpfs too, along with
their home and temporary folders. The job's own shell reads the clock, so that the slow start of
`runc exec` is not counted against runc.
"""

import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sandroom import Network, Room
from sandroom.api.results import Result
from sandroom.verify.bench import peers
from sandroom.verify.bench.rows.work import Work, run
from sandroom.verify.bench.worker import NotMeasuredError

_TMPFS = "/dev/shm"
Shell = Callable[[str], Result]


def _shell(prefix: list[str], job: peers.Job) -> Shell:
    start = "PATH=~/venv/bin:$PATH; cd project\n"
    return lambda script: peers.spawn([*prefix, "bash", "-c", start + script], job)


@contextmanager
def _runc_container(job: peers.Job, *, like_a_room: bool) -> Iterator[list[str]]:
    """Keeps a container on the host's network, and yields the words that run a command in it."""
    with tempfile.TemporaryDirectory(dir=_TMPFS) as state:
        runc = [peers.program("runc"), f"--root={state}/state"]
        waiting = job._replace(argv=["sh", "-c", "echo ready; read line"])
        config = peers.oci_config(peers.oci_defaults(runc[0], state, *peers.ROOTLESS), waiting)
        linux = config["linux"]
        linux["namespaces"] = [each for each in linux["namespaces"] if each["type"] != "network"]
        if like_a_room:
            linux.setdefault("resources", {})["cpu"] = {"quota": 100_000, "period": 100_000}
            lower, work = tempfile.mkdtemp(dir=state), tempfile.mkdtemp(dir=state)
            options = [
                f"lowerdir={lower}",
                f"upperdir={job.folder}",
                f"workdir={work}",
                "userxattr",
            ]
            config["mounts"][-1] |= {"type": "overlay", "source": "overlay", "options": options}
        bundle = peers.oci_bundle(state, config)
        command = [*runc, "run", f"--bundle={bundle}", bundle.name]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as container:
            assert container.stdout
            if not container.stdout.readline():
                raise NotMeasuredError("runc could not start its container.")
            yield [*runc, "exec", bundle.name]


@dataclass(frozen=True, kw_only=True)
class Project:
    """Generated files, and bash commands that run among them. Its public methods are contenders."""

    files: Callable[[], dict[str, str]]
    setup: str = ""  # runs once
    clean: str = ""  # runs before each sample
    command: str  # is timed
    check: str = ""  # runs after each sample
    output: str  # what `command` and `check` must print, among their other output
    packages: tuple[str, ...] = ()  # for Python
    npm_packages: int = 0  # how many the registry at $REGISTRY serves

    def in_room(self) -> Work:
        with self._registry() as port:
            address = f"host.sandroom.internal:{port}"
            network = Network(allow=[address]) if port else None
            env = {"REGISTRY": f"http://{address}"}
            with Room(packages=self.packages, network=network, env=env) as room:
                for path, text in self.files().items():
                    room.write_file(path, text)
                yield from self._samples(room.exec)

    def no_sandbox(self) -> Work:
        with self._outside() as job:
            yield from self._samples(_shell([], job))

    def runc(self) -> Work:
        with self._outside() as job, _runc_container(job, like_a_room=False) as prefix:
            yield from self._samples(_shell(prefix, job))

    def runc_with_one_cpu_and_overlay(self) -> Work:
        """The floor: what the kernel takes for a default room's CPU limit and file system."""
        with self._outside() as job, _runc_container(job, like_a_room=True) as prefix:
            yield from self._samples(_shell(prefix, job))

    def _samples(self, shell: Shell) -> Work:
        def succeed(*lines: str) -> str:
            result = shell("\n".join(["set -e", *lines]))
            if not result.ok:
                raise RuntimeError(f"the work failed: {(result.stderr or result.stdout)[-300:]}")
            return result.stdout

        def work() -> float:
            timed = ["began=$EPOCHREALTIME", self.command, "ended=$EPOCHREALTIME"]
            output = succeed(self.clean, *timed, self.check, "echo $began $ended")
            if self.output not in output:
                raise RuntimeError(f"the work gave a wrong result: {output[-300:]}")
            began, ended = map(float, output.split()[-2:])
            return ended - began

        succeed(self.setup)
        yield work

    @contextmanager
    def _outside(self) -> Iterator[peers.Job]:
        """Writes the project to a tmpfs, and yields a job with its home folder and variables."""
        with self._registry() as port, tempfile.TemporaryDirectory(dir=_TMPFS) as home:
            for name in ("project", "tmp"):
                Path(home, name).mkdir()
            for path, text in self.files().items():
                Path(home, "project", path).write_text(text)
            if self.packages:
                self._copy_packages(Path(home, "venv"))
            env = {"REGISTRY": f"http://127.0.0.1:{port}", "TMPDIR": f"{home}/tmp"}
            env |= {"LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1"}  # as in a room
            yield peers.job([], home, env, timeout=60)

    def _copy_packages(self, folder: Path) -> None:
        """Makes a virtual environment with the very packages that a room has, compiled."""
        venv.create(folder, symlinks=True)
        [target] = folder.glob("lib/*/site-packages")
        with Room(packages=self.packages) as room:
            room.download(room.run("import site; site.getsitepackages()[0]").value, target)
        run(sys.executable, "-m", "compileall", "-q", "-j0", target)

    @contextmanager
    def _registry(self) -> Iterator[int | None]:
        if not self.npm_packages:
            yield None
            return
        script = Path(__file__).with_name("npm_registry.py")
        command = [sys.executable, "-P", str(script), str(self.npm_packages)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout
                yield int(server.stdout.readline())
            finally:
                server.kill()
