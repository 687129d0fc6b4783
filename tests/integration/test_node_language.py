"""How a cell behaves on Node. Where an isolate can run it too, the isolate is the control."""

import pytest
from support import cli, need

from sandroom import Isolate, Limits, Room
from sandroom.api.errors import UnsupportedError


@pytest.fixture(scope="module")
def node(home):
    need("node")
    with Room(limits=Limits(output="64KiB")) as room:
        yield room


def run(room, *cells, language="javascript", **options):
    *before, last = (room.run(code, language=language, **options) for code in cells)
    assert all(cell.ok for cell in before), [cell.error for cell in before]
    return last


SAME_AS_IN_AN_ISOLATE = [
    ["let a = 1", "const a = 2", "class a {}", "var a = 3", "function a() {}", "let a", "a"],
    ["let count = 0; const bump = () => ++count", "let count = 10", "bump(); bump(); count"],
    ["function f() { return g() } function g() { return 1 }", "const g = () => 2", "f()"],
    ["h(); function h() { return 1 }", "h = () => 5", "h()"],
    ["const { p, q: [r = 2, ...s] } = await { p: 1, q: [, 3] }", "[p, r, s]"],
    ["for (var i = 0; i < 3; i++) { var last = i } for (var k in { z: 1 });", "[i, last, k]"],
    ["const fixed = 1", "fixed = 2"],
    ["let x1 = 1\nlet x2\n[x1, x2]"],
    ["let t = 0; for await (const n of [1, Promise.resolve(2)]) t += n\nt"],
    ["try { await Promise.reject(Error('no')) } catch (e) { e.message } finally { 0 }"],
    ["1; if (false) 2"],
    ["{ a: 1, b: [2] }"],
    ["'text'"],
    ["'use strict'; undeclared = 1"],
    ["await\n5"],
    ["Promise.resolve(1).then(() => console.log(1)); await 0; console.log(2)"],
    ["async function main() { await new Promise((r) => setTimeout(r, 20)); return 4 }\nmain()"],
    ["setTimeout(() => console.log('waited for'), 20); 1"],
    ["let m = 0; const j = setInterval(() => { console.log(m); if (m++) clearInterval(j) }, 1)"],
    ["Promise.reject(new RangeError('unhandled')); 1"],
    ["setTimeout(() => { throw new TypeError('late') })"],
    ["throw 'text'"],
    ["let 1"],
    ["console.log(1); process.exit(3)"],
    ["[new Date(0), new Set([1]), new Map([[1, 2]]), new Uint8Array([255]), -0, 1e300, 5n]"],
    ["({ $sandroom: 1, f: undefined })"],
    ["() => 1"],
    ["class Map { own = 1 }; const Error = 2", "[new Map().own, Error, new Set([1])]"],
]


@pytest.mark.parametrize("cells", SAME_AS_IN_AN_ISOLATE, ids=lambda cells: cells[-1][:30])
def test_a_cell_gives_what_an_isolate_gives(node, cells):
    def outcome(cell):
        return (
            cell.exit_code,
            cell.stdout,
            repr(cell.value),
            cell.text,
            getattr(cell.error, "name", 0),
        )

    with Isolate() as isolate:
        expected = outcome(run(isolate, *cells))
    assert outcome(run(node, *cells)) == expected
    run(node, "var { Map, Error } = globalThis")


@pytest.mark.parametrize("language", ["javascript", "typescript"])
def test_errors_have_the_users_lines_and_columns(node, language):
    code = "function fail() {\n  throw Error('no')\n}\nconst y = await 1; fail()"
    heading, inner, outer = run(node, code, language=language).error.traceback.splitlines()
    assert heading == "Error: no" and inner.endswith(">:2:9)") and outer.endswith(">:4:20")
    for code in ("1\n\nlet = = 2", "1\n\nimport 'absent'", "1\n\nimport { absent } from 'fs'"):
        assert ">:3:" in run(node, code, language=language).error.traceback


def test_a_cells_names_do_not_replace_nodes_own(node):
    cells = ["import { setTimeout } from 'timers/promises'; const URL = 1, window = 2"]
    cells += ["[await setTimeout(1, URL), typeof globalThis.URL, globalThis.window ?? 0]"]
    with Room() as room:
        assert run(room, *cells).value == [1, "function", 0]


def test_imports_of_files_and_packages(node):
    assert "npm" in run(node, "require('later')").error.message
    files = {
        "node_modules/later/package.json": '{"main": "lib.js"}',
        "node_modules/later/lib.js": "Object.assign(module.exports, { Hidden: 1, lower: 2 })",
        "node_modules/esm/package.json": '{"type": "module", "exports": {"./sub": "./a.js"}}',
        "node_modules/esm/a.js": "export let n = 0; export const add = () => n++",
        "lib/index.ts": "export * from './shapes.js'; import data from './d.json'; export { data }",
        "lib/shapes.ts": "export interface Shape {}; export enum Kind { Round = 4 }",
        "lib/d.json": "[5]",
        "old.ts": "const six: number = 6; module.exports = six",
    }
    for name, text in files.items():
        node.write_file(name, text)
    imports = """import { Hidden, lower } from "later"; import { n, add } from "esm/sub"
        import { Shape, Kind, data } from "./lib"; import * as os from "node:os" """
    use = """add()
        ;[n, Hidden, lower, require("later").lower, Kind.Round, data, require("./old"), os.EOL]"""
    assert run(node, imports, use, language="ts").value == [1, 1, 2, 2, 4, [5], 6, "\n"]
    assert run(node, "(async () => (await import('esm/sub')).n)()").value == 1


