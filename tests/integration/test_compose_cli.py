"""`sandroom compose`, as a user of Docker would type it."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import pytest
from support import Terminal, cli, eventually, host_processes, unique_seconds

from sandroom import Compose
from sandroom.cli.compose.project import ProjectName, stacks_named
from sandroom.store import control_files

FILE = """
services:
  web:
    image: host
    command: [sh, -c, "trap 'echo bye; exit' TERM; printf 'one\\\\ntwo\\\\n'; sleep $SLEEP & wait"]
    volumes: ["data:/data"]
    depends_on: {job: {condition: service_completed_successfully}}
    ports: ["8000"]
  job:
    image: host
    command: [sh, -c, "getent ahosts index.example; echo done >&2"]
volumes: {data: {}}
"""


class Project:
    def __init__(self, folder):
        self.folder, self.name, self.marker = folder, f"p{os.urandom(4).hex()}", unique_seconds()
        (folder / "compose.yaml").write_text(FILE)
        (folder / ".env").write_text(f"SLEEP={self.marker}\nCOMPOSE_PROJECT_NAME={self.name}")

    def run(self, *arguments, code=0, **options):
        done = cli("compose", *arguments, cwd=self.folder, **options)
        assert done.returncode == code, done.stderr
        return done

    @contextmanager
    def started(self, *arguments):
        command = [sys.executable, "-m", "sandroom", "compose", *arguments]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=self.folder, **streams) as process:
            try:
                yield process
            finally:
                process.kill()

    def stacks(self):
        return stacks_named(ProjectName(self.name), Compose.stacks())

    def web(self):
        (stack,) = self.stacks()
        return Compose.connect(stack.id)["web"]


@pytest.fixture
def project(tmp_path):
    yield (made := Project(tmp_path))
    for stack in made.stacks():
        Compose.connect(stack.id).close(grace_period=0)
    Compose.remove_volumes(made.name)


def read_until(process, *texts):
    seen = ""
    while not all(text in seen for text in texts):
        seen += (line := process.stdout.readline())
        assert line, seen
    return seen


@pytest.mark.backends("container", "remote")
def test_a_detached_stack_from_up_to_down(project, needs_root_user):
    with project.started("up", "-d") as one, project.started("up", "-d") as another:
        said = one.communicate()[0] + another.communicate()[0]
        assert (one.returncode, another.returncode) == (0, 0), said
    assert said.count("is up already") == 1 and "--allow index.example" in said
    web = project.web()  # of which there is one

    listed = json.loads(project.run("ps", "--json").stdout)
    assert [(s["name"], s["state"]) for s in listed] == [("web", "running"), ("job", "exited")]
    script = "cat > /data/note; echo $(id -un) $PWD $WORD; exit 3"
    how = ["-u", "root", "-w", "/etc", "-e", "WORD=plum"]
    done = project.run("exec", *how, "web", "sh", "-c", script, code=3, input="pear")
    assert (done.stdout, web.read_file("/data/note")) == ("root /etc plum\n", b"pear")
    eventually(lambda: host_processes(project.marker))
    printed = project.run("logs", "--tail", "1").stdout
    assert sorted(printed.splitlines()) == ["job  | done", "web  | two"]

    with project.started("logs", "-f", "web") as follower:
        read_until(follower, "web  | two")
        assert "recreating" in project.run("up", "-d", "--memory", "256MiB").stderr
        assert (follower.communicate()[0], follower.returncode) == ("web  | bye\n", 0)
    assert project.web().enforced.memory == 256 << 20
    assert project.web().read_file("/data/note") == b"pear"

    (stranger := project.folder / "stranger").mkdir()  # whose file claims the same name
    (stranger / "compose.yaml").write_text(
        f"name: {project.name}\nservices: {{a: {{image: host}}}}"
    )
    for command in (["down", "--volumes"], ["up", "-d"], ["exec", "web", "true"]):
        assert "another folder" in project.run("-f", stranger, *command, code=125).stderr
    project.run("down")
    assert "not made for" in project.run("-f", stranger, "down", "--volumes", code=125).stderr
    assert project.name in project.run("volumes").stdout

    project.run("-p", project.name, "-f", "absent.yaml", "down", "--volumes")
    assert not (project.stacks() or host_processes(project.marker))
    assert not Compose.remove_volumes(project.name)


def test_an_attached_stack_shows_its_logs_and_stops_at_ctrl_c(project):
    with Terminal("compose", "up", cwd=project.folder) as up:
        for text in ("job  | done", "web  | two", "is ready"):
            up.expect(text)
        with Terminal("compose", "exec", "web", "sh", cwd=project.folder) as shell:
            shell.type("test -t 0 && echo on-a-$((1 + 1)); exit 4\n")
            shell.expect("on-a-2")
            assert shell.wait() == 4 and shell.is_restored()
        up.type("\x03")
        up.expect("web  | bye")
        assert up.wait() == 130
    assert not (project.stacks() or host_processes(project.marker))


def test_a_killed_holder_leaves_nothing(project, new_home):
    with project.started("up") as up:
        read_until(up, "is ready", "web  | two")
        web, (stack,) = project.web(), project.stacks()
        web.spawn("cd /tmp && echo hello > page && python -m http.server 8000")

        def page():
            with suppress(OSError):
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                return opener.open(f"{stack.services[0].ports[8000]}/page").read()

        assert eventually(page) == b"hello\n"
        (run,) = control_files.sharing_runs(new_home / "runs")
        up.send_signal(signal.SIGKILL)
    eventually(lambda: not host_processes(project.marker))
    done = project.run("ps")
    assert f"{project.name} is not up" in done.stderr and "web" not in done.stdout

    def is_cleared():  # which a command can do only once the last process has gone
        return not (run.exists() or any(new_home.glob("disks/*")))

    eventually(lambda: is_cleared() or not project.run("down", "--volumes"))


def test_a_failed_start_says_why_and_leaves_nothing(project):
    (project.folder / "compose.override.yaml").write_text(
        "services: {job: {command: [sh, -c, 'echo no table; exit 7'], volumes: ['./new:/app']}}"
    )
    said = project.run("up", "-d", code=125).stderr
    assert "job exited with code 7" in said and "no table" in said
    assert not (project.stacks() or (project.folder / "new").exists())
