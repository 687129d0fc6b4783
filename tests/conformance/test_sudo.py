"""sudo=True, and the groups that a room's users are in."""

import re
import signal

import pytest
from support import eventually
from support.images import busybox_layer, entry, layout, sh, tar

from sandroom import Image, Limits, Network, Room, UnsupportedError, remove_snapshot


@pytest.fixture
def room(needs_root_user):
    with Room(sudo=True) as room:
        yield room


def runs(room, pattern):
    return room.exec(["pgrep", "-f", pattern]).ok


@pytest.mark.vm_sample
def test_it_runs_a_command_as_scripts_expect(room):
    expected = {
        "sudo id -u; /usr/bin/sudo -n -H -S -k -- id -un": "0\nroot",
        "echo in | sudo tee /etc/made; stat -c %U /etc/made": "in\nroot",
        "sudo cat <(echo substituted) /dev/fd/7 7<<<seven": "substituted\nseven",
        "sudo sh -c 'echo lost >&2; exit 7' 2>/dev/null; echo $?": "7",
        "sudo yes | head -1; echo ${PIPESTATUS[0]}": "y\n141",
        "sudo ls /proc/self/fd": "0\n1\n2\n3",
        "cd /tmp; umask 077; ulimit -Sn 99; sudo sh -c 'pwd; umask; ulimit -n'": "/tmp\n0077\n99",
        "umask 0; sudo sh -c umask": "0022",
        "sudo -u nobody id -un; sudo -u '#7' id -u; sudo -g root id -un": "nobody\n7\nuser",
        "sudo --user=nobody --group root id -g": "0",
        "A=1 sudo B=2 -n sh -c 'echo $A,$B,$HOME,$USER,$SUDO_USER,$SUDO_UID'": (
            ",2,/root,root,user,1000"
        ),
        "A=1 sudo -E sh -c 'echo $A $HOME'; sudo -EH printenv HOME": "1 /home/user\n/root",
        "A=1 B=2 C=3 sudo --preserve-env=A,C sh -c 'echo $A,$B,$C'": "1,,3",
        "sudo -i pwd; sudo -s echo '$USER' 'a;  b'; echo id -u | sudo -i": "/root\nroot a;  b\n0",
        "sudo -D /etc pwd": "/etc",
        "mkfifo go; (sudo -b sh -c 'cat go; id -u'; echo first >go) | cat": "first\n0",
        "sudo -v && sudo -K && sudo -l | tail -1 && sudo -l env -i": (
            "(ALL : ALL) NOPASSWD: ALL\n/usr/bin/env -i"
        ),
        "echo 'id -u' >plain; chmod +x plain; sudo ./plain": "0",
        "sudo sudo -u user sudo printenv SUDO_USER": "user",
        "nohup sudo sh -c 'kill -HUP $$; echo alive'": "alive",
    }
    assert {script: sh(room, script) for script in expected} == expected
    for words, cause in {
        "absent": "absent: command not found",
        "-X id": "unknown option -X",
        "--edit x": "unknown option --edit",
        "-u": "-u needs a value",
        "-u absent id": "unknown user absent",
        "-g absent id": "unknown group absent",
        "-is": "both the -i and -s",
        "-D /absent id": "unable to change directory",
        "": "there is no command",
    }.items():
        result = room.exec(f"sudo {words}")
        assert (result.exit_code, result.stdout, cause in result.stderr) == (1, "", True), words


def test_signals_reach_the_command_and_it_dies_with_its_caller(room):
    trapping = "trap 'echo caught; exit 3' USR1; echo up; while :; do sleep 0.05; done"
    process = room.spawn(["sudo", "sh", "-c", trapping])
    assert next(iter(process)) == "up\n"
    process.kill(signal.SIGUSR1)
    assert (process.wait(60).exit_code, process.wait().stdout) == (3, "up\ncaught\n")
    cell = "import subprocess; subprocess.run(['sudo', 'sh', '-c', 'kill $$']).returncode"
    assert room.run(cell).value == -signal.SIGTERM
    # As with `sudo pkill -f`, which finds the client too.
    assert sh(room, 'exec sudo sh -c "kill $$; sleep 0.1; echo on"') == "on"


def test_a_timeout_and_a_kill_end_roots_commands(room):
    process = room.spawn("sudo setsid -f sleep 6001; sudo sh -c 'echo up; exec sleep 6002'")
    assert next(iter(process)) == "up\n"
    other = room.spawn("sudo sh -c 'echo up; exec sleep 6003'")
    assert next(iter(other)) == "up\n"
    process.kill()
    process.wait(60)
    assert not runs(room, "sleep 600[12]")
    eventually(lambda: runs(room, "^sleep 6003"))
    sh(room, f"kill -9 {other.pid}")
    eventually(lambda: not runs(room, "^sleep 6003"))
    assert room.exec("sudo setsid -f sleep 6004; sudo sleep 6005", timeout=0.5).stopped_by
    assert not runs(room, "sleep 600[45]")


