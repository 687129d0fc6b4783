"""An isolate's limits, which its code can neither catch nor outrun."""

import functools
import json
import time
from types import SimpleNamespace

import pytest
from support import must, need

from sandroom import Isolate, Limits, LimitUnenforceableError, RoomClosedError
from sandroom.walls.isolate import guest, machine

pytestmark = pytest.mark.family("isolate")

TOOLS = """const N = 30000, {log} = console, {bind} = Function.prototype; var kept = 7;
const chain = (link, add) => { for (let i = 0; i < N; i++) link = add(link); return link };
const bound = (f) => (delete (f = bind.call(f)).name, f);
const proxies = (target) => chain(target, (inner) => new Proxy(inner, {}));"""
TOO_DEEP = r"""
function      const f = () => f() + 1; f()
constructor   class A { constructor() { new A() } }; new A()
field         class A { a = new A() }; new A()
subclasses    new (chain(class {}, (C) => class extends C {}))()
getter        ({get a() { return this.a }}).a
setter        ({set a(v) { this.a = v }}).a = 1
toString      `${{toString() { return `${this}` }}}`
valueOf       ({valueOf() { return this + 1 }}) + 1
apply         const f = (...a) => f.apply(null, a); f(1)
construct     function F() { Reflect.construct(F, []) }; new F()
bound         chain(() => 1, (f) => bound(f))()
instanceof    ({}) instanceof chain(Object, (f) => bound(f))
bareInstance  ({}) instanceof chain(Object, (f) => Object.setPrototypeOf(bound(f), null))
map           const f = () => [1].map(f); f()
sort          const f = () => [1, 2].sort(f); f()
typedSort     const f = () => new Uint8Array(2).sort(f); f()
replace       const f = () => "a".replace(/a/, f); f()
reviver       const f = () => JSON.parse("1", f); f()
toJSON        const o = {toJSON: () => JSON.stringify(o)}; o.toJSON()
eval          const f = () => eval("f()"); f()
Function      globalThis.f = () => Function("f()")(); f()
executor      const f = () => new Promise(f); f()
async         const f = async () => f(); await f()
generator     function* g() { yield* g() }; g().next()
spread        function* g() { [...g()] }; g().next()
asyncGen      async function* g() { yield* g() }; await g().next()
dispose       const f = () => { using x = {[Symbol.dispose]: f} }; f()
inspect       const o = {[Symbol.for("nodejs.util.inspect.custom")]: () => log(o)}; log(o)
join          `${chain([], (a) => [a])}`
flat          chain([], (a) => [a]).flat(Infinity)
stringify     JSON.stringify(chain([], (a) => [a]))
stringifyKeys JSON.stringify(chain({}, (a) => ({a})))
parseArrays   JSON.parse("[".repeat(N))
parseObjects  JSON.parse('{"a":'.repeat(N))
revive        JSON.parse("[0, 0]", function (k, v) { this[1] = chain([], (a) => [a]) })
parentheses   eval("(".repeat(N / 10) + "1")
brackets      eval("a = " + "[".repeat(N / 10))
braces        eval("{".repeat(N))
objects       eval("a = " + "{a:".repeat(N / 10))
calls         eval("a(".repeat(N))
members       eval("a[".repeat(N))
unary         eval("!".repeat(N) + "1")
new           eval("new ".repeat(N) + "A")
power         eval("2**".repeat(N) + "1")
assignment    eval("a=".repeat(N) + "1")
conditional   eval("a?b:".repeat(N) + "1")
arrows        eval("a=>".repeat(N) + "1")
functions     eval("function f(){".repeat(N))
defaults      eval("function f(a=".repeat(N / 10))
classes       eval("(" + "class extends ".repeat(N))
methods       eval("class A{m(){".repeat(N))
templates     eval("`${".repeat(N))
ifs           eval("if(a);else ".repeat(N))
loops         eval("for(a of b)".repeat(N))
groups        RegExp("(?:".repeat(N))
lookbehinds   RegExp("(?<=".repeat(N))
regexClasses  RegExp("[".repeat(N), "v")
regexMinus    RegExp("[a--".repeat(N), "v")
regexLiteral  eval(`/${"(?:".repeat(N)}/`)
proxyGet      proxies({}).a
proxySet      proxies({}).a = 1
proxyHas      "a" in proxies({})
proxyDelete   delete proxies({}).a
proxyKeys     Reflect.ownKeys(proxies({}))
proxyDescribe Reflect.getOwnPropertyDescriptor(proxies({}), "a")
proxyDefine   Reflect.defineProperty(proxies({}), "a", {})
proxyProto    Reflect.getPrototypeOf(proxies({}))
proxySetProto Reflect.setPrototypeOf(proxies({}), null)
proxyIsOpen   Reflect.isExtensible(proxies({}))
proxyClose    Reflect.preventExtensions(proxies({}))
proxyCall     proxies(() => 1)()
proxyNew      new (proxies(class {}))()
proxyIsArray  Array.isArray(proxies([]))
proxyHandlers chain({}, (handler) => new Proxy({}, handler)).a
proxyParents  chain({}, (o) => Object.create(new Proxy(o, {}))).a = 1
iteratorMap   chain([1].values(), (i) => i.map((x) => x)).next()
iteratorDrop  chain([1].values(), (i) => i.drop(0)).next()
iteratorFlat  chain([1].values(), (i) => [i].values().flatMap((x) => x)).next()
iteratorClose chain([1].values(), (i) => i.take(1)).return()
iteratorWrap  chain([1].values(), (i) => Iterator.from({next: i.next.bind(i)})).next()
concat        chain([1].values(), (i) => Iterator.concat(i)).next()
zip           chain([1].values(), (i) => Iterator.zip([i])).next()
"""
ONLY_LONG = r"""
list          chain(null, (next) => ({next}))
closures      chain(null, (f) => () => f)
maps          chain(null, (m) => new Map([[1, m]]))
prototypes    chain(null, (o) => Object.create(o)).a
promises      await chain(Promise.resolve(), (p) => p.then(() => 1))
resolutions   await chain(Promise.resolve(), (p) => new Promise((resolve) => resolve(p)))
suspended     chain(null, (held) => (function* (held) { yield () => held })(held).next().value)
awaiting      chain(new Promise(() => {}), async (p) => await p)
weakObjects   const m = new WeakMap(); chain({}, (v, k = {}) => (m.set(k, v), k))
weakSymbols   const m = new WeakMap(); chain(Symbol(), (v, k = Symbol()) => (m.set(k, v), k))
cycle         { const a = {}; a.last = chain(a, (next) => ({next})) } chain(0, (x) => [x])
realm         Reflect.construct(Object, [], chain(Object, (f) => bound(f)))
backtracking  /^(?:a|b)*$/.test("ab".repeat(N))
sum           eval("1+".repeat(N) + "1")
causes        log(chain(null, (cause) => new Error("e", {cause})))
"""
# The least of a host: it grants all fuel, and prints the gas of each case, or what it threw.
NODE_HOST = """
const fs = require("fs"), [tools, cases] = JSON.parse(fs.readFileSync(0));
const module = new WebAssembly.Module(fs.readFileSync(process.argv[1]));
console.log(JSON.stringify(cases.map((code) => {
  let waiting;
  const box = () => new Int32Array(guest.memory.buffer, address, 6);
  const guest = new WebAssembly.Instance(module, {sandroom: {host() {
    const [kind, fuel, , , data] = box();
    if (kind === 2) new Uint8Array(guest.memory.buffer).set(waiting, data);
    if (kind === 3) waiting = Buffer.from("null");
    box().set([0, fuel, 0, waiting.length]);
  }}}).exports, address = guest.mailbox();
  try {
    for (const source of [tools, code]) {
      waiting = Buffer.from(JSON.stringify(["run", source, 10485760, false]));
      box().set([0, 2e9, 0, waiting.length, 0, 2048]);
      guest.enter();
    }
    return 2e9 - box()[1];
  } catch (error) { return `${error}` }
})));
"""


