"""The contenders of the row for E2B's SDK."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from work import Work, expect

TRUE = ["/usr/bin/true"]
LOGIN_SHELL = ["/bin/bash", "-l", "-c", "true"]


@contextmanager
def _server() -> Iterator[tuple[str, str]]:
    """(its URL, a token whose rooms reach nothing)."""
    from sandroom.model.settings import Settings
    from sandroom.model.tenants import SCOPES, Terms
    from sandroom.store.access import Access
    from sandroom.store.sql import open_store

    access = Access(open_store(Settings.from_environment()))
    access.change_terms("e2b-benchmark", lambda _: Terms(allow=(), registries=False, rate=1e6))
    token = access.create_token("e2b-benchmark", SCOPES, 3600)
    command = [sys.executable, "-m", "sandroom", "serve", "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while '"listening"' not in (text := Path(log.name).read_text()):
                expect(server.poll() is None)
                time.sleep(0.1)
            line = next(line for line in text.splitlines() if '"listening"' in line)
            yield json.loads(line)["url"], token
        finally:
            server.terminate()


def e2b_command() -> Work:
    from e2b import Sandbox

    with _server() as (url, token):
        os.environ.update(E2B_API_URL=url, E2B_SANDBOX_URL=url, E2B_API_KEY=token)
        with Sandbox.create(timeout=3600) as sandbox:
            yield lambda: expect(sandbox.commands.run("true").exit_code == 0)


@contextmanager
def _rest() -> Iterator:
    import httpx2

    with _server() as (url, token):
        headers = {"Authorization": f"Bearer {token}"}
        with httpx2.Client(base_url=url, headers=headers, trust_env=False) as http:
            link = f"/api/rooms/{http.post('/api/rooms', json={}).json()['id']}/exec"

            def execute(command: list[str]) -> float:
                """How long it took in the room."""
                result = http.post(link, json={"command": command}).json()
                expect(result["exit_code"] == 0)
                return result["seconds"]

            yield execute


def rest_exec() -> Work:
    with _rest() as execute:
        yield lambda: expect(execute(TRUE) > 0)


def shell_and_two_rest_execs() -> Work:
    """What a command through the SDK may take. The shell is timed by the server, without HTTP."""
    with _rest() as execute:

        def work() -> float:
            shell, started = execute(LOGIN_SHELL), time.perf_counter()
            execute(TRUE), execute(TRUE)
            return shell + time.perf_counter() - started

        yield work
