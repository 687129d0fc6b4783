"""What an isolate can reach: nothing, and then functions, modules, files, time and chance."""

import asyncio
import errno
import sqlite3
import threading
import time

import pytest

from sandroom import Function, FunctionError, InvalidRequestError, Isolate, Limits

pytestmark = pytest.mark.family("isolate")

ATTEMPT = "const attempt = async (f) => { try { return await f() } catch (e) { return `${e}` } };"


def outcome(isolate, expression):
    return isolate.run(f"{ATTEMPT} attempt(() => {expression})").value


def test_nothing_is_granted_by_default(tmp_path, monkeypatch):
    monkeypatch.setenv("CANARY", "secret")
    (canary := tmp_path / "canary.js").write_text("exports.a = 'secret'")
    isolate, path = Isolate(), repr(str(canary))
    assert isolate.run("[process.env, Object.keys(host)]").value == [{}, []]
    assert "ENOENT" in outcome(isolate, f"fs.readFileSync({path})")
    for name in (path, "'node:child_process'", "'qjs:os'", "'core'"):
        assert "Cannot find module" in outcome(isolate, f"import({name})")
        assert "Cannot find module" in outcome(isolate, f"require({name})")
    assert "no network" in outcome(isolate, "fetch('http://127.0.0.1:1')")
    assert "not granted" in outcome(isolate, "host.posts.read()")
    assert isolate.run("[typeof native, typeof std, typeof os]").value == ["undefined"] * 3
    opened = Isolate(modules={"canary": canary}, env={"CANARY": "given"})
    assert opened.run("[require('canary').a, process.env.CANARY]").value == ["secret", "given"]


@pytest.mark.parametrize(
    "value",
    [None, 2**53, -(2**80), -0.0, 1e-7, "語\0\ud800", b"\0\xff", {"__proto__": [{"$sandroom": 1}]}],
    ids=ascii,
)
def test_plain_data_crosses_both_ways(value):
    got = []
    isolate = Isolate(functions={"a.give": lambda: value, "a.take": got.append})
    assert isolate.run("host.a.take(host.a.give())").error is None
    assert repr(got) == repr([value])


def test_async_functions_run_side_by_side():
    barrier = asyncio.Barrier(3)

    async def meet(n):
        await barrier.wait()
        return n * 2

    cell = Isolate(functions={"meet": meet}).run("Promise.all([1, 2, 3].map((n) => host.meet(n)))")
    assert cell.value == [2, 4, 6]


def test_an_inline_function_runs_on_the_callers_thread():
    database = sqlite3.connect(":memory:")

    def query():
        return database.execute("select 7").fetchone()

    isolate = Isolate(functions={"here": Function(query, inline=True), "apart": query})
    assert isolate.run("host.here()").value == [7]
    assert "ProgrammingError" in outcome(isolate, "host.apart()")
    database.close()


def test_a_failure_shows_only_its_type():
    def leak():
        raise KeyError("the password")

    async def leak_later():
        leak()

    def refuse():
        raise FunctionError("No such post.")

    functions = {"a": leak, "b": leak_later, "c": Function(leak, inline=True)}
    isolate = Isolate(functions=functions | {"refuse": refuse, "odd": lambda: object()})
    for name in functions:
        assert (
            outcome(isolate, f"host.{name}()") == f"HostError: {name} raised KeyError on the host."
        )
    assert outcome(isolate, "host.refuse()") == "HostError: No such post."
    assert "not plain data" in outcome(isolate, "host.odd()")
    assert "too many positional" in outcome(isolate, "host.a(1)")


@pytest.mark.parametrize("argument", ["() => 1", "'x'.repeat(5 << 20)", "(a = [], a[0] = a)"])
def test_arguments_that_are_not_plain_never_reach_the_host(argument):
    got = []
    assert outcome(Isolate(functions={"f": got.append}), f"host.f({argument})").startswith("TypeE")
    assert got == []


def test_max_calls_outlasts_cells_and_a_lost_state():
    got = []
    functions = {"f": Function(got.append, max_calls=2)}
    isolate = Isolate(functions=functions, limits=Limits(memory="1MiB"))
    assert isolate.run("host.f(1); new ArrayBuffer(1e8)").state_lost
    assert "max_calls" in isolate.run("host.f(2); host.f(3)").error.message
    assert got == [1, 2]


def test_functions_that_hang_are_bounded():
    release = threading.Event()
    hang = {"hang": release.wait, "brief": Function(release.wait, timeout=0.01)}
    isolate = Isolate(functions=hang)
    try:
        assert isolate.run("host.hang()", timeout=0.05).stopped_by == "timeout"
        answers = [outcome(isolate, f"host.brief({600 + n})") for n in range(17)]
    finally:
        release.set()
    assert answers[0].startswith("HostError: brief did not return in time.")
    assert answers[-1] == "HostError: 16 host calls are running already."


