import json
import os
import signal
import subprocess
import sys

import pytest
from support import Terminal, cli, eventually, git, host_processes, make_wheel, run, unique_seconds

from sandroom import Image


def test_exec_passes_on_streams_and_the_exit_code():
    data = os.urandom(1 << 20)
    done = cli(
        "exec", "-e", "A=b", "--", "sh", "-c", "cat; echo $A >&2; exit 7", input=data, text=False
    )
    assert (done.stdout, done.returncode) == (data, 7) and done.stderr.endswith(b"b\n")


def test_run_takes_files_in_and_saves_what_changed(tmp_path):
    (tmp_path / "data.txt").write_text("abc")
    (tmp_path / "job.py").write_text(
        "import os, sys; os.mkdir('sub'); os.symlink('/etc/passwd', 'link')\n"
        "open('sub/out.txt', 'w').write(open('data.txt').read().upper()); print(sys.argv[1:])"
    )
    done = cli("run", "--file", "data.txt", "--out", "out", "job.py", "--flag", "a b", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "['--flag', 'a b']\n")
    assert os.listdir(tmp_path / "out") == ["sub"]
    assert (tmp_path / "out/sub/out.txt").read_text() == "ABC"


def test_run_takes_a_scripts_modules_and_packages_and_opens_no_door(tmp_path, servers):
    wheels, server = tmp_path / "wheels", servers.start()
    wheels.mkdir()
    make_wheel(wheels, "of_script", "word = 'installed'")
    env = os.environ | {"PIP_FIND_LINKS": str(wheels), "PIP_NO_INDEX": "1"}
    (tmp_path / ".env").write_text("KEY=canary")
    (tmp_path / "helper.py").write_text("from of_script import word")
    (tmp_path / "requirements.txt").write_text("of_script")
    code = "import os, helper; print(helper.word, sorted(set(os.listdir()) - {'__pycache__'}))\n"
    block = "# /// script\n# dependencies = ['of_script']\n# requires-python = '{}'\n"
    block += f"# tool.sandroom.network.allow = ['{server.rule}']\n# ///\n"
    fetch = f"exit(not os.system('curl -sf {server.url}'))"

    def run(source, *flags):
        (tmp_path / "job.py").write_text(source)
        return cli("run", *flags, tmp_path / "job.py", env=env)

    for done in (run(code), run(block.format(">=3") + code + fetch)):
        assert (done.returncode, done.stdout) == (0, "installed ['helper.py', 'job.py']\n")
    opened = run(code + fetch, "--allow", server.rule, "-r", tmp_path / "requirements.txt")
    assert opened.returncode == 1 and "hello" in opened.stdout
    refused = run(block.format("<3") + code)
    assert refused.returncode == 125 and "requires Python <3, and the room has 3." in refused.stderr


@pytest.mark.parametrize(
    ("name", "lines"),
    [("A.PY", ["print('hi')"]), ("a.sh", ["x=hi", "echo $x"]), ("a", ["#!/bin/sh", "echo hi"])],
)
def test_scripts_saved_on_windows_run(tmp_path, name, lines):
    (tmp_path / name).write_text("\n".join([*lines, ""]), encoding="utf-8-sig", newline="\r\n")
    assert cli("run", tmp_path / name, text=False).stdout == b"hi\n"


