"""The contenders of the row for E2B's SDK."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandroom.verify.bench.rows.server import served
from sandroom.verify.bench.rows.work import TRUE, Work, expect

LOGIN_SHELL = ["/bin/bash", "-l", "-c", "true"]


def e2b_command() -> Work:
    from e2b import Sandbox

    with served() as (port, token, *_):
        url = f"http://127.0.0.1:{port}"
        os.environ.update(E2B_API_URL=url, E2B_SANDBOX_URL=url, E2B_API_KEY=token)
        os.environ["E2B_DOMAIN"] = "e2b.invalid"  # so that no SDK can fall back to E2B's service
        with Sandbox.create(timeout=3600) as sandbox:
            yield lambda: expect(sandbox.commands.run("true").exit_code == 0)


@contextmanager
def _rest() -> Iterator[Callable[[list[str]], float]]:
    import httpx2

    with served() as (port, token, *_):
        url = f"http://127.0.0.1:{port}"
        headers = {"Authorization": f"Bearer {token}"}
        with httpx2.Client(base_url=url, headers=headers, trust_env=False) as http:
            link = f"/api/rooms/{http.post('/api/rooms', json={}).json()['id']}/exec"

            def execute(command: list[str]) -> float:
                """How long it took in the room."""
                result = http.post(link, json={"command": command}).json()
                expect(result["exit_code"] == 0)
                return float(result["seconds"])

            yield execute


def rest_exec() -> Work:
    with _rest() as execute:
        yield lambda: expect(execute([TRUE]) > 0)


def shell_and_two_rest_execs() -> Work:
    """What a command through the SDK may take. The shell is timed by the server, without HTTP."""
    with _rest() as execute:

        def work() -> float:
            shell, started = execute(LOGIN_SHELL), time.perf_counter()
            execute([TRUE])
            execute([TRUE])
            return shell + time.perf_counter() - started

        yield work