GIVE_UP = 280  # for the whole test, in an emulated VM too


class Terminal:
    def __init__(self, room):
        env = {"PS1": "", "TERM": "dumb"}
        self.process = room.spawn(["bash", "--norc"], pty=True, env=env, timeout=GIVE_UP)
        self._pieces, self._text = iter(self.process), ""

    def type(self, keys, until):
        """Returns what was printed up to the pattern."""
        self.process.write(keys)
        while not (found := re.search(until, self._text)):
            piece = next(self._pieces, "")
            assert piece, f"{until!r} is not in {self._text!r}"
            self._text += piece
        seen, self._text = self._text[: found.end()], self._text[found.end() :]
        return seen


def test_a_terminal_has_job_control(room):
    terminal = Terminal(room)
    waiting = "sh -c 'echo up$((1+1)); exec sleep 600'"
    assert "\r\r" not in terminal.type("sudo stty size; echo =$?\n", r"24 80\r\n=0")
    terminal.type("sh -c \"sudo sh -c 'echo up\\$((1+1)); exec sleep 600'; echo on\"\n", "up2")
    eventually(lambda: runs(room, "^sleep 600"))
    terminal.process.write("\x03")
    eventually(lambda: not runs(room, "sleep 60[0]"))
    assert "on\r" not in terminal.type("echo =$?\n", "=130")

    terminal.type("sudo sh -c 'echo up$((1+1)); read a; echo got $a $(stty size)'\n", "up2")
    terminal.type("\x1a", "Stopped")
    terminal.process.resize(30, 90)
    terminal.type("fg; echo =$?\n", "read a")
    terminal.type("this\n", "got \x1a?this 30 90\r\n=0")

    terminal.type("PS1='#$UID ' sudo bash --norc; echo =$?\n", "#0 ")
    terminal.type(f"{waiting}\n", "up2")
    terminal.type("\x1a", r"(?s)Stopped.*#0 ")
    terminal.type("kill -9 %1; exec sh -c 'exit 4'\n", "=4")

    # In a pipeline it leaves the keyboard alone, until the command reads from it.
    terminal.type("sudo sh -c 'read a; echo got $a' | tr a-z A-Z; echo =$?\n", "A-Z")
    terminal.type("piped\n", "(?s)GOT PIPED.*=0")
    terminal.type("sudo true\necho ahead$((1+1))\n", "ahead2")


def test_it_keeps_the_variables_of_the_rooms_network(needs_root_user):
    with Room(sudo=True) as plain, Room(sudo=True, network=Network(registries=True)) as room:
        added = set(sh(room, "env").splitlines()) - set(sh(plain, "env").splitlines())
        assert any(line.startswith("HTTPS_PROXY=") for line in added)
        assert added <= set(sh(room, "sudo env").splitlines())


def test_roots_commands_are_within_the_rooms_limits(needs_root_user):
    with Room(sudo=True, limits=Limits(memory="64MiB", disk="8MiB")) as room:
        assert "No space" in room.exec("sudo dd if=/dev/zero of=/big bs=1M count=32").stderr
        sh(room, "sudo rm /big")
        hog = "import time; held = b'x' * (160 << 20); time.sleep(30)"
        assert room.exec(["sudo", "python3", "-c", hog]).stopped_by == "memory"


def test_it_follows_the_room_and_is_in_no_snapshot(room):
    sh(room, "sudo touch /etc/made")
    snapshot = room.snapshot()
    with room.fork() as fork:
        assert sh(fork, "/usr/bin/sudo id -u") == "0"
    room.restore(snapshot)
    assert sh(room, "/usr/bin/sudo id -u") == "0"
    room.sleep(to_disk=True)
    assert sh(room, "/usr/bin/sudo id -u") == "0"
    with Room(snapshot=snapshot) as other:
        refused = other.exec("sudo id -u")
        assert (refused.exit_code, "sudo=True" in refused.stderr) == (1, True)
    with Room(snapshot=snapshot, files_only=True) as other:
        assert sh(other, "ls /etc/made; find /usr/bin /usr/local/bin -lname '/.sandroom/*'") == (
            "/etc/made"
        )
    remove_snapshot(snapshot)