@pytest.mark.parametrize(("own", "cell"), [(0.05, 60), (60, 0.2)])
def test_an_async_function_is_cancelled_at_either_timeout(own, cell):
    started, cancelled = threading.Event(), threading.Event()

    async def hang():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    isolate = Isolate(functions={"hang": Function(hang, timeout=own)})
    result = isolate.run("await host.hang()", timeout=cell)
    assert result.stopped_by == "timeout" if cell < own else "in time" in result.error.message
    assert cancelled.wait(20) or not started.is_set()


@pytest.mark.parametrize("how", ["thread", "inline", "async"])
def test_a_function_may_use_another_isolate_but_not_its_own(how):
    def run(which):
        return {"own": isolate, "other": Isolate()}[which].run("6 * 7").value

    async def run_later(which):
        return run(which)

    function = run_later if how == "async" else Function(run, inline=how == "inline")
    isolate = Isolate(functions={"run": function})
    assert outcome(isolate, "host.run('other')") == 42
    assert "ConflictError" in outcome(isolate, "host.run('own')")


MODULES = {
    "counter": "export let n = 1; export const add = () => n++; export default 'd'",
    "lib/a.js": "import {b} from './b'; export const a = 'a'; export const both = () => a + b",
    "lib/b.js": "import './a.js'; export const b = await Promise.resolve('b')",
    "old": "exports.data = require('./data.json'); exports.self = require('old') === exports",
    "data.json": '\ufeff{"k": [1]}',
    "script": "\ufeff#!/usr/bin/env node\r\nmodule.exports = 5\r\n",
}


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("import d, {n, add as up} from 'counter'; up(); [d, n]", ["d", 2]),
        ("import * as all from 'counter'\r\nall.n", 1),
        ("(await import('lib/a.js')).both()", "ab"),
        ("import {data, self} from 'old'; [data, self]", [{"k": [1]}, True]),
        ("import data from './data.json' with {type: 'json'}; data", {"k": [1]}),
        ("require('script')", 5),
        ("import {existsSync} from 'node:fs'; existsSync('/tmp')", True),
        ("import 'counter'; `\nimport a from 'b'`", "\nimport a from 'b'"),
    ],
)
def test_modules(code, value):
    cell = Isolate(modules=MODULES).run(code)
    assert (cell.error, cell.value) == (None, value)


def test_modules_from_files_and_folders(tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "package.json").write_text('{"exports": {"import": "./main.mjs"}}')
    (package / "main.mjs").write_bytes(b"\xef\xbb\xbfexport const f = (a) =>\r\n\r\n  a.x")
    (tmp_path / "outside.json").write_text('{"a": 1}')
    (package / "link.json").symlink_to(tmp_path / "outside.json")
    isolate = Isolate(modules={"pkg": package, "settings": tmp_path / "outside.json"})
    assert "pkg/main.mjs:3:" in isolate.run("import {f} from 'pkg'; f()").error.traceback
    assert isolate.run("import settings from 'settings'; settings").value == {"a": 1}
    for name in ("pkg/link.json", "pkg/../outside.json"):
        assert "Cannot find" in outcome(isolate, f"require('{name}')")
    with pytest.raises(FileNotFoundError):
        Isolate(modules={"a": tmp_path / "absent.js"})
    (package / "latin.js").write_bytes(b"'\xe9'")
    with pytest.raises(InvalidRequestError, match="UTF-8"):
        Isolate(modules={"pkg": package})


@pytest.mark.parametrize(
    ("source", "load"),
    [
        ("while (globalThis.stuck); export const a = 1", "import {a} from 'outer'; a"),
        ("if (stuck) await new Promise(() => {}); export const a = 1", "(await import('m')).a"),
        ("while (stuck); exports.a = 1", "require('m').a"),
        ("while (stuck); exports.a = 1", "import {a} from 'outer'; a"),
    ],
)
def test_a_module_that_was_stopped_is_loaded_anew(source, load):
    modules = {"m": source, "outer": "export * from 'm'", "once": "loads++; export {}"}
    isolate = Isolate(modules=modules, limits=Limits(gas=5_000_000))
    isolate.run("var stuck = true, loads = 0; await import('once')")
    assert isolate.run(load).exit_code != 0
    isolate.run("stuck = false")
    assert isolate.run(load).value == 1
    assert isolate.run("await import('once'); loads").value == 1