def guarded(code):
    return f"try {{ {code}; 0 }} catch (error) {{ kept = error.name }} finally {{ kept += 1 }}"


def table(text):
    lines = (line.split(None, 1) for line in text.strip().splitlines())
    return {name: guarded(code) for name, code in lines}


@functools.cache  # the comparison with Node needs the same runs again
def after_tools(code):
    """(the cell, what became of `kept`)."""
    with Isolate() as isolate:
        isolate.run(TOOLS)
        return isolate.run(code), isolate.run("globalThis.kept").value


@pytest.mark.parametrize("kind", table(TOO_DEEP))
def test_an_overflow_is_a_range_error_that_catch_gets(kind):
    cell, kept = after_tools(table(TOO_DEEP)[kind])
    if kind == "executor":  # a promise takes the error, and nothing handles that promise
        assert (cell.error.name, kept) == ("RangeError", 8)
    else:
        assert (cell.error, kept) == (None, "RangeError1")


@pytest.mark.parametrize("kind", table(ONLY_LONG))
def test_long_chains_need_no_stack(kind):
    cell, kept = after_tools(table(ONLY_LONG)[kind])
    assert (cell.error, kept) == (None, 8)


@pytest.mark.parametrize("compiler", ["--liftoff-only", "--no-liftoff"])
def test_recursion_ends_at_the_same_point_under_node(compiler):
    need("node")
    cases = table(TOO_DEEP) | table(ONLY_LONG)
    # Node's default is 984. The difference is left for the program that calls.
    command = ["node", compiler, "--stack-size=850", "-e", NODE_HOST, guest.GUEST_FILE]
    theirs = json.loads(must(*command, input=json.dumps([TOOLS, list(cases.values())])))
    ours = {kind: after_tools(code)[0].gas_used for kind, code in cases.items()}
    assert dict(zip(cases, theirs, strict=True)) == ours


