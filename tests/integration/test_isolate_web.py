"""The isolate's console and web classes, against what Node does with the same code."""

import json
import random
import re

import pytest
from support import must, need

from sandroom import Isolate

pytestmark = pytest.mark.family("isolate")

# One snippet a line; an indented line continues the one before.
INSPECT = r"""
log(1, -0, 2n, "s", null, undefined, Symbol("a"), [-0, "s", NaN], {}, [], [[]], {a: {}})
log({a: {b: {c: {d: 1}, e: [1], f: {}, g: new Map([[1, 2]]), h: Object.create(null)}}})
log(["it's", `'"`, "'\"`", "\n\t\x00\x7f\\", "\ud800", "😀"], {"a-b": 1, $: 2, 3: 4, _x: 5})
for (const n of [6, 7, 16, 27, 100, 101, 500]) log(range(n), range(n).map((i) => "x" + i * i))
log(range(30).map((i) => "日本".repeat(i % 4)), range(8).map((i) => ({i})), [range(40)])
log([1, , , 4, ,], new Array(5), Object.assign([1], {k: 2}), Object.assign([], {5e8: 1}))
log(["x".repeat(10050)], {text: "a line of some length\n".repeat(5)})
class A { x = 1 }; class B extends A { static y = 2 }; log(new B(), A, B, class {}, B.prototype)
log(Object.create(null), Object.create(Object.create(null)), Object.setPrototypeOf([1], null))
log({[Symbol("k")]: 1, [Symbol.toStringTag]: "T"}, Math, JSON, JSON.parse('{"__proto__":1}'))
log(new (class A { get [Symbol.toStringTag]() { return "T" } })(), (function* () {})())
log({get a() { throw 1 }, set b(v) {}, get c() {}, set c(v) {}}, (function () {
  return arguments })(1, 2))
log(new Map([[{a: 1}, new Set([1])]]), new Set(), new WeakMap(), new WeakSet(), new Set(range(102)))
log(new (class M extends Map {})([[1, 2]]), new (class L extends Array {})(2), new WeakRef(Math))
log(new Date(0), new Date(NaN), /a\/b/gi, Object.assign(/x/, {a: 1}), "ab".match(/(?<n>b)/))
log(Object(1), Object("ab"), Object(true), Object(1n), Object(Symbol("s")), Object(-0))
log(new Uint8Array(3), new Float64Array(0), new BigInt64Array(2), new Int16Array(120))
log(new ArrayBuffer(2), new ArrayBuffer(101), new DataView(new ArrayBuffer(4), 1))
log(() => {}, function f() {}, async function g() {}, function* h() {}, async function* i() {},
  Math.max, log.call.bind(Math.min), Object.assign(function j() {}, {a: 1}))
const no = Promise.reject(3); no.catch(() => {}); log(no, Promise.resolve([1]), new Promise(Date))
log(new Proxy({a: 1}, {ownKeys() { throw 1 }}), new Proxy([1], {}), new Proxy(function f() {}, {}))
const {proxy, revoke} = Proxy.revocable({}, {}); revoke(); log([proxy])
const a = {b: {}}; a.b.a = a; a.b.b = a.b; a.list = [a]; log(a, [a.list])
const hook = Symbol.for("nodejs.util.inspect.custom"); log({a: {[hook]: (d) => `x\n${d}`}},
  {[hook]: () => ({b: 1})}, {[hook]: (d, o, inspect) => o.stylize(inspect("s", o))})
log(new RangeError("r")); log(Object.assign(new Error("e", {cause: 1}), {code: "C"}))
class Mine extends Error {}; class MyError extends Error {}; log(new Mine("a"), new MyError("b"))
log({e: new Error("a", {cause: new TypeError("b")})}, new AggregateError([1], "all"))
"""

CONSOLE = r"""
log(); log("%s|%s|%s|%s|%s", "a", -0, 1n, {a: {b: 1}}, {toString: () => "own"}); log("%%", "%s")
log("%d %d %i %f %j %O %c.%x %s", "0x10", 2n, "7.9px", "1.5e1", {a: [1]}, {b: 1}, "red"); log("%%")
log("%o", [1, {a: 2}]); const a = []; a.push(a); log("%j", a, "rest", {}); log(1, "%s", 2)
console.info("i"); console.debug("d"); console.warn("w", 1); console.error("%s!", "e")
console.assert(true, "no"); console.assert(false); console.assert(0, "a %s", "b", 1)
console.group("g"); log("a\nb"); console.groupCollapsed(); console.error([1]); console.groupEnd();
  console.groupEnd(); console.groupEnd(); log("out")
const {count, countReset} = console; count(); count("x"); count(); countReset(); count()
console.dir({a: {b: {c: {d: {e: {}}}}}}, {depth: null}); console.dir("s"); console.dir([[1]],
  {depth: 0})
console.table([{a: 1, b: "日本"}, {b: [1, 2, 3, 4], c: {x: 1, y: 2, z: 3}}, 5]); console.table(1)
console.table({r: {a: 1, b: 2}}, ["b", "z"]); console.table([[1, 2], [3]]); console.table([])
console.table(new Map([["k", {a: 1}]])); console.table(new Set("ab"))
"""

