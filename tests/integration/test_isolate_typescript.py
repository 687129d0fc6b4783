"""TypeScript cells and modules in an isolate."""

import asyncio

import pytest

from sandroom import AsyncIsolate, Isolate, Limits, Room
from sandroom.walls.isolate import typescript

pytestmark = pytest.mark.family("isolate")

MODULES = {
    "lib/shapes.ts": """
        import { Unused } from "./absent";
        export interface Shape { sides: number }
        export enum Kind { Round, Square = 4 }
        export class Box<T> { constructor(readonly item: T) {} }
        export let count = 0;
        export const bump = (): number => ++count;
        export const fail = (value: any): void => value.missing.key;""",
    "old.cts": "import shapes = require('./lib/shapes'); export = shapes.Kind.Square",
    "bad.ts": "export const a = 1;\n\nlet b: = 2",
}
# Each level doubles the parser's work.
BACKTRACKS = "(a = " * 40 + "1" + ") => 1" * 40


def run(code, isolate=None, **options):
    return (isolate or Isolate(modules=MODULES)).run(code, language="typescript", **options)


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("const a = { n: 1 } satisfies object; (a as any).n! + <number>2", 3),
        ("enum A { X, Y = X + 5, Z }; [A.Z, A[5]]", [6, "Y"]),
        ("const enum A { X = 'x', Y = X, Z = `z` }; Object.values(A)", ["x", "x", "z"]),
        ("enum A { A } enum A { Y = A.A + 3 }; [A.A, A.Y]", [0, 3]),
        (
            """abstract class A { declare d: 1; abstract f(): void; constructor(public x = 1) {} }
            class B extends A implements A {
              y?: number; static #n: number = 2;
              constructor(private readonly z: number) { super() }
              override f(): void; override f(a?: 1) {}
            }
            Object.keys(new B(3)).sort()""",
            ["x", "y", "z"],
        ),
        ("const f = async <\nT,\n>(a: T)\n: Promise<\nT> => a; await f<number>(4)", 4),
        ("let a: Map<string, Set<1>>= new Map(); a?.size ?? 1", 0),
        ("const a = 1\ninterface I {}\n[2].map((n) => n + a)", [3]),
        ("const f = String\ntype T = 1;\n(f)(2)", "2"),
        ("const f = String\nimport type T from 'absent'\n(f)(2)", "2"),
        ("class A { a = 1\n private ['b'] = 2\n c: 3\n *d() {} }; new A().b", 2),
        ("namespace N.M { export type T = 1; namespace O { interface I {} } } 5", 5),
        ("declare namespace N { const a: 1 } declare global { var b: 1 } 5", 5),
        ("{ a: 1 as number, b: 2 }", {"a": 1, "b": 2}),
        ("export const a: number = 1; export type T = 1", {"a": 1}),
        ("import { Shape, Kind, type X } from './lib/shapes.js'; let s: Shape; Kind[4]", "Square"),
        ("import four from 'old'; four", 4),
        ("(await import('lib/shapes.ts')).bump()", 1),
        ("[/@a/.test(`@a`), '@']", [True, "@"]),
        ("[1].map((id) => <any>{ id })", [{"id": 1}]),
        ("const f = (): object => <A><B<C>>{ a: <1>1, b: 2 }!\nf()", {"a": 1, "b": 2}),
        ("const o = { a: 1 }; (<any>o).a++; <any>o.a++; type T = 1; <T>o.a", 3),
        ("function f() { return <any>\n5 }; f()", 5),
        ("function f() { return <\nT,\n>(a: T) => a }; f()(5)", 5),
        ("function* f() { yield <T>\n(a: T) => a }; f().next().value(5)", 5),
        ("[2 * 3 as number + 1, 1 + 2 as number - 1, 6 === 2 as number * 3]", [7, 2, True]),
        ("", None),
    ],
)
def test_what_runs(code, value):
    cell = run(code)
    assert (cell.error, cell.value) == (None, value)