# Each kind of plain call, which must do the same in a frame on the heap as in any other.
PLAIN_CALLS = {
    "function": "const f = (n) => n && f(n - 1) + 1",
    "method": "const o = {a: 1, f(n) { return n && this.f(n - 1) + this.a }}, f = (n) => o.f(n)",
    "tail": "function f(n, sum = 0) { if (!n) return sum; return f(n - 1, sum + 1) }",
    "tailMethod": """const f = (n) => o.f(n, 0),
        o = {f(n, sum) { if (!n) return sum; return this.f(n - 1, sum + 1) }}""",
    "arguments": "function f(n) { return n && f(n - 1, 1, 2) + (arguments[1] ?? 1) }",
    "rest": "const f = (n, ...rest) => n && f(n - 1, 1) + (rest[0] ?? 1)",
    "closures": """let last; function f(n) {
        let v = 0; const get = () => v; if (n) f(n - 1), v = last() + 1; last = get; return v }""",
    "throws": """const f = (n) => { try { g(n) } catch (sum) { return sum } },
        g = (n) => { try { if (n) g(n - 1) } catch (sum) { throw sum + 1 } throw 0 }""",
    "builtIns": "const f = (n) => n && 1 + (n % 100 ? f(n - 1) : [n - 1].map(f)[0])",
    "generator": """function* g(n) { yield f(n); yield 1 }
        const f = (n) => n && (n % 100 ? f(n - 1) + 1 : g(n - 1).reduce((a, b) => a + b))""",
    "new": """function A(n) { this.n = f(n); this.n += new.target === A }
        const f = (n) => n && (n % 100 ? f(n - 1) + 1 : new A(n - 1).n)""",
}


@pytest.mark.parametrize("kind", PLAIN_CALLS)
def test_nine_thousand_plain_calls_fit_again_and_again(kind):
    isolate = Isolate(limits=Limits(memory="8MiB"))
    cell = isolate.run(f"{PLAIN_CALLS[kind]}; Array.from({{length: 10}}, () => f(9000))")
    assert (cell.error, cell.value) == (None, [9000] * 10)


@pytest.mark.parametrize("names", [0, 40, 2000])
def test_a_deep_cell_that_is_stopped_keeps_the_state(names):
    isolate = Isolate(limits=Limits(gas=20_000_000))
    declared = "".join(f"let v{n};" for n in range(names))
    code = f"var kept = 7; (function f() {{ {declared} try {{ f() }} catch {{ for (;;); }} }})()"
    assert (isolate.run(code).stopped_by, isolate.run("kept").value) == ("gas", 7)


def test_the_clock_and_rejections_work_on_a_full_stack():
    cell = Isolate(clock=5).run("""const p = Promise.reject(1), nothing = () => {};
        (function f() { try { return f() } catch { p.catch(nothing); return Date.now() } })()""")
    assert (cell.error, cell.value) == (None, 5000)