def test_a_file_that_failed_to_load_is_read_again(node):
    node.write_file("outer.ts", "export * from './inner'")
    node.write_file("inner.ts", "\nexport const = 1")
    assert "inner.ts:2" in run(node, "import './outer'").error.traceback
    node.write_file("inner.ts", "export const mended = 1")
    assert run(node, "import { mended } from './outer'; mended").value == 1


def test_servers_and_intervals_go_on_and_their_output_is_not_a_later_cells(node):
    start = """const server = require("http").createServer((_, res) => res.end("up")).listen(0)
        let ticks = 0; const it = setInterval(async () => { await 0; console.log(++ticks) }, 1)"""
    use = """for (const n = ticks; ticks === n; ) await new Promise((r) => setTimeout(r))
        clearInterval(it); console.log("own")
        await (await fetch(`http://127.0.0.1:${server.address().port}`)).text()"""
    cell = run(node, start, use)
    assert (cell.stdout, cell.value) == ("own\n", "up") and cell.background


@pytest.mark.parametrize(
    "loop",
    [
        "for (;;) console.log(steps++)",
        "console.log(); for (;;) try { steps++; await 0 } catch {}",
        "console.log(); for (;;) { steps++; await require('timers/promises').setTimeout(1) }",
        "require('child_process').execSync('echo; exec sleep 1000', { stdio: 'inherit' })",
    ],
)
def test_an_interrupted_cell_stays_stopped(node, loop):
    code = f"var steps = 0; {loop}"
    once = iter([node.interrupt])
    cell = run(node, code, on_stdout=lambda _: next(once, int)())
    assert (cell.exit_code, cell.state_lost) == (130, False)
    later = run(
        node,
        "var seen = steps; await new Promise((r) => setTimeout(r, 20)); console.log(steps - seen)",
    )
    assert later.stdout == "0\n"


def test_an_error_that_an_interrupt_causes_counts_as_the_interrupt(node):
    code = "process.kill(process.pid, 'SIGURG'); throw Error('the child was killed')"
    assert run(node, code).exit_code == 130 and run(node, "throw Error()").exit_code == 1


def test_output_is_ordered_and_bounded(node):
    cell = run(node, "console.log(1); console.error('é\\ud800'); console.log(3); 'x'.repeat(1e5)")
    assert [event.text for event in cell.events[:3]] == ["1\n", "é\ufffd\n", "3\n"]
    assert cell.truncated and cell.value_omitted and cell.ok
    assert run(node, "throw Error('語'.repeat(1e6))").error.name == "Error"
    assert run(node, "fs.readFileSync(0, 'utf8')").value == ""


def test_the_variables_of_a_dead_interpreter_are_reported_lost(room):
    cell = run(room, "const gone = 1", "process.kill(process.pid, 9)")
    assert cell.state_lost and run(room, "typeof gone").value == "undefined"


@pytest.mark.parametrize(("language", "hint"), [("typescript", "nodejs"), ("R", "r-base")])
def test_a_room_without_the_program_says_how_to_add_it(language, hint):
    with Room(env={"PATH": "/workspace"}) as room, pytest.raises(UnsupportedError, match=hint):
        room.run("1", language=language)


@pytest.mark.parametrize("wall", ["isolate", "container"])
def test_the_command_line_runs_typescript_with_its_imports(tmp_path, wall):
    need("node")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/shapes.ts").write_text(
        "export type Side = number\nexport const four: Side = 4"
    )
    (tmp_path / "token.json").write_text('"canary"')
    (tmp_path / "main.ts").write_text(
        """import { four, Side } from "./lib/shapes"
        if (require.main === module) console.log(four as Side, process.argv.slice(2))
        await import("./token.json")"""
    )
    done = cli("run", "--wall", wall, tmp_path / "main.ts", "word")
    assert (done.returncode, done.stdout) == (1, "4 [ 'word' ]\n"), done.stderr
    assert "not copied in: token.json" in done.stderr


def test_a_context_has_its_own_language_folder_and_variables(served):
    need("node")
    http = served.http(served.token())
    room = f"/api/rooms/{http.post('/api/rooms', json={}).json()['id']}"
    http.put(f"{room}/contexts/own", json={"language": "typescript", "cwd": "/tmp"})
    own = http.post(f"{room}/run", json={"context": "own", "code": "let n: 1 = 1; process.cwd()"})
    main = http.post(f"{room}/run", json={"language": "js", "code": "typeof n"})
    http.delete(room)
    assert (own.json()["value"], main.json()["value"]) == ("/tmp", "undefined")
