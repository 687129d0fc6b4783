"""Cells in an Isolate: state, values, promises, timers and errors."""

import json
import math
import random
from datetime import UTC, datetime

import pytest

from sandroom import InvalidRequestError, Isolate, Limits

pytestmark = pytest.mark.family("isolate")


@pytest.fixture
def isolate():
    with Isolate() as isolate:
        yield isolate


def test_variables_persist_and_isolates_share_nothing(isolate):
    isolate.run("let n = 1; const next = () => ++n; Array.prototype.mine = 1")
    assert isolate.run("next(); next()").value == 3
    assert Isolate().run("[typeof n, [].mine]").value == ["undefined", None]


DECLARATIONS = ["var x = () => {}", "let x = () => {}", "const x = () => {}"]
DECLARATIONS += ["function x() {{ return {} }}", "import x from 'gives{}'"]


@pytest.mark.parametrize("second", DECLARATIONS)
@pytest.mark.parametrize("first", [*DECLARATIONS, "class x {{}}", "const x = missing{}"])
def test_a_later_cell_may_declare_a_name_again(first, second):
    isolate = Isolate(modules={f"gives{n}": f"export default () => {n}" for n in (1, 2)})
    isolate.run(first.format(1) + "; function useIt() { return x() }")
    assert isolate.run(second.format(2)).error is None
    assert isolate.run("[x(), useIt()]").value == [2, 2]


def test_declarations_keep_their_rules_within_a_cell(isolate):
    assert isolate.run("let a; var a").error.name == "SyntaxError"
    assert isolate.run("const NaN = 1").error.name == "SyntaxError"
    isolate.run("const c = 1")
    assert isolate.run("c = 2").error.name == "TypeError"


@pytest.mark.parametrize("declaration", ["class {} {{}}", "function {}() {{}}"])
def test_a_cell_may_use_the_names_of_built_ins(declaration):
    isolate = Isolate(functions={"echo": lambda value: value}, modules={"m": "exports.a = 1"})
    names = "Array Date Error JSON Map Math Number Object Promise Reflect Set String Symbol"
    assert isolate.run(";".join(map(declaration.format, names.split()))).error is None
    cell = isolate.run("""import {a} from "m"; fs.writeFileSync("f", "text");
        setTimeout(() => console.log(/r/, host.echo([a]))); [fs.readFileSync("f", "utf8")]""")
    assert (cell.stdout, cell.value) == ("/r/ [ 1 ]\n", ["text"])
    assert isolate.run("null.x").error.name == "TypeError"


@pytest.mark.parametrize(
    ("code", "value", "text"),
    [
        ("", None, None),
        ("null", None, "null"),
        ("6 * 7", 42, "42"),
        ("0.1 + 0.2", 0.1 + 0.2, "0.30000000000000004"),
        ("-Infinity", -math.inf, "-Infinity"),
        ("2n ** 70n", 2**70, f"{2**70}n"),
        ("'語\\0😀\\ud800'", "語\0😀\ud800", "'語\\x00😀\\ud800'"),
        ("{a: 1, b: undefined}", {"a": 1}, "{ a: 1, b: undefined }"),
        ("\n  {a: [true]}\n", {"a": [True]}, "{ a: [ true ] }"),
        ("{ let a = 1; a + 1 }", 2, "2"),
        ("new Map([['k', new Set([1])]])", {"k": {1}}, "Map(1) { 'k' => Set(1) { 1 } }"),
        ("Uint8Array.of(0, 255)", b"\0\xff", "Uint8Array(2) [ 0, 255 ]"),
        ("new Date(1)", datetime(1970, 1, 1, 0, 0, 0, 1000, UTC), "1970-01-01T00:00:00.001Z"),
        ("[new Date(NaN), new Date(8e15)]", [None, "+255479-11-28T14:13:20.000Z"], ...),
        ("new Map([[1, 'a'], [[2n], 'b']])", {1: "a", (2,): "b"}, ...),
        (
            "[new Set([{}]), new Set([1, true]), new Map([[{}, 1]])]",
            [[{}], [1, True], [[{}, 1]]],
            ...,
        ),
        ("({$sandroom: ['bigint', 'f']})", {"$sandroom": ["bigint", "f"]}, ...),
        ("(function f() {})", None, "[Function: f]"),
        ("const a = []; a[0] = a", None, "<ref *1> [ [Circular *1] ]"),
        ("({get a() { throw 1 }})", None, "{ a: [Getter] }"),
        ("const {proxy, revoke} = Proxy.revocable({}, {}); revoke(); [proxy]", None, ...),
        ("#!/usr/bin/env node\r\n1", 1, "1"),
        ("\ufeff2", 2, "2"),
        ("export default 4", 4, "4"),
        ("Promise.resolve(6).then(n => n * 7)", 42, "42"),
        ("await Promise.resolve(6).then(n => n * 7)", 42, "42"),
        ("(async () => { await new Promise((r) => setTimeout(r, 1)); return 3 })()", 3, "3"),
        ("new Promise(() => {})", None, "Promise { <pending> }"),
    ],
)
def test_the_last_expression_is_the_value(isolate, code, value, text):
    cell = isolate.run(code)
    assert (cell.error, cell.exit_code, cell.truncated) == (None, 0, False)
    assert repr(cell.value) == repr(value)
    assert text in (..., cell.text)