@pytest.mark.parametrize(("length", "error"), [(200, None), (5000, "RangeError")])
def test_a_chain_of_imports(length, error):
    modules = {f"m{n}": f"export * from 'm{n + 1}'" for n in range(length)}
    cell = Isolate(modules=modules | {f"m{length}": "export let a"}).run("import {a} from 'm0'")
    assert (cell.error and cell.error.name, cell.state_lost) == (error, False)


ENDLESS = [
    "for (;;);",
    "for (;;) try { for (;;); } catch {} finally { continue }",
    "/(a+)+$/.test('a'.repeat(60) + 'b')",
    "const spin = () => Promise.resolve().then(spin).catch(spin); await spin()",
    "for (;;) await (async () => { for (;;); })().catch(() => {})",
    "for (;;) new Promise(() => { for (;;); })",
    "for await (const _ of (async function* () { for (;;) yield })());",
    "using _ = {[Symbol.dispose]() { kept = 0 }}; for (;;);",
    "[1, 2].sort(() => { for (;;); })",
    "await new Promise(() => setInterval(() => chain(0, Number)))",
    "for (;;) log()",
    "for (;;) try { host.absent() } catch {}",
]
# Each is one long step inside a built-in, which may have to be cut off with the state.
LONG_STEPS = [
    "'a'.repeat(4e6).indexOf('a'.repeat(2e6) + 'b')",
    "Array.prototype.indexOf.call({length: 2 ** 53 - 1}, 1)",
    "Array.prototype.copyWithin.call({length: 2 ** 53 - 1}, 0, 1)",
    "const n = (1n << 1000000n) - 1n; for (;;) n.toString()",
    "const a = new Float64Array(4e6); for (;;) a.fill(1, 9).reverse().sort()",
    "const a = new Uint8Array(3e7); for (;;) a.copyWithin(1, 0)",
    "const a = Array(1e6).fill(1); for (;;) a.sort()",
]
STOPS = {"gas": {"gas": 3_000_000}, "timeout": {"timeout": 0.1}}


@pytest.mark.parametrize("limit", STOPS)
@pytest.mark.parametrize("code", ENDLESS)
def test_endless_code_is_stopped_and_keeps_the_state(code, limit, monkeypatch):
    printed = []  # no timeout runs out before the cell has begun
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() if printed else 0)
    monkeypatch.setattr(machine, "time", clock)
    with Isolate(limits=Limits(gas=STOPS[limit].get("gas"))) as isolate:
        isolate.run(TOOLS)
        options = {"timeout": STOPS[limit].get("timeout"), "on_stdout": printed.append}
        cell = isolate.run("log('word');" + guarded(code), **options)
        assert (cell.stopped_by, cell.exit_code, cell.state_lost) == (limit, 137, False)
        assert cell.stdout.startswith("word\n")
        assert isolate.run("kept").value == 7


@pytest.mark.parametrize("limit", STOPS)
@pytest.mark.parametrize("code", LONG_STEPS)
def test_built_ins_do_not_outrun_a_limit(code, limit):
    with Isolate(limits=Limits(gas=STOPS[limit].get("gas"))) as isolate:
        isolate.run(TOOLS)
        cell = isolate.run(guarded(code), timeout=STOPS[limit].get("timeout"))
        assert cell.stopped_by == limit
        assert isolate.run("globalThis.kept").value == (None if cell.state_lost else 7)


@pytest.mark.parametrize(
    "code",
    [
        "({get a() { for (;;); }})",
        "throw Object.defineProperty(new Error(), 'message', {get() { for (;;); }})",
        "Error.prepareStackTrace = () => { for (;;); }; null.x",
    ],
)
def test_reporting_a_result_is_metered_too(code):
    assert Isolate(limits=Limits(gas=1_000_000)).run(code).stopped_by == "gas"


