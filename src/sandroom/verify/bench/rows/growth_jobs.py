"""The jobs of the growth row. Each prepares one size, yields the work to measure, and cleans up."""

import io
import json
import os
import tarfile
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import sandroom
from sandroom import Limits, Room
from sandroom.api.settings import Settings
from sandroom.store.journal import Journal
from sandroom.store.runs import Run
from sandroom.verify.bench.rows.server import start_server
from sandroom.verify.bench.rows.work import expect

Prepared = Iterator[Callable[[], object]]
_MIB = 1 << 20
_LIMITS = Limits(disk="1GiB", output="64MiB")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Engine:
    """Where the jobs' rooms are: in this process, on a server, or on a node behind a gateway."""

    def __init__(self, place: str, token: str) -> None:
        self.client: sandroom.Client | None = None
        self.pids: list[int] = []
        self.measured_rooms: list[Room] = []
        self._place = place
        self._token = token
        self._running = ExitStack()

    def _start(self, env: dict[str, str], role: str, *flags: str) -> int:
        port, pid = start_server(self._running, env, role, *flags)
        self.pids.append(pid)
        return port

    def start(self) -> None:
        env = dict(os.environ)
        if self._place == "gateway":
            env["SANDROOM_CLUSTER_KEY"] = os.urandom(16).hex()
            node = self._start(env, "node", "--health-port", "0")
            port = self._start(env, "gateway", "--node", f"127.0.0.1:{node}")
        elif self._place == "server":
            port = self._start(env, "serve")
        else:
            return
        self._url = f"http://127.0.0.1:{port}"
        self.client = self._running.enter_context(sandroom.connect(self._url, self._token))

    def stop(self) -> None:
        self._running.close()
        self.pids.clear()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def request(self, path: str, body: object = None, **headers: str) -> Any:
        headers |= {"Content-Type": "application/json"}
        if "x-access-token" not in headers:
            headers["Authorization"] = f"Bearer {self._token}"
        data = None if body is None else json.dumps(body).encode()
        with _DIRECT.open(urllib.request.Request(self._url + path, data, headers)) as reply:
            return json.load(reply)

    def count_in_pages(self, path: str) -> int:
        page = self.request(path)
        count = len(page["items"])
        while page["next"]:
            page = self.request(f"{path}&cursor={page['next']}")
            count += len(page["items"])
        return count

    @contextmanager
    def measuring(self, room: Room) -> Iterator[Room]:
        """Counts the room's own CPU time, and closes it afterwards."""
        with room:
            self.measured_rooms.append(room)
            try:
                yield room
            finally:
                self.measured_rooms.clear()

    @contextmanager
    def room(self, command: str = "true") -> Iterator[Room]:
        with self.measuring(Room(client=self.client, limits=_LIMITS)) as room:
            expect(room.exec(command).ok)
            yield room


def _empty_files(count: int) -> str:
    return f"mkdir /tmp/f && cd /tmp/f && seq {count} | xargs touch"


def list_files(engine: Engine, count: int) -> Prepared:
    with engine.room(_empty_files(count)) as room:
        yield lambda: expect(len(room.list_files("/tmp/f")) == count)


def list_files_by_rest(engine: Engine, count: int) -> Prepared:
    with engine.room(_empty_files(count)) as room:
        path = f"/api/rooms/{room.id}/files?path=/tmp/f"
        yield lambda: expect(engine.count_in_pages(path) == count)


def list_files_by_e2b(engine: Engine, count: int) -> Prepared:
    made = engine.request("/sandboxes", {"templateID": "base"})
    headers = {"x-access-token": made["envdAccessToken"], "e2b-sandbox-id": made["sandboxID"]}
    headers["e2b-sandbox-port"] = "49983"

    def work() -> None:
        listed = engine.request("/filesystem.Filesystem/ListDir", {"path": "/tmp/f"}, **headers)
        expect(len(listed["entries"]) == count)

    with engine.measuring(Room.connect(made["sandboxID"], client=engine.client)) as room:
        expect(room.exec(_empty_files(count)).ok)
        yield work
        room.close()


def list_rooms_by_rest(engine: Engine, count: int) -> Prepared:
    with ExitStack() as rooms:
        for _ in range(count):
            rooms.enter_context(Room(client=engine.client, wall="isolate"))
        yield lambda: expect(engine.count_in_pages("/api/rooms?page_size=10") == count)


