"""The server under the soak: one process after another, on the same home, port and log."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import httpx2

from support import eventually, unused_port
from support.server import NO_QEMU

_LONGEST_STOP = 90


class SoakedServer:
    def __init__(self, home, log, tries_microvm):
        self.home = home
        self._port = unused_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.runs = set()  # the id of each process, which its cgroups are named after
        self._log = log
        self._http = httpx2.Client(base_url=self.url, trust_env=False)
        self._env = os.environ | {"SANDROOM_HOME": str(home), "SANDROOM_QUIET": "1"}
        if not tries_microvm:
            self._env["SANDROOM_QEMU"] = NO_QEMU

    def __enter__(self):
        self._log.write_bytes(b"")
        self.start()
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_LONGEST_STOP)
        self.kill()

    def start(self):
        command = [sys.executable, "-m", "sandroom", "serve", "--port", str(self._port)]
        with self._log.open("ab") as log:
            # It has a session of its own, so that Ctrl-C reaches only the soak.
            self.process = subprocess.Popen(
                [*command, "--drain", "1"], stderr=log, env=self._env, start_new_session=True
            )

    def until_ready(self):
        """Waits until it is healthy and has tried each wall, and returns those that work."""

        def catalog():
            assert self.process.poll() is None, f"The server exited with {self.process.returncode}."
            with suppress(httpx2.TransportError):
                if self._http.get("/health").is_success:
                    found = self._http.get("/api").json()
                    return not found["walls_being_tried"] and found
            return None

        walls = eventually(catalog, 180)["walls"]
        self._note_runs()
        return set(walls)

    def _note_runs(self):
        self.runs.update(path.name for path in self.home.glob("runs/[!.]*"))

    def stop(self):
        self.process.terminate()
        status = self.process.wait(_LONGEST_STOP)
        assert status == 0, f"After SIGTERM the server exited with {status}."

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._note_runs()

    def complaints(self):
        """Yields the entries of the log that are warnings or errors, and any other output."""
        with self._log.open() as log:
            for line in log:
                if '"level": "info"' in line:
                    continue
                try:
                    yield json.loads(line)
                except ValueError:
                    if not line.startswith('{"time"'):  # SIGKILL can tear an entry
                        yield {"time": 0, "event": "stderr", "message": line}