WEB = r"""
const e = new TextEncoder(); log(e.encode("aé€😀\ud800"), e.encode(), e.encoding)
for (const n of range(12)) { const to = new Uint8Array(n);
  log(new TextEncoder().encodeInto("aé😀\udc00b", to), to.join()) }
for (const label of [" UTF8 ", "utf-16", "latin1", "nope"]) attempt(() => new TextDecoder(label)
  .encoding)
log(new TextDecoder("latin1").decode(Uint8Array.of(65, 0xe9))); attempt(() => new TextDecoder()
  .decode("text"))
const bytes = new TextEncoder().encode("€😀a".repeat(5000)); bytes[20001] = 255;
  const text = new TextDecoder().decode(bytes.buffer); log(text.length, text.indexOf("\ufffd"))
log(new URL("https://u:p@example.com:8/a?b=1#c"), [new URLSearchParams()], JSON.stringify(
  new URL("a:b")), URL.canParse("x"), URL.parse("x"), `${URL.parse("x", "ws://h")}`)
try { new URL("x", "y") } catch (error) { log(error.name, error.message, {...error}) }
const u = new URL("http://h/?a=1&b=%ff+2&a=3"), p = u.searchParams; p.append("c d", "é&~*");
  log(u.href, p); p.set("a", 0); p.sort(); log(u.search, p.size); u.search = "?z"; log([...p]);
  p.delete("z"); log(u.href); u.href = "a:?q=1"; log(p.get("q"), p.get("r"), p.has("q", "2"))
for (const init of ["?a=b=c&&=&d", {a: 1}, [["a", 1], ["a", 2]], new Map([[1, 2]]), [[1]]])
  attempt(() => new URLSearchParams(init).toString())
const a = {m: new Map([[1, new Set([2n])]]), d: new Date(5), r: /x/g, h: [1, , 3, ,], o: Object(1)};
  a.a = a; const b = structuredClone(a); log(b, b.a === b, b.m === a.m)
const buffer = new ArrayBuffer(8), c = structuredClone([new Uint16Array(buffer, 2, 1),
  new DataView(buffer, 4)], {transfer: [buffer]}); log(c, c[0].buffer === c[1].buffer,
  buffer.byteLength)
const e = structuredClone(new RangeError("m", {cause: [1]})); log(e.name, e.message, e.cause)
log(structuredClone(new (class A { x = 1 })()), structuredClone(JSON.parse('{"__proto__":1}')))
for (const v of [() => {}, Symbol(), new WeakMap(), Promise.resolve(), new Proxy({}, {})])
  attempt(() => structuredClone({v}))
const t = new EventTarget(), f = (e) => log("f", e.type, e.target === t); t.addEventListener("x", f,
  {once: true}); t.addEventListener("x", f); t.addEventListener("x", {handleEvent(e) {
  e.preventDefault(); e.stopImmediatePropagation() }}); t.addEventListener("x", () => log("late"));
  log(t.dispatchEvent(new Event("x", {cancelable: true})), t.dispatchEvent(new Event("x")), t)
const c = new AbortController(), any = AbortSignal.any([c.signal]); c.signal.onabort = (e) =>
  log(e.type); any.addEventListener("abort", () => log("any")); log(c); c.abort(); c.abort(1);
  log(any, any.reason.name, any.reason.message); attempt(() => any.throwIfAborted())
const c = new AbortController(), t = new EventTarget(); t.addEventListener("x", () => log("no"),
  {signal: c.signal}); c.abort(); t.dispatchEvent(new Event("x")); log(AbortSignal.abort(7).reason);
  attempt(() => new AbortSignal())
"""

SNIPPETS = re.split(r"\n+(?=\S)", (INSPECT + CONSOLE + WEB).strip())

HELPERS = """
const log = console.log, range = (length) => Array.from({length}, (_, i) => i);
const attempt = (job) => { try { log(job()) } catch (error) { log(error.name) } };
"""

NODE_BATCH = """
const {Console} = require("console"), {Writable} = require("stream");
const results = JSON.parse(require("fs").readFileSync(0, "utf8")).map((code) => {
  const texts = ["", ""];
  const stream = (n) => new Writable({write(data, _, done) { texts[n] += data; done(); }});
  new Function("console", code)(new Console(stream(0), stream(1)));
  return texts;
});
process.stdout.write(JSON.stringify(results));
"""