def test_gas_is_exact_and_for_each_cell():
    code = "for (let i = 0; i < 1e6; i++);"
    needed = Isolate().run(code).gas_used
    assert Isolate(limits=Limits(gas=needed)).run(code).stopped_by is None
    cell = Isolate(limits=Limits(gas=needed - 1)).run(code)
    assert (cell.stopped_by, cell.gas_used) == ("gas", needed - 1)
    isolate = Isolate(limits=Limits(gas=needed * 3 // 2))
    assert [isolate.run(code).stopped_by for _ in range(3)] == [None] * 3


def test_a_timer_does_not_outlast_the_timeout():
    assert Isolate().run("setTimeout(() => {}, 1e9)", timeout=0.05).stopped_by == "timeout"


@pytest.mark.parametrize(
    "code",
    [
        "const all = []; for (;;) all.push({})",
        "new ArrayBuffer(2 ** 31 - 1)",
        "'x'.repeat(1e8)",
        "const spin = () => Promise.resolve().then(spin); await spin()",
        "for (;;) setTimeout(log, 1e6)",
        "/^(?:a|b)*$/.test('ab'.repeat(1e6))",
    ],
)
def test_memory_is_limited_and_the_next_cell_works(code):
    with Isolate(limits=Limits(memory="8MiB")) as isolate:
        isolate.write_file("file", "kept")
        assert isolate.run(TOOLS + "new ArrayBuffer(7 << 20).byteLength").value == 7 << 20
        cell = isolate.run("log('word');" + guarded(code))
        assert (cell.stopped_by, cell.state_lost, cell.stdout) == ("memory", True, "word\n")
        after = isolate.run("[typeof kept, fs.readFileSync('file', 'utf8')]")
        assert after.value == ["undefined", "kept"]


@pytest.mark.parametrize(
    "step",
    [
        "new Uint8Array((i * 7919) % 50000)",
        "const a = {text: 'x'.repeat(i % 900)}; a.self = a",
        "const a = {data: new Uint8Array(20000)}; a.self = a",
        "ring[i % 97] = Array((i * 31) % 300).fill(i)",
        "ring[0] = {['key' + i]: Symbol()}",
        "await new Promise((resolve) => resolve([i]))",
        "clearTimeout(setTimeout(() => {}, 1e6))",
    ],
)
def test_allocating_and_freeing_stays_flat(step):
    cell = Isolate(limits=Limits(memory="2MiB")).run(
        f"const ring = []; for (let i = 0; i < 40000; i++) {{ {step} }}; 'done'"
    )
    assert (cell.stopped_by, cell.value) == (None, "done")


@pytest.mark.parametrize("garbage", ["{}", "{data: new Uint8Array(20000)}"])
def test_cycles_are_collected_before_the_limit_is_reached(garbage):
    cell = Isolate(limits=Limits(memory="16MiB")).run(f"""const live = new Uint8Array(14 << 20);
        for (let i = 0; i < 1e5; i++) {{ const a = {garbage}; a.self = a }}; 'done'""")
    assert cell.value == "done"


@pytest.mark.parametrize(
    "code",
    ["[{b: 'c'}]", "null.x", "for (;;);", "(function f() { f() })()", "a b", "import a from 'm'"],
)
def test_many_cells_stay_flat(code):
    isolate = Isolate(limits=Limits(memory="256KiB", gas=400_000), modules={"m": "exports.a = 1"})
    assert not any(isolate.run(code).state_lost for _ in range(1500))


def test_output_is_capped_and_the_cell_goes_on():
    cell = Isolate(limits=Limits(output=4096)).run(
        "for (let i = 0; i < 3000; i++) console.log(i); console.error('語'.repeat(1e6)); 5"
    )
    assert (len(cell.stdout_bytes), len(cell.stderr_bytes)) == (4096, 4096)
    assert (cell.truncated, cell.value, cell.exit_code) == (True, 5, 0)


def test_a_lifetime_ends_the_isolate(monkeypatch):
    born = time.monotonic()
    with monkeypatch.context() as patch:  # so that the cell starts within the lifetime
        patch.setattr("sandroom.sdk.handles.isolate.time", SimpleNamespace(monotonic=lambda: born))
        isolate = Isolate(limits=Limits(lifetime=0.2, timeout="unlimited"))
        assert isolate.run("for (;;);").stopped_by == "timeout"
    with pytest.raises(RoomClosedError, match="lifetime"):
        isolate.run("1")


def test_part_of_a_core_is_refused():
    with pytest.raises(LimitUnenforceableError):
        Isolate(limits=Limits(cpus=0.5))
