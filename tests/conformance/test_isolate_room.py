"""Room(wall="isolate"): the isolate with the engine's doors, audit and lifecycle."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from support import HOST, eventually

import sandroom
from sandroom import AsyncRoom, Function, Limits, Mount, Network, Room, Secret

pytestmark = [
    pytest.mark.host_side,
    pytest.mark.backends("container", "remote"),
    pytest.mark.family("isolate"),
]


def isolate(**options):
    return Room(wall="isolate", **options)


def fetched(room, url, options="{}"):
    cell = room.run(f"await (await fetch({json.dumps(url)}, {options})).text()")
    return f"{cell.error.name}: {cell.error.message}" if cell.error else cell.value


def test_cells_keep_state_stream_and_are_audited():
    with isolate(limits=Limits(gas=10**7), modules={"six": "export default 6"}) as room:
        seen = []
        room.run("import six from 'six'; let n = six; console.log('hi')", on_stdout=seen.append)
        assert "".join(seen) == "hi\n"
        assert room.run("for (;;);").stopped_by == "gas"
        cell = room.run("n * 7", language="JavaScript")
        assert cell.value == 42 and room.enforced.gas == 10**7
    assert room.events(type="run.done")[-1].detail["gas_used"] == cell.gas_used
    assert room.events()[0].detail == {"wall": "isolate", "modules": ["six"]}
    assert room.state == "closed" and room.events()[-1].type == "room.closed"


def test_typescript_imports_a_package_with_its_dependency(tmp_path):
    for name, source in ("a", "exports.n = 7 * require('b')"), ("b", "module.exports = 6"):
        (folder := tmp_path / "node_modules" / name).mkdir(parents=True)
        (folder / "package.json").write_text('{"dependencies": {"a": "1", "b": "1"}}')
        (folder / "index.js").write_text(source)
    with isolate(modules={"a": tmp_path / "node_modules/a"}) as room:
        assert room.run("import { n } from 'a'; n as number", language="typescript").value == 42


def test_a_room_and_a_bare_isolate_agree():
    code, options = "[Math.random(), Date.now()]", {"seed": 7, "clock": "2030-01-01T00:00Z"}
    with isolate(**options) as room, sandroom.Isolate(**options) as bare:
        ours, theirs = room.run(code), bare.run(code)
    assert (ours.value, ours.gas_used) == (theirs.value, theirs.gas_used)
    assert ours.value[1] == 1893456000000


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda room: room.exec("true"), "no processes"),
        (lambda room: room.expose(80), "no processes"),
        (lambda room: room.run("1", language="python"), "runs JavaScript"),
        (lambda room: room.read_file("a", user="root"), "one user"),
        (lambda room: room.set_network(Network(registries=True)), "no package clients"),
        (lambda _: isolate(packages=["rich"]), "no packages"),
        (lambda _: isolate(mounts=[Mount(".", "/data")]), "no mounts"),
        (lambda _: isolate(clock="soon"), "clock cannot be"),
        (lambda _: isolate(functions={"f": Function(print, inline=True)}), "inline"),
    ],
)
def test_what_it_lacks_is_refused(attempt, words):
    with isolate() as room, pytest.raises(sandroom.SandroomError, match=words):
        attempt(room)


def test_file_calls_and_fs_share_the_files(tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/a.txt").write_text("語")
    with isolate(limits=Limits(disk="12MiB")) as room:
        room.upload(tmp_path / "in")
        with room.watch("in") as watch:
            assert room.run("fs.writeFileSync('in/b', fs.readFileSync('in/deep/a.txt'))").ok
            event = watch.get(60)
            assert (event.type, event.name) == ("created", "b")
        room.mkdir("out")
        room.move("in/b", "out/b")
        room.remove("in")
        assert [info.name for info in room.list_files(recursive=True)] == ["out", "out/b"]
        assert room.download("out", tmp_path / "out")[0].read_text() == "語"
        room.write_file("large", data := bytes(range(256)) * 36_000)
        assert room.read_file("large") == data and room.stat("large").size == len(data)
        with pytest.raises(sandroom.DiskFullError):
            room.write_file("more", data)
        with pytest.raises(FileNotFoundError):
            room.read_file("/etc/passwd")


def test_a_watch_that_is_not_read_holds_bounded_memory():
    with isolate() as room, room.watch() as watch:
        assert room.run("for (let i = 0; i < 10050; i++) fs.writeFileSync('a', '')").ok
        with pytest.raises(sandroom.FileError, match="went unread"):
            list(watch)


def test_host_functions_are_in_the_ledger():
    async def double(n):
        return 2 * n

    with isolate(functions={"maths.double": double}) as room:
        assert room.run("await host.maths.double(21)").value == 42
        assert "not granted" in room.run("host.other()").error.message
        outcomes = [(action.target, action.outcome) for action in room.actions()]
    assert outcomes == [("maths.double", "completed"), ("other", "refused")]


def test_fetch_meets_the_rules(servers):
    allowed, other = servers.start(), servers.start()
    with isolate() as room:
        assert fetched(room, allowed.url).startswith("TypeError: fetch failed")
        room.set_network(Network(allow=[allowed.rule]))
        assert fetched(room, allowed.url, "{method: 'POST', body: 'é'}") == "hello"
        assert [request.body for request in allowed.requests] == ["é".encode()]
        assert f"missing rule is '{other.rule}'" in fetched(room, other.url)
        allowed.respond = lambda _: (302, {"Location": other.url}, b"")
        assert "may not reach" in fetched(room, allowed.url)
        assert not other.requests
        outcomes = [action.outcome for action in room.actions()]
        assert outcomes == ["refused", "completed", "refused", "completed", "refused"]
        room.set_network(Network(allow=[allowed.rule, other.rule]))
        assert fetched(room, allowed.url) == "hello"


def test_fetch_sends_a_secret_that_the_code_never_sees(servers):
    server = servers.start(lambda request: request.headers["Authorization"].encode(), tls=True)
    options = "{headers: {authorization: `Bearer ${process.env.TOKEN}`}}"
    with isolate(network=Network(allow=[server.rule])) as room:
        assert room.run("process.env.TOKEN").value is None
        room.set_secret("TOKEN", Secret("the-real-value", hosts=[HOST]))
        assert "the-real-value" not in fetched(room, server.url, options)
        room.revoke_secret("TOKEN")
        fetched(room, server.url, options)
        placeholder = room.run("process.env.TOKEN").value
    sent = [request.headers["Authorization"] for request in server.requests]
    assert sent == ["Bearer the-real-value", f"Bearer {placeholder}"] and sent[0] != sent[1]


def test_fetch_is_bounded(servers):
    release = threading.Event()
    slow = servers.start(lambda _: release.wait(60) and b"late")
    large, quick = servers.start(lambda _: bytes(5 << 20)), servers.start()
    network = Network(allow=[slow.rule, large.rule, quick.rule])
    with isolate(network=network, limits=Limits(memory="4MiB")) as room:
        assert "larger than 4" in fetched(room, large.url)
        assert "TimeoutError" in fetched(room, slow.url, "{signal: AbortSignal.timeout(300)}")
        assert room.run(f"await fetch('{slow.url}')", timeout=3).stopped_by == "timeout"
        many = f"Array.from({{length: 20}}, () => fetch('{quick.url}').then((r) => r.status))"
        assert room.run(f"await Promise.all({many})").value == [200] * 20
        assert [action.outcome for action in room.actions()].count("unknown") == 2
    release.set()


def test_a_busy_isolate_holds_up_no_other_call_and_ends_with_its_room():
    started = threading.Event()
    with ThreadPoolExecutor() as threads, isolate(functions={"started": started.set}) as room:
        busy = threads.submit(room.run, "host.started(); for (;;);", timeout=200)
        assert started.wait(30)
        room.write_file("a", "b")
        with isolate() as other:
            assert other.run("1 + 1").value == 2
        assert not busy.done()
        room.interrupt()
        assert busy.result().error.name == "Interrupted"
        started.clear()
        busy = threads.submit(room.run, "host.started(); for (;;);", timeout=200)
        assert started.wait(30)
        room.close()
        with pytest.raises(sandroom.RoomClosedError):
            busy.result()


def test_cancelling_a_cell_keeps_the_room():
    async def main():
        async with AsyncRoom(wall="isolate") as room:
            began, code = asyncio.Event(), "var n = 42; console.log(n); for (;;);"
            cell = asyncio.create_task(room.run(code, timeout=200, on_stdout=lambda _: began.set()))
            await began.wait()
            cell.cancel()
            with pytest.raises(asyncio.CancelledError):
                await cell
            return (await room.run("n")).value

    assert asyncio.run(main()) == 42


def test_variables_survive_a_cancel_at_any_moment():
    async def main():
        async with AsyncRoom(wall="isolate") as room:
            await room.run("var kept = 42")
            for step in range(60):
                cell = asyncio.create_task(room.run("for (;;);"))
                await asyncio.sleep(step * step * 1e-6)
                cell.cancel()
                await asyncio.wait([cell])
                assert (await room.run("kept")).value == 42, step

    asyncio.run(main())


def test_arguments_are_checked_against_annotations():
    def double(n: int):
        return n * 2

    with Room(wall="isolate", functions={"double": double}) as room:
        assert "argument 'n' must be int" in room.run("host.double('50')").error.message
        assert room.run("host.double(50)").value == 100
        assert [action.outcome for action in room.actions()] == ["refused", "completed"]


def test_it_sleeps_wakes_and_expires():
    with isolate(limits=Limits(idle=0.05)) as room:
        room.run("var n = 42")
        eventually(lambda: room.state == "sleeping")
        assert room.run("n").value == 42
    with isolate(limits=Limits(lifetime=1)) as room, pytest.raises(sandroom.RoomClosedError):
        room.run("for (;;);")


def test_values_that_json_lacks_reach_the_caller_and_its_functions():
    with Room(wall="isolate", functions={"twice": lambda data: data * 2}) as room:
        code = "[host.twice(new Uint8Array(2500).fill(104)), -Infinity, 2n ** 70n, {$sandroom: 1}]"
        assert room.run(code).value == [b"h" * 5000, float("-inf"), 2**70, {"$sandroom": 1}]
        dated = room.run("new Map([[1, new Set([new Date(0)])]])").value
        assert dated == {1: {datetime(1970, 1, 1, tzinfo=UTC)}}


def test_a_folder_goes_in_and_out(tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    (tmp_path / "in/sub/a").write_bytes(b"\xff")
    (tmp_path / "in/empty").touch()
    with Room(wall="isolate") as room:
        room.upload(tmp_path / "in")
        saved = room.download("in", tmp_path / "out")
        assert {path.name: path.read_bytes() for path in saved} == {"a": b"\xff", "empty": b""}
        (tmp_path / "in/link").symlink_to("empty")
        with pytest.raises(sandroom.UnsupportedError, match="links"):
            room.upload(tmp_path / "in")