@contextmanager
def _small_files(count: int) -> Iterator[Path]:
    """Yields a new folder, in which `f` has the files, a hundred to a subfolder."""
    with tempfile.TemporaryDirectory() as name:
        for number in range(count):
            (folder := Path(name, "f", str(number // 100))).mkdir(parents=True, exist_ok=True)
            (folder / str(number)).write_bytes(os.urandom(1024))
        yield Path(name)


def _count_files(room: Room) -> int:
    return int(room.exec("find f -type f | wc -l").stdout)


def list_events_by_rest(engine: Engine, count: int) -> Prepared:
    with engine.room() as room, _small_files(count) as folder:
        room.upload(folder / "f")
        room.events(limit=1)  # which brings the store up to date
        path = f"/api/events?room={room.id}&type=file.write&page_size=100"
        yield lambda: expect(engine.count_in_pages(path) == count)


def upload(engine: Engine, count: int) -> Prepared:
    with engine.room() as room, _small_files(count) as folder:
        yield lambda: room.upload(folder / "f")
        expect(_count_files(room) == count)


def upload_as_tar(engine: Engine, count: int) -> Prepared:
    def work() -> None:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            archive.add(folder / "f", "f")
        expect(room.exec("tar x", stdin=packed.getvalue()).ok)

    with engine.room() as room, _small_files(count) as folder:
        yield work
        expect(_count_files(room) == count)


def download(engine: Engine, count: int) -> Prepared:
    with engine.room() as room, _small_files(count) as folder:
        room.upload(folder / "f")
        yield lambda: expect(len(room.download("f", folder / "out")) == count)


def download_as_tar(engine: Engine, count: int) -> Prepared:
    def work() -> None:
        with tarfile.open(fileobj=io.BytesIO(room.exec("tar c f").stdout_bytes)) as archive:
            archive.extractall(folder / "out", filter="data")

    with engine.room() as room, _small_files(count) as folder:
        room.upload(folder / "f")
        yield work
        expect(len([*folder.glob("out/f/*/*")]) == count)


def stream_rows(engine: Engine, count: int) -> Prepared:
    numbers = f"SELECT 1 UNION ALL SELECT n + 1 FROM t WHERE n < {count}"
    query = f"WITH RECURSIVE t(n) AS ({numbers}) SELECT n, 'text' FROM t"
    with sandroom.Database(client=engine.client, engine="sqlite") as database:
        yield lambda: expect(sum(1 for _ in database.stream(query)) == count)


def read_file(engine: Engine, size: int) -> Prepared:
    with engine.room(f"truncate -s {size}M f") as room:
        yield lambda: expect(len(room.read_file("f")) == size * _MIB)


def write_file(engine: Engine, size: int) -> Prepared:
    data = b"x" * (size * _MIB)
    with engine.room() as room:
        yield lambda: room.write_file("f", data)
        expect(room.stat("f").size == len(data))


def output(engine: Engine, size: int) -> Prepared:
    with engine.room() as room:
        command = f"head -c {size}M /dev/zero"
        yield lambda: expect(len(room.exec(command).stdout_bytes) == size * _MIB)


@contextmanager
def _snapshot_and_file(engine: Engine, size: int) -> Iterator[tuple[sandroom.Snapshot, Path]]:
    with engine.room(f"head -c {size}M /dev/urandom >f") as room:
        snapshot = room.snapshot()
    with tempfile.TemporaryDirectory() as folder:
        yield snapshot, Path(folder, "exported")
        expect(Path(folder, "exported").stat().st_size > size * _MIB)
    for each in sandroom.snapshots():
        sandroom.remove_snapshot(each)


def export_snapshot(engine: Engine, size: int) -> Prepared:
    with _snapshot_and_file(engine, size) as (snapshot, file):
        yield lambda: sandroom.export_snapshot(snapshot, file)


def import_snapshot(engine: Engine, size: int) -> Prepared:
    with _snapshot_and_file(engine, size) as (snapshot, file):
        sandroom.export_snapshot(snapshot, file)
        sandroom.remove_snapshot(snapshot)
        yield lambda: sandroom.import_snapshot(file)


def remove_snapshots(engine: Engine, count: int) -> Prepared:
    """Each has a layer of its own, which a collection removes."""
    snapshots = []
    with Room(wall="isolate") as room:
        for number in range(count):
            room.write_file("f", str(number))
            snapshots.append(room.snapshot())
    yield lambda: [*map(sandroom.remove_snapshot, snapshots)]
    expect(not sandroom.snapshots())


def close_rooms(engine: Engine, count: int) -> Prepared:
    with ExitStack() as rooms:
        for _ in range(count):
            rooms.enter_context(Room())
        yield rooms.close


def sweep_after_crashes(engine: Engine, count: int) -> Prepared:
    """Leaves what `count` killed processes would, each with a room open. A query sweeps."""
    name = os.urandom(4).hex()
    for number in range(count):
        run = Run(Settings.from_environment().folder("runs"))
        run.start()
        journal = Journal(run.folder, lambda: None)
        journal.append("local", f"rm-{name}{number}", "room.created", {})
        journal.close()
        run.release()
    yield lambda: expect(sum(name in it.room for it in sandroom.events(type="room.lost")) == count)


def restart(engine: Engine, count: int) -> Prepared:
    """A server saves its rooms as it stops, and the next one takes them over."""
    ids = [engine.request("/api/rooms", {"wall": "isolate"})["id"] for _ in range(count)]

    def work() -> None:
        engine.stop()
        engine.start()
        expect(engine.count_in_pages("/api/rooms?page_size=1000") == count)

    yield work
    for each in ids:
        Room.connect(each, client=engine.client).close()