def test_an_images_sudoers_decides_who_may(needs_root_user, tmp_path):
    rule = "{} ALL=(ALL) NOPASSWD: ALL\n".format
    files = tar(
        entry("etc/passwd", "root:x:0:0::/:\napp:x:500:600::/:\nweb:x:50:50::/:\nb:x:5:5::/:\n"),
        entry("etc/sudoers", "root ALL=(ALL) ALL\n@includedir sudoers.d\n", mode=0o440),
        entry("etc/sudoers.d/app", rule("app"), mode=0o440),
        entry("etc/sudoers.d/web.old", rule("web"), mode=0o440),
        entry("etc/sudoers.d/not-roots", rule("web"), mode=0o440, uid=50),
    )
    image = Image.from_oci(layout(tmp_path / "oci", busybox_layer(), files))
    with Room(image=image, sudo="sudoers") as room:
        assert sh(room, "/usr/bin/sudo id -u", user="app") == "0"
        for user in ("web", "b"):
            refused = room.exec("sudo id -u", user=user)
            assert (refused.stdout, refused.exit_code) == ("", 1)
            assert refused.stderr == f"sudo: {user} is not in the sudoers file.\n"
    with Room(image=image) as room:
        assert not room.exec("sudo true", user="app").ok
    some = tar(entry("etc/sudoers.d/web", "web ALL=NOPASSWD: /bin/ls"))
    image = Image.from_oci(layout(tmp_path / "some", busybox_layer(), files, some))
    with pytest.raises(UnsupportedError, match="gives web only some commands"):
        Room(image=image, sudo="sudoers")


def test_without_the_option_the_error_names_it(enforced):
    with Room() as room:
        refused = room.exec("sudo id")
        assert (refused.exit_code, refused.stdout, "sudo=True" in refused.stderr) == (1, "", True)
        assert ("range of ids" in refused.stderr) != enforced.root_user
        if enforced.root_user:
            assert sh(room, "sudo -u nobody id -un", user="root") == "nobody"
    if not enforced.root_user:
        with pytest.raises(UnsupportedError, match="range of ids"):
            Room(sudo=True)


@pytest.mark.vm_sample
def test_groups_come_from_the_rooms_own_table_as_it_is_now(room):
    script = """
        printf 'crew:x:4242:nobody,user\\nhuge:x:99999:user\\nnot:x:4243:users\\n' >>/etc/group
        echo shared >/tmp/shared; chgrp crew /tmp/shared; chmod 660 /tmp/shared"""
    sh(room, script, user="root")
    assert sh(room, "id -G; sudo -u nobody id -G") == "1000 4242\n65534 4242"
    assert sh(room, "id -G", user="user:nogroup") == "65534"
    assert room.read_file("/tmp/shared") == b"shared\n"
    assert room.run("open('/tmp/shared').read()").value == "shared\n"
    sh(room, "rm /etc/group; mkfifo /etc/group", user="root")
    assert sh(room, "grep Groups /proc/self/status").split() == ["Groups:", "1000"]


@pytest.mark.not_in_cluster("cgroup v1 lets only the machine's root move a forked interpreter")
def test_a_preloaded_interpreter_has_its_groups(needs_root_user):
    image = Image().run("echo crew:x:4242:user | /usr/bin/sudo tee -a /etc/group")
    with Room(image=image, preload=["json"], sudo=True) as room:
        assert room.run("import os; os.getgroups()").value == [1000, 4242]
        assert room.run("os.system('sudo id -u')").stdout == "0\n"


@pytest.mark.backends("container")
def test_other_users_add_no_processes_even_without_a_cgroup(needs_root_user, restart):
    restart(cgroup="off")
    cell = """
import os, time
def fill(uid):
    os.setresuid(uid, uid, 0)
    for count in range(40):
        try:
            os.fork() or (os.close(1), os.close(2), time.sleep(600))
        except OSError:
            break
    os.setresuid(0, 0, 0)
    return count
print(sum(map(fill, (5, 6, 7))))"""
    with Room(sudo=True, preload=["json"], limits=Limits(processes=20)) as room:
        assert room.run("1").value == 1
        assert sh(room, ["sudo", "python3", "-c", cell]) == "16"  # with sudo's two and two Pythons


def test_a_sessions_timeout_ends_only_that_commands_sudo(room, long_grace):
    with room.session() as shell:
        assert shell.exec("cd /etc; sudo pwd; sudo setsid -f sleep 6001").stdout == "/etc\n"
        eventually(lambda: runs(room, "^sleep 6001"))
        assert shell.exec("sudo setsid -f sleep 6002; sudo sleep 6003", timeout=0.5).stopped_by
        eventually(lambda: not runs(room, "sleep 600[23]"))
        assert runs(room, "^sleep 6001") and shell.exec("pwd").stdout == "/etc\n"