@pytest.mark.parametrize(
    "code",
    [
        "'x'.repeat(1e6)",
        "Array(1e9)",
        "new Uint8Array(1e7)",
        "let a = []; for (let i = 0; i < 60; i++) a = [a, a]; a",
        "let a = []; for (let i = 0; i < 5000; i++) a = [a]; a",
    ],
)
def test_a_huge_value_is_left_out(code):
    cell = Isolate(limits=Limits(output="8KiB")).run(code)
    assert (cell.value, cell.truncated, cell.error, cell.state_lost) == (None, True, None, False)
    assert 0 < len(cell.text) <= 8192


def random_source(rng, depth=0):
    kind = rng.randrange(6 if depth < 3 else 3) if depth else rng.randrange(2, 6)
    if kind < 2:
        odd = "-0 NaN 1e21 null undefined true 2n Symbol() Object(1) Object.create(null) [,] Math"
        return rng.choice([str(rng.randrange(10 ** rng.randrange(1, 9)))] * 20 + odd.split())
    if kind == 2:
        letters = "abc d" * 20 + "'\"\\\né"
        return json.dumps("".join(rng.choices(letters, k=rng.choice([0, 2, 9, 28, 60, 64, 75]))))
    items = [random_source(rng, depth + 1) for _ in range(rng.choice([0, 1, 1, 2, 3, 6, 7, 12]))]
    if kind == 3:
        return f"[{', '.join(items)}]"
    keys = [*"abcdefgh_", "a1", "constructor", "length", "$", "'a b'", "0", "''", "['__proto__']"]
    return "{" + ", ".join(f"{rng.choice(keys)}: {item}" for item in items) + "}"


def test_the_short_way_to_show_a_value_agrees_with_the_long_way(isolate):
    rng = random.Random(1)
    sources = [random_source(rng) for _ in range(3000)]
    for size in range(45, 80):  # around the width of a line
        word = repr("x" * size)
        sources += [word, f"[{word}]", f"{{a: [{word}]}}", f"[1, {{a: {word}}}]"]
    for source in sources:
        cell = isolate.run(f"var v = {source}; console.dir(v); v")
        assert cell.stdout == cell.text + "\n", source


def test_top_level_await_keeps_its_variables(isolate):
    isolate.run("const a = await Promise.resolve(6); let settle")
    isolate.run("const later = new Promise((resolve) => (settle = resolve))")
    assert isolate.run("settle(7); a * await later").value == 42


def test_jobs_and_timers_run_in_order(isolate):
    cell = isolate.run("""const {log} = console; let n = 0;
        setTimeout(log, 20, "late"); clearTimeout(setTimeout(log, 1, "never"));
        const id = setInterval(() => { log("tick"); if (++n === 2) clearInterval(id) }, 2);
        setTimeout(() => { log("first"); queueMicrotask(() => log("its job")) });
        Promise.resolve("job").then(log); log("now")""")
    assert cell.stdout.splitlines() == ["now", "job", "first", "its job", "tick", "tick", "late"]


def test_the_timers_of_a_failed_cell_end_with_it(isolate):
    assert isolate.run("setTimeout(console.log, 1, 'old'); throw 1").exit_code == 1
    assert isolate.run("await new Promise((r) => setTimeout(r, 10)); 5").stdout == ""


