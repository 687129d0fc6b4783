"""The contenders of the isolate rows."""

import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from sandroom import Isolate, Limits
from sandroom.verify.bench.rows.work import Work, expect, in_checkout

RULE = """
function total(order) { return order.items.reduce((sum, item) => sum + item.n * item.price, 0); }
total({ items: [{ n: 2, price: 15 }, { n: 3, price: 4 }] })"""
# Each takes about as long as the others.
CPU_BOUND = {
    "const f = (n) => (n < 2 ? n : f(n - 1) + f(n - 2)); return f(26)": 121393,
    "let s = 0; for (let i = 0; i < 6e5; i++) s = (s * 31 + i) % 1009; return s >= 0": True,
    "return Array.from({length: 2e4}, (_, i) => (i * 7919) % 2e4).sort((a, b) => a - b)[9]": 9,
    "const a = Array.from({length: 1e4}, (_, i) => ({i, s: `x${i}`}));"
    "return JSON.parse(JSON.stringify(a)).length": 10000,
    "return 'one two, three '.repeat(1e4).replace(/\\w+/g, (w) => w[0]).length": 70000,
}


def whole_isolate() -> Work:
    def work() -> None:
        with Isolate(limits=limits) as isolate:
            expect(isolate.run(RULE).value == 42)

    limits = Limits(gas=10**9)
    yield work


def typescript_isolate() -> Work:
    def work() -> None:
        with Isolate(limits=limits) as isolate:
            expect(isolate.run(code, language="typescript").value == 42)

    limits = Limits(gas=10**9)
    code = Path(__file__).with_name("isolate_cell.ts").read_text()
    work()  # the first in a process loads sucrase
    yield work


def quickjs_rs() -> Work:
    from quickjs_rs import Runtime

    def work() -> None:
        with Runtime() as runtime, runtime.new_context() as context:
            expect(context.eval(RULE) == 42)

    yield work


def mini_racer() -> Work:
    from py_mini_racer import MiniRacer

    def work() -> None:
        with MiniRacer() as context:
            expect(context.eval(RULE) == 42)

    yield work


def with_gas() -> Work:
    def work() -> None:
        for body, result in CPU_BOUND.items():
            expect(isolate.run(f"(() => {{ {body} }})()").value == result)

    with Isolate(limits=Limits(gas=10**12)) as isolate:
        yield work


def without_gas() -> Work:
    """The same guest, built without the step that injects the counting."""
    sources = in_checkout("guest")
    sys.path.insert(0, str(sources))
    gas, guest, quickjs = (import_module(f"isolate.build.{n}") for n in ("gas", "guest", "quickjs"))

    from sandroom.walls.isolate import guest as installed

    with tempfile.TemporaryDirectory() as folder:
        vars(gas)["inject"] = lambda module: None
        guest.build(quickjs.fetch(sources / "vendor"), Path(folder))
        installed.GUEST_FILE, os.environ["SANDROOM_HOME"] = Path(folder, "isolate.wasm"), folder
        yield from with_gas()
