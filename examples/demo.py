"""An untrusted script turns a CSV into a summary and a chart; then three things are stopped."""

import random
import socket
import sys
import tempfile
import time
from pathlib import Path

from sandroom import Room

OUTPUT = Path(sys.argv[1] if len(sys.argv) > 1 else "demo-output")
TOOLS = {"packages": ["pandas", "matplotlib"], "preload": ["pandas", "matplotlib.pyplot"]}


def made_up_sales() -> str:
    chance = random.Random(1)
    regions = chance.choices(["north", "south", "east", "west"], [4, 3, 2, 1], k=500)
    return "region,revenue\n" + "".join(f"{r},{chance.uniform(5, 200):.2f}\n" for r in regions)


def make_report() -> None:
    Room(**TOOLS).close()  # installs and imports the packages, which later rooms reuse
    started = time.perf_counter()
    with Room(**TOOLS) as room:
        room.write_file("sales.csv", made_up_sales())
        cell = room.run(Path(__file__).with_name("report.py").read_text())
        if cell.error:
            sys.exit(cell.error.traceback)
        saved = [room.download(name, OUTPUT / name)[0] for name in ("summary.csv", "chart.png")]
    print(cell.stdout)
    print(f"Saved {saved[0]} and {saved[1]}.")
    print(f"From a new room to its destruction: {time.perf_counter() - started:.2f} s.\n")


def show(attempt: str, stopped_by: object) -> None:
    if not stopped_by:
        sys.exit(f"NOT STOPPED: {attempt}")
    print(f"stopped: {attempt:22} {stopped_by}")


def try_the_walls() -> None:
    with (
        tempfile.NamedTemporaryFile(prefix="private-") as private,
        socket.create_server(("127.0.0.1", 0)) as listener,
        Room() as room,
    ):
        error = room.run(f"open({private.name!r}).read()").error
        show("reading a host file", error and error.name)
        error = room.run(f"import socket; socket.create_connection({listener.getsockname()})").error
        show("using the network", error and error.name)
        show("an endless loop", room.run("while True: pass", timeout=1).stopped_by)


if __name__ == "__main__":
    make_report()
    try_the_walls()