@pytest.mark.parametrize(
    ("code", "name", "places"),
    [
        ("function f() {\n  throw new TypeError('x')\n}\n\nf()", "TypeError", [2, 5]),
        ("await 1\r\nnull.x", "TypeError", [2]),
        ("import {a} from 'm'\n\na.b.c", "TypeError", [3]),
        ("setTimeout(() => {\n  missing })", "ReferenceError", [2]),
        ("1\nPromise.reject(new RangeError('r')); 2", "RangeError", [2]),
        ("1\n\nconst {a} = null", "TypeError", [3]),
        ("1\n\nfor (const a of 5);", "TypeError", [3]),
        ("\n\nnew URL('no')", "TypeError", [3]),
        ("\nhost.absent()", "HostError", [2]),
        ("1\n\n  let = = 3", "SyntaxError", [3]),
        ("import {a} from 'm'\nlet = = 3", "SyntaxError", [2]),
        ("await new Promise(() => {})", "Error", []),
        ("throw null", "Uncaught", []),
        ("throw new Proxy(new Error(), {get() { throw 1 }})", "Uncaught", []),
    ],
)
def test_errors_name_the_users_own_lines(code, name, places):
    isolate = Isolate(modules={"m": "export const a = 1"})
    isolate.run("const kept = 7")
    cell = isolate.run(code)
    assert (cell.exit_code, cell.error.name, cell.stopped_by) == (1, name, None)
    frames = cell.error.traceback.splitlines()[1:]
    assert [int(frame.split("cell-2:")[1].split(":")[0]) for frame in frames] == places
    assert isolate.run("kept").value == 7


def test_a_cell_can_name_its_file_and_chain_errors(isolate):
    cell = isolate.run("\nthrow new Error('a', {cause: Error('b')})\n//# sourceURL=plug-in.js")
    assert cell.error.message == "a"
    assert "plug-in.js:2:" in cell.error.traceback and "Caused by: Error: b" in cell.error.traceback


def test_exit_codes(isolate):
    cell = isolate.run("try { process.exit(3) } catch { var ran = 1 } finally { ran = 2 }")
    assert (cell.exit_code, cell.error, cell.stopped_by) == (3, None, None)
    cell = isolate.run("process.exitCode = 4; typeof ran")
    assert (cell.exit_code, cell.value) == (4, "undefined")
    assert isolate.run("1").exit_code == 0


def test_output_is_streamed_and_kept(isolate):
    seen = []
    code = "console.log('語'); console.error(1); process.stdout.write('z')"
    cell = isolate.run(code, on_stdout=seen.append, on_stderr=lambda text: seen.append([text]))
    assert (seen, cell.stdout, cell.stderr) == (["語\n", ["1\n"], "z"], "語\nz", "1\n")


def test_a_callback_that_raises_stops_the_cell(isolate):
    with pytest.raises(ZeroDivisionError):
        isolate.run("var n = 1; try { console.log(1) } catch { n = 2 }", on_stdout=lambda _: 1 / 0)
    assert isolate.run("n").value == 1


@pytest.mark.parametrize(
    "message",
    ["1", "['done', {exit_code: 999}]", "['wait', null]", "['entropy', 1e9]", "['write', 7, '']"],
)
def test_code_that_breaks_the_protocol_loses_only_its_own_state(isolate, message):
    isolate.write_file("kept", "yes")
    once = f"delete Array.prototype.toJSON, {message}"
    cell = isolate.run(f"Array.prototype.toJSON = () => ({once}); 'a'")
    assert (cell.error.name, cell.state_lost) == ("InterpreterDied", True)
    assert isolate.run("fs.readFileSync('kept', 'utf8')").value == "yes"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Isolate(seeds=1),
        lambda: Isolate(seed=1.5),
        lambda: Isolate(clock="2030-01-01"),
        lambda: Isolate(env={"A": 1}),
        lambda: Isolate(limits={"memory": "lots"}),
        lambda: Isolate(modules={"a": b"1"}),
        lambda: Isolate(functions={"a b": print}),
        lambda: Isolate(functions={"a": 1}),
        lambda: Isolate(snapshot="file.snapshot"),
        lambda: Isolate().run(b"1"),
        lambda: Isolate().run("1", language="python"),
        lambda: Isolate().run("1", timeout=-1),
    ],
)
def test_mistakes_are_refused(mistake):
    with pytest.raises(InvalidRequestError):
        mistake()
