"""`sandroom -v`."""

import json
import re
import subprocess
import sys

import pytest
from support import cli, eventually, run, unused_port
from support.server import NO_QEMU, new_token

import sandroom

SECRET_FLAGS = ("--secret", "KEY@example.com", "--allow", "example.com", "-e", "A=canary-variable")


@pytest.mark.parametrize("command", [["exec"], ["wrap", "--review"]], ids=" ".join)
def test_it_shows_a_rooms_steps_and_no_secret(tmp_path, monkeypatch, command):
    monkeypatch.setenv("KEY", "canary-secret")
    done = cli("-v", *command, *SECRET_FLAGS, "echo", "canary-argument", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "canary-argument\n"), done.stderr
    (room,) = re.findall(r"Room (\S+) was launched by: \S*launcher ", done.stderr)
    assert done.stderr.count(f"Room {room} is gone") == 1 and "canary" not in done.stderr


@pytest.mark.parametrize("verbose", [False, True])
def test_records_are_escaped_and_other_libraries_stay_quiet(verbose):
    code = f"""from logging import getLogger
from sandroom.cli.console import start_logging
start_logging(verbose={verbose})
getLogger("sandroom").warning("\\x1b[2J\\nforged")
getLogger("sandroom").debug("step")
getLogger("websockets").info("header")"""
    logged = run(sys.executable, "-c", code).stderr
    assert "\\x1b[2J\n    forged\n" in logged and "header" not in logged
    assert ("step" in logged) == verbose


def test_a_servers_log_stays_json(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDROOM_QEMU", NO_QEMU)
    port, log, token = unused_port(), tmp_path / "log", new_token(allow=["example.com"])
    command = [sys.executable, "-m", "sandroom", "--verbose", "serve", "--port", str(port)]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as server:
        try:
            eventually(lambda: '"listening"' in log.read_text(), 120)
            secrets = {"KEY": sandroom.Secret("canary", hosts=["example.com"])}
            with (
                sandroom.connect(f"http://127.0.0.1:{port}", token) as client,
                sandroom.Room(client=client, env={"A": "canary"}, secrets=secrets) as room,
            ):
                launched = f"Room {room.id} was launched"
        finally:
            server.terminate()
    text = log.read_text()
    entries = [json.loads(line) for line in text.splitlines()]
    assert [e["level"] for e in entries if launched in e.get("message", "")] == ["debug"]
    assert "canary" not in text and token not in text
