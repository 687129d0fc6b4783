"""The npm package: what it ships, its types, its manual, its playground, and what only it does."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect
from support import PROJECT, must, need, run
from support.js import (
    application,
    check_types,
    checkout,
    chromium_page,
    opened,
    other_guest,
    run_node,
    sealed,
    snippets,
    workerd,
    workerd_host,
)

from sandroom import Isolate
from sandroom.walls.isolate import guest

pytestmark = pytest.mark.family("isolate")

PRELUDE = """
import assert from "node:assert/strict";
import { mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { Isolate, SandroomError } from "sandroom";
const refused = (promise, code) => assert.rejects(promise, (error) => {
  assert.ok(error instanceof SandroomError && error.hint, error);
  return error.code === code;
});
const FOREVER = "await new Promise((done) => setTimeout(done, 1e9))";
"""
UNDER_NODE = {
    "a timeout stops a busy loop": """
        const isolate = await Isolate.create({ limits: { timeout: "50ms" } });
        await isolate.run("var kept = 1", { timeout: 60 });
        assert.equal((await isolate.run("for (;;);")).stoppedBy, "timeout");
        assert.equal((await isolate.run("kept", { timeout: 60 })).value, 1);""",
    "runs take turns": """
        const isolate = await Isolate.create();
        const first = isolate.run("await new Promise((done) => setTimeout(done, 20)); var a = 1");
        const [, fork, last] = await Promise.all([first, isolate.fork(), isolate.run("++a")]);
        assert.deepEqual([last.value, (await fork.run("a")).value], [2, 1]);""",
    "interrupt and close end a wait": """
        const isolate = await Isolate.create();
        const then = (code, act) =>
          isolate.run(`console.log(); ${code}`, { onStdout: () => setTimeout(act) });
        for (const code of [FOREVER, "for (;;) await new Promise(setImmediate)"]) {
          assert.equal((await then(code, () => isolate.interrupt())).error.name, "Interrupted");
        }
        await refused(then(FOREVER, () => isolate.close()), "room_closed");""",
    "lifetime": """
        const isolate = await Isolate.create({ limits: { lifetime: 0.05 } });
        await isolate.run(FOREVER).catch(() => {});
        await refused(isolate.run("1"), "room_closed");""",
    "a callback's error reaches the caller": """
        const [isolate, mine] = [await Isolate.create(), new Error("mine")];
        const onStdout = () => { throw mine; };
        const code = "var a = 1; console.log(1); a = 2";
        await assert.rejects(isolate.run(code, { onStdout }), (error) => error === mine);
        assert.equal((await isolate.run("a")).value, 1);""",
    "a host function may use other isolates, but not its own": """
        const other = await Isolate.create();
        const isolate = await Isolate.create({ functions: {
          own: () => isolate.run("1").catch((error) => error.code),
          other: async () => (await other.run("2")).value,
        } });
        const { value } = await isolate.run("[await host.own(), await host.other()]");
        assert.deepEqual(value, ["conflict", 2]);""",
    "a sync function that overruns": """
        const slow = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 30);
        const functions = { slow: { function: slow, timeout: 0.01 } };
        const { error } = await (await Isolate.create({ functions })).run("host.slow()");
        assert.match(error.message, /^slow did not return in time/);""",
    "waiting calls are bounded": """
        const functions = { hang: () => new Promise(() => {}) };
        const isolate = await Isolate.create({ functions });
        const { error } = await isolate.run("for (var n = 0; n < 2000; n++) host.hang()");
        assert.match(error.message, /Too many host calls/);
        assert.equal((await isolate.run("n")).value, 1024);""",
    "values": """
        const loop = {}; loop.loop = loop;
        const dated = () => new Map([["at", new Date(0)], ["gone", undefined]]);
        const isolate = await Isolate.create({ functions: { dated, loop: () => loop } });
        const { value } = await isolate.run("host.dated()");
        assert.deepEqual(value, { at: "1970-01-01T00:00:00.000Z" });
        assert.match((await isolate.run("host.loop()")).error.message, /not plain data/);
        const sly = await isolate.run(`JSON.parse('{"__proto__": {"admin": true}}')`);
        assert.deepEqual([sly.value.admin, Object.keys(sly.value)], [undefined, ["__proto__"]]);""",
    "grants are copied": """
        const env = {}, isolate = await Isolate.create({ env });
        env.LATE = "1";
        assert.deepEqual((await (await isolate.fork()).run("process.env")).value, {});""",
    "a large file is written whole or not at all": """
        const isolate = await Isolate.create({ limits: { disk: "10MiB" } });
        const data = new Uint8Array(9 << 20).map((_, index) => index % 251);
        await isolate.writeFile("a", data);
        await refused(isolate.writeFile("a", new Uint8Array(11 << 20)), "disk_full");
        assert.equal(Buffer.compare(await isolate.readFile("a"), data), 0);""",
    "a folder of modules leaves out links": """
        mkdirSync("granted");
        for (const path of ["granted/in.js", "canary.js"]) writeFileSync(path, "exports.a = 1");
        symlinkSync("../canary.js", "granted/out.js");
        const isolate = await Isolate.create({ modules: { m: pathToFileURL("granted") } });
        assert.equal((await isolate.run("require('m/in.js').a")).value, 1);
        assert.match((await isolate.run("require('m/out.js')")).error.message, /Cannot find/);
        const modules = { m: pathToFileURL("missing") };
        await refused(Isolate.create({ modules }), "file_not_found");""",
    "bad arguments": """
        const isolate = await Isolate.create();
        for (const options of [
          5, [], { snapshot: new Uint8Array(1) }, { limits: { memroy: 1 } }, { env: new Map() },
          { limits: { gas: NaN } }, { limits: { timeout: "1constructor" } }, { clock: true },
          { functions: { f: 1 } }, { functions: { f: { function: Date, max_calls: 1 } } },
          { modules: { m: new URL("https://a.test/m.js") } }, { clock: new Date(NaN) },
        ]) await refused(Isolate.create(options), "invalid_request");
        for (const attempt of [
          async () => new Isolate({}), () => Isolate.restore("text"), () => isolate.run(Date),
          () => isolate.run("1", { language: "python" }), () => isolate.run("1", { onStdout: 1 }),
          () => isolate.run("1", { timeout: 0 }), () => isolate.writeFile("a", 1),
          () => isolate.readFile(), () => isolate.fork({ limit: {} }),
          () => Isolate.restore(new Uint8Array(1), { trustGuest: "no" }),
        ]) await refused(attempt(), "invalid_request");""",
}
TYPED = """
import { type Cell, FunctionError, Isolate, SandroomError } from "sandroom";
await using isolate = await Isolate.create({
  limits: { memory: "1MiB", gas: 1e6 }, clock: new Date(), seed: 1n, env: { A: "a" },
  functions: { a: (n: number) => n, b: { function: async () => 1, maxCalls: 1, timeout: 2 } },
  modules: { a: "1", b: new URL("file:///b") },
});
const cell: Cell = await isolate.run("1", { onStdout: (text) => text.trim() });
const copy: Isolate = await Isolate.restore(await isolate.snapshot(), { trustGuest: false });
const error: SandroomError = new FunctionError("no");
// These list what the running package has, so the types can neither lack nor invent a name.
const fields: Record<keyof Cell, 1> = %s;
const methods: Record<Exclude<keyof Isolate, symbol>, 1> = %s;
// @ts-expect-error
await Isolate.create({ limits: { memroy: 1 } });
// @ts-expect-error
cell.stoppedBy === "disk";
// @ts-expect-error
new Isolate();
"""


@pytest.fixture(scope="module")
def page():
    expect.set_options(timeout=60_000)
    with chromium_page() as page:
        yield page


def test_what_is_shipped():
    folder = application() / "node_modules/sandroom"
    manifest = json.loads((folder / "package.json").read_text())
    assert "dependencies" not in manifest
    assert f'\nversion = "{manifest["version"]}"' in (PROJECT / "pyproject.toml").read_text()
    assert (folder / "guest/isolate.wasm").read_bytes() == guest.own_code()
    assert all((folder / name).exists() for name in ("LICENSE", "NOTICE", "guest/LICENSE.quickjs"))
    assert "==== sucrase" in (folder / "guest/LICENSE.packages").read_text()


def test_packing_needs_the_guest(tmp_path):
    need("node", "npm")
    folder = checkout(tmp_path)
    shutil.rmtree(tmp_path / "src")
    done = run("npm", "pack", cwd=folder)
    assert done.returncode and "Run scripts/setup" in done.stderr


def test_types():
    names = run_node(f"""{PRELUDE}
        const methods = Object.getOwnPropertyNames(Isolate.prototype).slice(1);
        for (const names of [Object.keys(await (await Isolate.create()).run("")), methods]) {{
          console.log(JSON.stringify(Object.fromEntries(names.map((name) => [name, 1]))));
        }}""")
    check_types(TYPED % tuple(names.splitlines()))


def test_error_codes_are_pythons():
    generated = (PROJECT / "js/methods.d.ts").read_text()
    declared = re.search(r"type ErrorCode =(.*?);", generated, re.DOTALL)
    sources = "".join(path.read_text() for path in PROJECT.glob("js/src/**/*.js"))
    used = set(re.findall(r'SandroomError\(\s*"(\w+)"', sources))
    assert used and used <= set(re.findall(r"\w+", declared[1]))


@pytest.mark.parametrize("name", UNDER_NODE)
def test_under_node(name):
    run_node(PRELUDE + UNDER_NODE[name])


def test_workerd_keeps_a_limit_on_computing():
    def outcome(limits, **step):
        created, *_ = play([{"create": {"limits": limits}}])
        result = created or play([{"create": {"limits": limits}}, {"run": "1"} | step])[1]
        return result.get("raised") or result["stopped_by"]

    with workerd_host() as play:
        for limits in ({"timeout": 1}, {"lifetime": 1}, {"gas": "unlimited"}):
            assert outcome(limits) == "limit_unenforceable"
        assert outcome({}, timeout=1) == "limit_unenforceable"
        assert outcome({"timeout": 60, "gas": 10**6}) is None
        assert outcome({"timeout": "unlimited", "gas": "unlimited"}) is None
        assert outcome({}, run="for (const a = new Uint8Array(1 << 20); ; ) a.slice()") == "gas"
        assert play([{"create": {}}, {"snapshot": {"with_guest": True}}])[1]["raised"] == (
            "unsupported"
        )


def test_workerd_restores_on_an_imported_guest():
    with Isolate() as isolate:
        isolate.run("var kept = 42")
        own, _, index, contents = opened(isolate.snapshot())
    build, code = other_guest(b"older")
    (application() / "older.wasm").write_bytes(code)
    source = """
        import { Isolate } from "sandroom";
        import older from "./older.wasm";
        export default { async fetch(request) {
          const isolate = await Isolate.restore(await request.arrayBuffer(), { guests: [older] });
          return new Response((await isolate.run("kept")).text);
        } };"""
    with workerd(source, "older.wasm") as send:
        assert send(sealed(build, b"", index, contents.replace(own, build))) == "42"


def test_the_manual(page):
    *under_node, worker = [code for code in snippets("js") if "sandroom/client" not in code]
    for snippet in under_node:
        (application() / "snippet.js").write_text(snippet)
        must("node", "snippet.js", cwd=application())
    with workerd(worker) as send:
        assert json.loads(send("6 * 7")) == {"text": "42", "stoppedBy": None}
        assert json.loads(send("for (;;);"))["stoppedBy"] == "gas"
    (application() / "snippet.html").write_text(*snippets("html"))
    page.goto("/snippet.html")
    expect(page.locator("output")).to_have_text("42")


def test_a_full_browser_says_so_and_recovers(page):
    page.goto("/")
    outcome = page.evaluate("""async () => {
      const { Isolate } = await import("/node_modules/sandroom/src/browser.js");
      const live = [];
      try {
        while (live.length < 1000) live.push(await Isolate.create());
      } catch (error) {
        for (const isolate of live) await isolate.close();
        for (let n = 0; n < 300; n++) await (await Isolate.create()).close();
        return [error.code, (await (await Isolate.create()).run("1")).value];
      }
    }""")
    assert outcome == ["too_many_rooms", 1]


def test_a_page_loads_a_bundle_on_first_use_and_says_if_it_cannot(page):
    page.goto("/")
    outcome = page.evaluate("""async () => {
      const { Isolate } = await import("/node_modules/sandroom/src/browser.js");
      const isolate = await Isolate.create(), { open } = XMLHttpRequest.prototype;
      XMLHttpRequest.prototype.open = function () { open.call(this, "GET", "/absent", false) };
      const plain = await isolate.run("var a = 1; a");
      const attempts = [["Buffer"], ["a", { language: "ts" }]];
      const codes = attempts.map((given) => isolate.run(...given).catch((error) => error.code));
      await Promise.all(codes);
      XMLHttpRequest.prototype.open = open;
      const again = await isolate.run("Buffer.alloc(a as 1).length", { language: "ts" });
      return [plain.value, ...(await Promise.all(codes)), again.value];
    }""")
    assert outcome == [1, "wall_unavailable", "wall_unavailable", 1]


def test_the_playground(page, tmp_path):
    status, output = page.locator("#status"), page.locator("#output")

    def submit(code, ending):
        page.fill("#code", code)
        page.click("#run")
        expect(status).to_contain_text(ending)
        return output.text_content()

    page.goto("/node_modules/sandroom/playground/")
    endings = ["Exit code 0"] * 3 + ["gas limit", "memory limit"]
    for name, ending in zip(page.locator("option").all_inner_texts(), endings, strict=True):
        page.select_option("#example", name)
        submit(page.input_value("#code"), ending)

    assert submit("console.log('<img src=x>'); var a = 41", "Exit code 0") == "<img src=x>\n"
    assert not output.locator("img").count()
    with page.expect_download() as saved:
        page.click("#save")
    with Isolate(snapshot=saved.value.path().read_bytes()) as isolate:
        assert isolate.run("++a").value == 42
        (tmp_path / "from-python").write_bytes(isolate.snapshot())

    page.fill("#gas", "lots")
    assert "limits.gas cannot be" in submit("1", "Failed")
    page.fill("#gas", "unlimited")
    submit("console.log('busy'); for (;;);", "Running")
    expect(output).to_have_text("busy")  # the page is alive while the cell spins
    page.click("#reset")
    assert "ReferenceError" in submit("a", "Exit code 1")
    page.set_input_files("#file", tmp_path / "from-python")
    expect(status).to_contain_text("Restored")
    assert submit("a", "Exit code 0") == "42"
