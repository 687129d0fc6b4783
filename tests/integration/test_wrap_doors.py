"""`sandroom allow`, and git over SSH with real OpenSSH at both ends."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from support import cli, eventually, git, host_processes, make_home, must
from support.services import from_conda_forge

from sandroom import Mount, Network, Room

_SSHD = """mkdir ssh && $OPENSSH/bin/ssh-keygen -q -N '' -t ed25519 -f ssh/host
git init -q --bare app.git && git init -q --bare other.git
$OPENSSH/bin/sshd -D -o SshdSessionPath=$OPENSSH/libexec/sshd-session \
    -o SshdAuthPath=$OPENSSH/libexec/sshd-auth -f /dev/null -p 2222 -h $PWD/ssh/host \
    -o PidFile=none -o StrictModes=no -o AuthorizedKeysFile=$PWD/authorized \
    -o AcceptEnv=GIT_PROTOCOL -E $PWD/log"""


class Forge:
    """A git server in a room, which the host's ssh knows as `forge`."""

    def __init__(self, room, openssh, folder):
        self.room, self.key, self.known = room, folder / "key", folder / "known_hosts"
        must(openssh / "bin/ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", self.key)
        room.write_file("authorized", self.key.with_suffix(".pub").read_text())
        room.spawn(_SSHD, env={"OPENSSH": str(openssh)})
        eventually(lambda: room.exec("grep -q listening log").ok)
        self.known.write_text(f"forge {room.exec('cat ssh/host.pub').stdout}")
        (folder / "config").write_text(
            f"Host forge\nHostName 127.0.0.1\nPort {urlsplit(room.expose(2222)).port}\n"
            f"HostKeyAlias forge\nUser {room.exec('id -un').stdout}IdentityFile {self.key}\n"
            f"IdentityAgent none\nUserKnownHostsFile {self.known}\n"
        )
        # ssh finds its settings through the account, not $HOME, and the real ones must stay unread.
        (ssh := folder / "ssh").write_text(
            f'#!/bin/sh\nexec {openssh}/bin/ssh -F {folder}/config "$@"\n'
        )
        ssh.chmod(0o755)
        self.folder = folder

    def log(self, name):
        return self.room.exec(f"git -C {name} log --all --format=%s").stdout


@pytest.fixture
def forge(tmp_path, monkeypatch):
    openssh = from_conda_forge("openssh", "openssh")
    (folder := tmp_path / "forge").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    with Room(mounts=[Mount(openssh, str(openssh))]) as room:
        yield Forge(room, openssh, folder)


@contextmanager
def wrapping(project, script, *flags):
    """Yields a wrap whose script waits for a line of input."""
    project.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "sandroom", "wrap", *flags, "bash", "-c"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, script], cwd=project, text=True, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()
                process.communicate()  # until its watchers, which use the home, have ended too


def test_a_running_wrap_is_allowed_to_push(forge, tmp_path, monkeypatch):
    monkeypatch.setenv("SANDROOM_HOME", str(make_home(tmp_path / "home")))
    (project := tmp_path / "project").mkdir()
    git(project, "init", "-q")
    git(project, "commit", "-q", "--allow-empty", "-m", "first")
    push = "git push -q forge:/workspace/app.git HEAD"
    script = f"{push}; echo $?; read; {push} && ! cat {forge.key}"
    with wrapping(project, script) as wrap:
        assert wrap.stdout.readline() == "128\n" and not forge.log("app.git")
        assert "sandroom allow ssh://forge/workspace/app.git" in cli("allow", cwd=project).stderr
        assert cli("allow", "ssh://forge/workspace/app.git", cwd=project).returncode == 0
        _, errors = wrap.communicate("\n")
        assert wrap.returncode == 0, errors
    assert forge.log("app.git") == "first\n"


def test_allow_opens_the_wrap_of_this_project_alone(servers, tmp_path, monkeypatch):
    monkeypatch.setenv("SANDROOM_HOME", str(make_home(tmp_path / "home")))
    assert "No wrap is running" in cli("allow", "example.com").stderr
    rule = servers.start().rule
    script = f"echo up; read; curl -sf http://{rule}"
    with (
        wrapping(tmp_path / "a", script, "--review", "--allow", "example.com") as first,
        wrapping(tmp_path / "b", script) as second,
    ):
        assert first.stdout.readline() == second.stdout.readline() == "up\n"
        assert "Several wraps" in cli("allow", rule, cwd=tmp_path).stderr
        second.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, second.pid, os.WSTOPPED)
        assert "kill -CONT" in cli("allow", "other.example", cwd=tmp_path).stderr
        second.send_signal(signal.SIGCONT)
        said = cli("allow", rule, cwd=tmp_path / "a").stderr
        assert f"reach: example.com, {rule}" in said and second.communicate("\n")[0] == ""
        assert "No wrap is running in" in cli("allow", rule, cwd=tmp_path / "b").stderr
        assert "would lose its changes" in cli("rm", said.split()[1]).stderr
        assert first.communicate("\n")[0] == "hello"


def test_git_has_the_login_as_far_as_its_rules_go(forge):
    rules = ["ssh://forge/workspace/app.git", "GET ssh://forge/workspace/*"]
    with Room(network=Network(rules)) as room:
        done = room.exec(
            "git clone -q forge:/workspace/app.git && cd app && head -c 2M /dev/urandom > data && "
            "git add . && git -c user.name=a -c user.email=a@example.com commit -qm big && "
            "git push -q && git clone -q ssh://forge/workspace/app.git copy && cmp data copy/data"
        )
        assert done.ok, done.stderr
        assert "version 2" in room.exec("GIT_TRACE_PACKET=1 git ls-remote", cwd="app").stderr
        assert room.exec("git ls-remote forge:/workspace/other.git").ok
        (denial,) = room.exec("git push forge:/workspace/other.git HEAD", cwd="app").denials
        assert denial.rule == "ssh://forge/workspace/other.git"
        assert (forge.log("app.git"), forge.log("other.git")) == ("big\n", "")
        assert "not appear to be a git" in room.exec("git ls-remote forge:/workspace/no").stderr
        assert room.exec("$GIT_SSH forge touch shell").exit_code == 255
        assert not forge.room.exec("find /workspace ~ -name shell").stdout
        services = [event.detail["service"] for event in room.events(type="network.tunnel.done")]
        assert services.count("git-receive-pack") == 1

        # A command that is under way is cut off with its rule.
        marker = "git-upload-pack '/workspace/./app.git'"
        waiting = room.spawn(["/.sandroom/ssh", "forge", marker])
        next(iter(waiting.output()))
        assert host_processes(marker)
        room.set_network(Network(rules[:1]))
        assert waiting.wait().exit_code == 255
        eventually(lambda: not host_processes(marker))

        forge.known.write_text("")
        assert "accept its key" in room.exec("git fetch", cwd="app").stderr