def test_out_replaces_and_installs_nothing_unasked(tmp_path):
    git(tmp_path, "init", "-q")
    git(tmp_path, "config", "core.hooksPath", "hooks")
    protected = [".git/hooks/pre-commit", "hooks/pre-commit", "a/.vscode/tasks.json", "b/config"]
    written = [*protected, "notes.txt", "data.txt", "link/file", "b/objects/x", "b/refs/x"]
    script = f"for f in {' '.join(written)}; do mkdir -p $(dirname $f); echo new > $f; done"
    for name, text in {"x.sh": script, "notes.txt": "mine", "data.txt": "mine"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link").symlink_to(".git/hooks")
    done = cli("run", "-f", "data.txt", "--out", ".", "x.sh", cwd=tmp_path)
    assert done.returncode == 0 and "--overwrite" in done.stderr, done.stderr
    assert [(tmp_path / name).read_text() for name in ("notes.txt", "data.txt")] == [
        "mine",
        "new\n",
    ]
    assert not any((tmp_path / name).exists() for name in [*protected, "link/file"])
    kept = [
        path for path in tmp_path.rglob("*") if path.is_file() and path.read_bytes() == b"new\n"
    ]
    assert len(kept) == len(written) and "--unprotect a/.vscode\n" in done.stderr

    cli("run", "--out", ".", "--overwrite", "--unprotect", "a/.vscode", "x.sh", cwd=tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "new\n"
    assert [(tmp_path / name).exists() for name in protected] == [False, False, True, False]


def test_files_that_are_not_saved_are_named(tmp_path):
    (tmp_path / "x.sh").write_text("touch result.csv")
    lines = cli("run", tmp_path / "x.sh").stderr.splitlines()
    assert "not saved: result.csv;" in lines[-1] and "--out" in lines[-1]


def test_a_shell_script_with_cr_line_ends_runs_or_is_refused(tmp_path):
    (script := tmp_path / "a.sh").write_bytes(b"#!/bin/sh\rx=hi\recho $x\r\n")
    assert cli("run", script, text=False).stdout == b"hi\n"
    for content, words in [
        (b"#!/bin/sh\recho hi\necho\n", "line 1"),
        ("echo hi\n".encode("utf-16"), "UTF-8"),
    ]:
        script.write_bytes(content)
        done = cli("run", script)
        assert done.returncode == 125 and words in done.stderr


def test_limits_are_reported():
    done = cli("exec", "--timeout", "0.3", "--output", "10", "--", "yes")
    assert done.returncode == 124 and "--timeout" in done.stderr
    assert ("y\n" * 5).startswith(done.stdout)  # on a busy machine, it may not have begun
    done = cli("exec", "--output", "10", "--", "sh", "-c", "yes | head -c 1M; exit 3")
    assert (done.returncode, done.stdout) == (3, "y\n" * 5) and "--output" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["exec", "--memory", "12 parsecs", "true"], "12 parsecs"),
        (["exec", "--wall", "brick", "true"], "brick"),
        (["exec", "--file", "gone.csv", "true"], "gone.csv"),
        (["exec", "--mount", "/gone:/data", "true"], "/gone"),
        (["exec", "--secret", "UNSET_NAME@example.com", "true"], "UNSET_NAME"),
        (["exec", "--policy", "gone.toml", "true"], "gone.toml"),
        (["exec", "--no-such-flag", "true"], "--no-such-flag"),
        (["run", "gone.py"], "gone.py"),
        (["run", "/etc/passwd"], "#!"),
    ],
)
def test_sandrooms_own_failures_exit_with_125(arguments, words):
    done = cli(*arguments)
    assert done.returncode == 125 and words in done.stderr and "Traceback" not in done.stderr


def test_signals_reach_the_command():
    seconds = unique_seconds()
    script = f"trap 'exit 42' TERM; sleep {seconds} & wait"
    command = [sys.executable, "-m", "sandroom", "exec", "--", "bash", "-c", f"echo up; {script}"]
    with subprocess.Popen(command, stdin=-3, stdout=-1) as process:
        process.stdout.readline()
        eventually(lambda: host_processes(seconds))
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 42 and not host_processes(seconds)


def test_shell_on_a_terminal():
    with Terminal("shell") as terminal:
        terminal.expect("user@sandroom")
        terminal.resize(33, 111)
        terminal.type("until stty size | grep ^33; do sleep 0.05; done; exit 6\n")
        terminal.expect("33 111")
        assert terminal.wait() == 6 and terminal.is_restored()


def test_doctor():
    walls = json.loads(cli("doctor", "--json").stdout)["walls"]
    assert walls["container"]["enforced"]["disk"] == 1 << 30 and walls["isolate"]["works"]
    assert "\n  user=root " in cli("doctor").stdout
    broken = cli("doctor", env=os.environ | {"SANDROOM_BWRAP": "/bin/true"})
    assert broken.returncode == 1 and "remedy" in broken.stdout


def test_out_saves_though_nobody_reads_the_output(tmp_path):
    script = '"$0" -m sandroom exec --out out sh -c "echo done > result; yes" | head -1'
    assert run("sh", "-c", script, sys.executable, cwd=tmp_path).stdout == "y\n"
    assert (tmp_path / "out/result").read_text() == "done\n"


def test_sudo_and_the_entrypoint_by_flag_and_by_policy(tmp_path, needs_root_user):
    (tmp_path / "Dockerfile").write_text("FROM host\nCMD sudo id -un; sleep 0.3; echo late\n")
    (tmp_path / "policy.toml").write_text("sudo = true\nentrypoint = true\n")
    image = Image.from_dockerfile(tmp_path).build().id
    for how in (["--sudo", "--entrypoint"], ["--policy", tmp_path / "policy.toml"]):
        done = cli("exec", "--image", image, *how)
        assert (done.stdout, done.returncode) == ("root\nlate\n", 0), done.stderr
    assert "Missing argument" in cli("exec").stderr