def in_node(programs):
    need("node")
    return json.loads(must("node", "-e", NODE_BATCH, input=json.dumps(programs)))


def in_isolate(program):
    with Isolate() as isolate:
        cell = isolate.run(program)
    assert not cell.error
    return [cell.stdout, cell.stderr]


def without_frames(texts):
    return [re.sub(r"\n +(at |\.\.\. \d+ lines matching).*?(?=( \{|,)?$)", "", text, flags=re.M)
            for text in texts]  # fmt: skip


def disagreements(function, cases):
    """The cases for which a JavaScript function gives another result here than in Node."""
    program = f"""for (const each of {json.dumps(cases)}) {{
        let result;
        try {{ result = ({function})(...each); }} catch (error) {{ result = error.name; }}
        console.log(JSON.stringify(result));
    }}"""
    ours, theirs = in_isolate(program)[0], in_node([program])[0][0]
    rows = zip(cases, ours.split("\n")[:-1], theirs.split("\n")[:-1], strict=True)
    return [row for row in rows if row[1] != row[2]]


@pytest.fixture(scope="module")
def from_node():
    return dict(zip(SNIPPETS, in_node([HELPERS + code for code in SNIPPETS]), strict=True))


@pytest.mark.parametrize("code", SNIPPETS, ids=lambda code: code[:40])
def test_output_is_the_same_as_in_node(code, from_node):
    assert without_frames(in_isolate(HELPERS + code)) == without_frames(from_node[code])


