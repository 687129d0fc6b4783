"""The contenders of the row for compose projects."""

import os
import tempfile
import time
from pathlib import Path

from sandroom import Compose, Image
from sandroom.verify.bench.rows.work import TRUE, Work, expect

_FILE = """
services:
  api:
    image: {image}
    command: sleep infinity
  web:
    image: {image}
    command: sleep infinity
    depends_on: [api]
"""


def two_services_without_pool() -> Work:
    """Timed from reading the file until both services are ready."""
    os.environ["SANDROOM_POOL"] = "0"
    name = f"benchmark-{os.urandom(4).hex()}"
    Image().run("date > built").build(name)

    def work() -> float:
        started = time.perf_counter()
        with Compose(file) as services:
            seconds = time.perf_counter() - started
            expect(services["web"].exec([TRUE]).ok)
        return seconds

    try:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "compose.yaml")).write_text(_FILE.format(image=name))
            yield work
    finally:
        Image.remove(name)