@pytest.mark.parametrize(
    ("code", "message", "place"),
    [
        ("type T = `a\n${1}`;\nconst a: T = (null as any).b", "null", "cell-1:3:"),
        ("enum A {\nX,\nY }\n\nthrow new Error('mine')", "mine", "cell-1:5:"),
        ("let a = 1;\n\nconst b: number[] = [1 2];", "Unexpected token", "cell-1:3:24"),
        ("1;\nlet a: = 1\n//# sourceURL=main.ts", "Unexpected token", "main.ts:2:"),
        ("namespace N {\nexport const a = 1 }", "namespace with values", "cell-1:2:"),
        ("export module N { namespace M {\nf() } }", "namespace with values", "cell-1:2:"),
        ("\n1 + 2 as unknown as number * 3", "Put parentheses", "cell-1:2:"),
        ("\n2 ** 3 as number ** 2", "Put parentheses", "cell-1:2:"),
        ("\n@sealed class A {}", "Decorators", "cell-1:2:"),
        ("class A {\n@log f() {} }", "Decorators", "cell-1:2:"),
        ("class A { f(\n@inject a) {} }", "Decorators", "cell-1:2:"),
        ("import { fail } from 'lib/shapes'; fail({})", "undefined", "lib/shapes.ts:8:"),
        ("import { a } from 'bad'; a", "Unexpected token", "bad.ts:3:"),
        ("require('bad')", "Unexpected token", "bad.ts:3:"),
        ("import { Box } from 'absent'", "Cannot find module", ""),
    ],
)
def test_errors_are_results_with_the_users_lines(code, message, place):
    cell = run(code)
    assert (cell.exit_code, cell.state_lost) == (1, False)
    assert message in cell.error.message and place in cell.error.traceback


def test_a_later_cell_can_use_what_an_earlier_one_only_imported():
    isolate = Isolate(modules=MODULES)
    assert run("import { Box, Shape, bump, count } from 'lib/shapes'; enum A { X }", isolate).ok
    cell = run("enum A { Y }; bump(); [new Box(count).item, Object.keys(A)]", isolate)
    assert cell.value == [1, ["0", "Y"]]


def test_stripping_is_not_charged_to_the_cell():
    types = "".join(f"type T{n} = {{a: 1}};" for n in range(200))
    stripped = ";".ljust(len(types))
    assert run(types, Isolate()).gas_used == Isolate().run(stripped).gas_used


def test_a_source_leaves_nothing_for_the_next():
    run("const secret: string = 'CANARY'")
    used = typescript._idle[-1]
    assert b"CANARY" in used.read(0, used.size)
    run("1")
    assert typescript._idle[-1] is used and b"CANARY" not in used.read(0, used.size)


def test_stripping_is_bounded(monkeypatch):
    isolate = Isolate(limits=Limits(memory="1MiB"))
    isolate.run("var kept = 1")
    monkeypatch.setattr(typescript, "_GAS", 10**15)
    assert run(BACKTRACKS, isolate, timeout=0.05).stopped_by == "timeout"
    monkeypatch.setattr(typescript, "_LEAST_MEMORY", 0)
    assert "too large" in run("1;" * 50_000, isolate).error.message
    monkeypatch.setattr(typescript, "_GAS", 10**6)
    assert "too deeply nested" in run(BACKTRACKS, isolate).error.message
    assert run("[" * 20_000, isolate).error.name == "RangeError"
    assert run("kept as number", isolate).value == 1


def test_every_handle_takes_the_language():
    async def in_async_isolate():
        async with AsyncIsolate() as isolate:
            return await isolate.run("1 as number", language="TS")

    assert asyncio.run(in_async_isolate()).value == 1
    with Room(wall="isolate") as room:
        assert room.run("a as number", language="typescript", inputs={"a": 2}).value == 2