def random_literal(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(
            [str(rng.randrange(10 ** rng.randint(1, 9))), repr("x" * rng.randrange(20))]
        )
    size = rng.choice([0, 1, 2, 3, 4, 8, 20])
    items = [random_literal(rng, depth - 1 if size < 8 else depth // 3) for _ in range(size)]
    listed = ", ".join(items)
    keyed = ", ".join(f"k{index}: {item}" for index, item in enumerate(items))
    return rng.choice([f"[{listed}]", f"[{listed}]", f"{{{keyed}}}", f"new Set([{listed}])"])


def test_random_data_is_laid_out_as_in_node():
    rng = random.Random(1)
    program = "".join(f"console.log({random_literal(rng, 4)});" for _ in range(100))
    assert in_isolate(program) == in_node([program])[0]


URL_PARTS = "(u) => [u.href, u.origin, u.host, u.pathname, u.search, u.hash]"
SCHEMES = ["http://", "HTTPS://", "ws:", "file://", "file:", "git://", "git:", "//", "/", ""]
HOSTS = [
    *("h", "EXAMPLE.com", "u:p@h", "a@b:c:d@h", "@h", "h:80", "h:0443", "h:65536", "h:x", ":1", ""),
    *("1.2.3.4", "0x7f.1", "017.0.1.", "4294967296", "1.2.3.4.5", "a.1", "08", "%41", "a b", "%"),
    *("[::1]", "[1:0:0:2:0:0:0:3]:8", "[::ffff:1.2.3.4]", "[1::2::3]", "[1:2:3:4:5:6:7::]", "[::"),
    *("Bücher.de", "日本語。jp", "faß.de", "\uff21.com", "xn--bcher-kva.de", "xn--a", "localhost"),
]
PIECES = [*"///\\?#@:.' \t\"<{|é😀a", "..", "/../", "/./", "%2E", "%zz", "b/c", "\ud800"]
BASES = ["http://u@h:1/a/b?q#f", "file:///C:/a/b", "file://h/a", "git://h/a/b", "git:/a/b"]


def random_tail(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(6)))


def random_urls(rng, count):
    def one():
        text = rng.choice(SCHEMES) + rng.choice(HOSTS) + rng.choice(["/", ""]) + random_tail(rng)
        return [text, rng.choice(BASES)] if rng.random() < 0.5 else [text]

    return [one() for _ in range(count)]


def node_20_errs(case):
    return "git:" in "".join(case) and re.search(r"/(\.|%2E){2}($|[?#\s])", case[0])


def test_urls_follow_the_standard_where_node_20_does_not():
    program = """console.log(new URL("git://h/..").href);
        console.log(Object.assign(new URL("git:/a"), {host: "h:1"}).href)"""
    assert in_isolate(program)[0] == "git://h/\ngit://h:1/a\n"


def test_urls_are_parsed_as_in_node():
    cases = [case for case in random_urls(random.Random(2), 1500) if not node_20_errs(case)]
    cases += [[f"http://{host}/"] for host in [*HOSTS, "a\u200db.com", "\u05d0a.com", "\u13a0.com"]]
    cases += [[text, BASES[1]] for text in ("/x", "../../..", "D|/x", "//D:/x", "", "?q", "file:")]
    cases += [["#f", "mailto:a"], ["x", "mailto:a"], ["blob:https://h:1/x"], ["data:a, b#c d"]]
    assert disagreements(f"(...given) => ({URL_PARTS})(new URL(...given))", cases) == []


def test_url_setters_work_as_in_node():
    values = {
        "protocol": ["https", "FILE:", "git", "ssh:x", "1", ""],
        "username": ["a:b@é", ""],
        "password": ["p/%", ""],
        "host": ["x", "x:80", "x:2/y", "x:", "[::1]:3", "a b", "0x1", "é"],
        "hostname": ["x", "x:2", "x/y", "[::1]", "localhost", "a@b"],
        "port": ["", "80", "8x", "x", "65536", "\t9"],
        "pathname": ["x", "/a/../b c", "\\x", "?#", "//x"],
        "search": ["", "?", "??a", "a b'#"],
        "hash": ["", "#", "##a", "a b`"],
        "href": ["a:b", "nope"],
    }
    cases = [
        [url, name, value]
        for url in [*BASES, "https://h:80/", "mailto:a ?b"]
        for name in values
        for value in values[name]
        if (url, name) != ("git:/a/b", "host")  # Node 20 drops the port
    ]
    change = f"(url, name, to) => ({URL_PARTS})(Object.assign(new URL(url), {{[name]: to}}))"
    assert disagreements(change, cases) == []


@pytest.mark.parametrize("label", ["utf-8", "utf-16le"])
def test_bytes_are_decoded_as_in_node(label):
    rng = random.Random(3)
    pieces = [character.encode(label) for character in "aé€😀\ufffd"]
    pieces += [bytes([byte]) for byte in bytes.fromhex("00808f909fa0bfc0c2d8dce0edeff0f4f5ff")]
    pieces += ["\ud83d".encode(label, "surrogatepass"), "\ude00".encode(label, "surrogatepass")]
    cases = []
    for _ in range(1000):
        data = rng.choice([b"", "\ufeff".encode(label)]) + b"".join(rng.choices(pieces, k=5))
        options = {"fatal": rng.random() < 0.2, "ignoreBOM": rng.random() < 0.5}
        cases.append([label, options, list(data), rng.randrange(len(data))])
    decode = """(label, options, list, cut) => {
        const decoder = new TextDecoder(label, options), bytes = Uint8Array.from(list);
        const start = decoder.decode(bytes.subarray(0, cut), {stream: true});
        return [start + decoder.decode(bytes.subarray(cut)), decoder.decode(bytes)];
    }"""
    assert disagreements(decode, cases) == []


def test_windows_1252_has_its_own_characters_above_0x7f():
    data = bytes(byte for byte in range(0x80, 0x100) if byte not in b"\x81\x8d\x8f\x90\x9d")
    program = f"console.log(new TextDecoder('latin1').decode(Uint8Array.from({list(data)})))"
    assert in_isolate(program)[0] == data.decode("cp1252") + "\n"


@pytest.mark.parametrize(
    ("value", "ending"),
    [
        ("new Uint8Array(1e7)", "... 9999900 more items\n]"),
        ("'x'.repeat(1e6).split('')", "... 999900 more items\n]"),
        ("['x'.repeat(1e7)]", "... 9990000 more characters\n]"),
        ("{...new Uint8Array(1005)}", "... 5 more keys\n}"),
    ],
)
def test_huge_values_are_cut_short(value, ending):
    assert in_isolate(f"console.log({value})")[0].endswith(ending + "\n")


def test_timers_and_traces_are_reported():
    stdout, stderr = in_isolate(
        "console.time(); console.timeLog(undefined, 1); console.timeEnd(); console.timeEnd();"
        "console.trace('at %d', 5)"
    )
    assert re.fullmatch(r"default: [\d.]+m?s 1\ndefault: [\d.]+m?s\n", stdout)
    assert stderr.startswith("Warning: No such label 'default' for console.timeEnd()\nTrace: at 5")


def test_a_signal_times_out():
    program = """const signal = AbortSignal.timeout(1);
        await new Promise((resolve) => setTimeout(resolve, 30));
        console.log(signal.reason.name)"""
    assert in_isolate(program)[0] == "TimeoutError\n"


def test_deep_data_is_cloned_without_recursion():
    program = """let list = null, length = 0;
        for (let i = 0; i < 5000; i++) list = {next: list};
        for (let link = structuredClone(list); link; link = link.next) length++;
        console.log(length)"""
    assert in_isolate(program)[0] == "5000\n"