def test_files_are_shared_with_the_host():
    isolate = Isolate(clock=1000)
    isolate.write_file("in/a.txt", "語")
    cell = isolate.run("""Date.now = () => 0.5; fs.mkdirSync("out/deep", {recursive: true});
        await fs.promises.writeFile("out/b", fs.readFileSync("/workspace/in/../in/a.txt"));
        fs.appendFileSync("out/b", Uint8Array.of(255)); fs.renameSync("out", "moved");
        fs.rmSync("in", {recursive: true}); [fs.readdirSync("moved"), fs.existsSync(7)]""")
    assert cell.value == [["b", "deep"], False]
    assert isolate.read_file("moved/b") == "語".encode() + b"\xff"
    listed = [(f.name, f.size, f.modified) for f in isolate.list_files(recursive=True)]
    assert listed == [("moved", 0, 1000), ("moved/b", 4, 1000), ("moved/deep", 0, 1000)]


@pytest.mark.parametrize(
    ("path", "code"),
    [("absent", "ENOENT"), ("/tmp", "EISDIR"), ("file/x", "ENOTDIR"), ("x" * 3995, "ENAMETOOLONG")],
    ids=lambda text: text[:12],
)
def test_file_errors_are_alike_inside_and_out(path, code):
    isolate = Isolate()
    isolate.write_file("file", "")
    assert outcome(isolate, f"fs.readFileSync('{path}')").startswith(f"Error: {code}")
    with pytest.raises(OSError) as raised:
        isolate.read_file(path)
    assert raised.value.errno == getattr(errno, code)


def test_the_quota_counts_contents_and_names():
    isolate = Isolate(limits=Limits(disk="64KiB"))
    fill = "{ for (let i = 0; ; i++) fs.writeFileSync('/tmp/' + i, '') }"
    assert "ENOSPC" in outcome(isolate, "fs.writeFileSync('a', 'x'.repeat(70000))")
    assert "ENOSPC" in outcome(isolate, fill)
    assert 100 < len(isolate.list_files("/tmp")) < 256
    isolate.run("fs.rmSync('/tmp', {recursive: true})")
    assert (
        isolate.run("for (const _ of 'abc') fs.writeFileSync('a', 'x'.repeat(6e4))").error is None
    )


@pytest.mark.parametrize("size", [1 << 20, 9 << 20])
def test_a_write_that_does_not_fit_changes_nothing(size):
    isolate = Isolate(limits=Limits(disk=size + 10_000))
    for letter in (b"a", b"b"):
        isolate.write_file("f", letter * size)
    with pytest.raises(OSError, match="No space"):
        isolate.write_file("f", b"c" * (size + 20_000))
    assert isolate.read_file("f") == b"b" * size


@pytest.mark.parametrize("path", ["/workspace/fine", "/workspace/../x", "/workspace//x", "x"])
@pytest.mark.parametrize(
    "message", ["'store.write', P, '', false, 0", "'store.move', [['/tmp', P]]"]
)
def test_the_host_stores_only_plain_paths(message, path):
    isolate = Isolate()
    cell = isolate.run(f"""const P = '{path}', {{log}} = console;
        Array.prototype.toJSON = () => (delete Array.prototype.toJSON, [{message}]); log()""")
    names = [info.name for info in isolate.list_files()]
    assert (cell.state_lost, names) == ((False, ["fine"]) if "fine" in path else (True, []))


@pytest.mark.parametrize(
    ("option", "hint"), [("network", "Room("), ("gas", "Limits(gas="), ("sead", "seed")]
)
def test_a_misplaced_option_is_shown_its_place(option, hint):
    with pytest.raises(InvalidRequestError) as raised:
        Isolate(**{option: 1})
    assert hint in raised.value.hint


def test_the_clock_can_be_the_hosts_or_start_at_a_given_time():
    before = time.time()
    assert before - 0.001 <= Isolate(clock="real").run("Date.now() / 1000").value <= time.time()
    cell = Isolate(clock="2030-01-01T02:00+02:00").run("""const start = Date.now();
        await new Promise((r) => setTimeout(r, 25)); while (Date.now() < start + 30);
        [new Date().toJSON(), new Date().getTimezoneOffset()]""")
    assert cell.value == ["2030-01-01T00:00:00.030Z", 0]


def test_a_seed_fixes_output_and_gas():
    code = """for (const n of [1, 2, 3]) host.wait(n).then(console.log);
        setTimeout(() => console.log(Math.random(), crypto.randomUUID(), performance.now()), 2)"""

    def result(seed, delays):
        async def wait(n):
            return await asyncio.sleep(delays[n - 1], n)

        cell = Isolate(seed=seed, functions={"wait": wait}).run(code)
        return cell.stdout, cell.gas_used

    first = result(1, [0.03, 0.01, 0])
    assert first[0].startswith("1\n2\n3\n0.")
    assert first == result(1, [0, 0.01, 0.03]) != result(2, [0, 0, 0])
    assert len({Isolate().run("Math.random()").value for _ in range(5)}) == 5
