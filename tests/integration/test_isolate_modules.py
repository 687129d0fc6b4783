"""npm packages and Node's built-in modules in an isolate, with Node as the control."""

import json

import pytest
from support import PROJECT, must, need

from sandroom import Isolate, Room
from sandroom.api.isolate_specs import read_modules

pytestmark = pytest.mark.family("isolate")

PNPM = "node_modules/.pnpm"
# A dict is JSON, and a tuple is a symlink.
PROJECT_FILES = {
    "node_modules/app/package.json": {
        "name": "app",
        "type": "module",
        "dependencies": {"old": "1", "version": "2", "@scope/linked": "1", "absent": "1"},
        "exports": {
            ".": {"types": "./no.d.ts", "import": "./main.js", "default": "./main.cjs"},
            "./parts/*": "./lib/*.js",
            "./parts/deep/*.js": [{"unknown": "./no.js"}, "./lib/deep-*.js"],
        },
        "imports": {"#own/*": "./lib/*.js", "#version": {"default": "version"}},
    },
    "node_modules/app/main.js": """
        import old, { named } from "old"; import a from "#own/a"; import version from "#version";
        import self from "app/parts/a"; import linked from "@scope/linked";
        export default [old.version, named, a, self, version, linked.shared === old.shared];""",
    "node_modules/app/main.cjs": "module.exports = 'required'",
    "node_modules/app/lib/a.js": "export default 'a'",
    "node_modules/app/lib/deep-b.js": "export default 'b'",
    "node_modules/app/node_modules/version/package.json": {"main": "lib"},
    "node_modules/app/node_modules/version/lib/index.js": "module.exports = 2",
    "node_modules/version/package.json": {},
    "node_modules/version/index.json": "1",
    "node_modules/old/package.json": {"dependencies": {"version": "1", "shared": "1", "app": "1"}},
    "node_modules/old/index.js": """
        exports.version = require("version"); exports.shared = require("shared");
        const own = require("path").basename(__dirname);
        exports.named = [require("app"), own, require("./d/").n];""",
    "node_modules/old/d/index.js": "exports.n = require('../data').n",
    "node_modules/old/data.json": {"n": 7},
    "node_modules/@scope/linked": ("../.pnpm/linked@1/node_modules/@scope/linked",),
    f"{PNPM}/linked@1/node_modules/@scope/linked/package.json": {
        "peerDependencies": {"shared": ""}
    },
    f"{PNPM}/linked@1/node_modules/@scope/linked/index.js": "exports.shared = require('shared')",
    f"{PNPM}/linked@1/node_modules/shared": ("../../shared@1/node_modules/shared",),
    "node_modules/shared": (".pnpm/shared@1/node_modules/shared",),
    f"{PNPM}/shared@1/node_modules/shared/package.json": {},
    f"{PNPM}/shared@1/node_modules/shared/index.js": "module.exports = {}",
}
CANARY = "module.exports = 'CANARY'"
UNTRUSTED_FILES = {
    "node_modules/above/package.json": {},
    "node_modules/above/index.js": CANARY,
    "secret/package.json": {},
    "secret/index.js": CANARY,
    "project/node_modules/unnamed/package.json": {},
    "project/node_modules/unnamed/index.js": CANARY,
    "project/node_modules/.cache/package.json": {},
    "project/node_modules/.cache/x/package.json": {},
    "project/node_modules/.cache/x/index.js": CANARY,
    "project/node_modules/outside": ("../../secret",),
    "project/node_modules/pkg/node_modules/cache": ("../../.cache/x",),
    "project/node_modules/pkg/node_modules/loop": ("loop",),
    "project/node_modules/pkg/out.js": ("../../../secret/index.js",),
    "project/node_modules/pkg/out": ("../../../secret",),
    "project/node_modules/pkg/package.json": {
        "main": "../../../secret/index.js",
        "exports": {"./*": "./../unnamed/*"},
        "dependencies": dict.fromkeys(
            ["../../secret", "..", ".cache", "@a/../unnamed", "above", "outside", "cache", "loop"]
        )
        | dict.fromkeys(["a\0", "a" * 5000, "broken"]),
        "devDependencies": {"unnamed": "1"},
        "peerDependencies": 5,
    },
    "project/node_modules/broken/package.json": "{",
}
BUILT_INS = """
    const { Buffer: B } = await import("node:buffer"), path = (await import("path")).default;
    const { EventEmitter, once } = await import("events"), util = await import("node:util");
    const { Readable } = await import("stream"), assert = (await import("assert/strict")).default;
    const { StringDecoder } = await import("string_decoder"), qs = await import("querystring");
    const { setTimeout: sleep } = await import("timers/promises");
    const attempt = (f) => { try { return f() } catch (error) { return error.code } };
    const bytes = Buffer.from("é語😀?>\\ud800"), emitter = new EventEmitter(), chunks = [];
    setTimeout(() => emitter.emit("a", 1));
    for await (const chunk of Readable.from([bytes]).map((b) => b.length)) chunks.push(chunk);
    return [
      B === Buffer, bytes.constructor.name, util.inspect(bytes), bytes.readUInt32BE(1), bytes,
      ["hex", "base64", "base64url", "latin1", "utf16le", "UTF-8"].map((name) =>
        [bytes.toString(name, 1), Buffer.from(bytes.toString(name), name).length]),
      Buffer.concat([bytes.subarray(0, 2), Buffer.alloc(2, "a")]).toString(),
      path.join("/a", "../b", "c.txt"), path.parse("/a/b.tar.gz"), path.relative("/a/b", "/a/c"),
      await once(emitter, "a"), util.format("%s %d", "a", 1, { b: [2] }), chunks, await sleep(1, 2),
      await util.promisify((a, done) => done(null, a))(3), util.isDeepStrictEqual([1], ["1"]),
      util.types.isDate(new Date()), attempt(() => assert.deepEqual({ a: 1 }, { a: "1" })),
      new StringDecoder().write(bytes.subarray(0, 3)), qs.stringify({ a: [1, "é"] }),
    ];"""


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            path.symlink_to(*content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


def under_node(body, folder=PROJECT):
    need("node")
    script = f"console.log(JSON.stringify(await (async () => {{ {body} }})()))"
    return json.loads(must("node", "--input-type=module", input=script, cwd=folder))


def in_isolate(body, modules=None):
    cell = Isolate(modules=modules).run(f"JSON.stringify(await (async () => {{ {body} }})())")
    assert cell.error is None
    return json.loads(cell.value)


def read_by_both_hosts(name, path):
    modules = read_modules({name: path})
    reader = (PROJECT / "js/src/isolate/module_files.js").as_uri()
    urls = json.dumps([[name, path.as_uri()]])
    assert dict(under_node(f"return (await import('{reader}')).read({urls}, [])")) == modules
    return modules


def test_a_package_and_its_dependencies_resolve_as_in_node(tmp_path):
    write(tmp_path, PROJECT_FILES)
    body = """const names = ["app", "app/parts/a", "app/parts/deep/b.js"];
        return (await Promise.all(names.map((name) => import(name)))).map((m) => m.default)"""
    modules = read_by_both_hosts("app", tmp_path / "node_modules/app")
    assert in_isolate(body, modules) == under_node(body, tmp_path)


def test_a_package_that_pnpm_linked(tmp_path):
    write(tmp_path, PROJECT_FILES)
    modules = read_by_both_hosts("linked", tmp_path / "node_modules/@scope/linked")
    assert in_isolate("return require('linked')", modules) == {"shared": {}}


def test_the_audit_log_names_a_dependency_once(tmp_path):
    write(tmp_path, PROJECT_FILES)
    with Room(wall="isolate", modules={"old": tmp_path / "node_modules/old"}) as room:
        names = room.events()[0].detail["modules"]
    assert "old/d/index.js" in names
    assert [name for name in names if "@scope" in name] == [
        "old/node_modules/app/node_modules/@scope/linked",
        "old/node_modules/app/node_modules/@scope/linked/node_modules/shared",
    ]


def test_a_granted_module_replaces_a_dependency_or_a_built_in(tmp_path):
    write(tmp_path, PROJECT_FILES)
    modules = {"linked": tmp_path / "node_modules/@scope/linked"}
    modules |= dict.fromkeys(["shared", "path"], "module.exports = 1")
    body = "return [require('linked').shared, require('path'), require('node:path').sep]"
    assert in_isolate(body, modules) == [1, 1, "/"]


def test_an_untrusted_package_leads_to_no_other_file(tmp_path):
    write(tmp_path, UNTRUSTED_FILES)
    modules = read_by_both_hosts("pkg", tmp_path / "project/node_modules/pkg")
    assert set(modules) == {"pkg/package.json", "pkg/node_modules/broken/package.json"}


def test_a_folder_brings_its_typescript(tmp_path):
    write(tmp_path, {"a.ts": "export default 1 as number", "b.d.ts": ""})
    (tmp_path / "video.ts").write_bytes(b"\x47\xff")
    assert list(read_by_both_hosts(".", tmp_path)) == ["a.ts"]
    assert in_isolate("return require('one').default", {"one": tmp_path / "a.ts"}) == 1


INTEROP = {
    "esm": "globalThis.runs = (globalThis.runs ?? 0) + 1; export const a = {}; export default 2",
    "through": "import { a } from 'middle'; export { a }",
    "middle": "exports.a = require('esm').a",
    "waits": "await new Promise(setTimeout); export {}",
    "throws": "throw new Error('mine'); export {}",
    "first": "import 'second'; import 'third'; export {}",
    "second": "import 'first'; export {}",
    "third": "require('second')",
    "running": "export const a = require('running')",
    "pkg/package.json": '{"browser": {"os": false}}',
    "pkg/index.js": "module.exports = require('os')",
}


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("const { default: d, __esModule } = require('esm'); [d, __esModule]", [2, True]),
        ("import { a } from 'through'; [a === (await import('esm')).a, runs]", [True, 1]),
        ("import { a } from 'esm'; [a === require('esm').a, runs]", [True, 1]),
        ("try { require('throws') } catch (error) { error.message }", "mine"),
        ("try { require('waits') } catch (error) { error.code }", "ERR_REQUIRE_ASYNC_MODULE"),
        ("await import('first').catch((error) => error.code)", "ERR_REQUIRE_CYCLE_MODULE"),
        ("await import('running').catch((error) => error.code)", "ERR_REQUIRE_CYCLE_MODULE"),
        ("require('pkg')", {}),
    ],
)
def test_commonjs_and_es_modules_load_each_other(code, value):
    isolate = Isolate(modules=INTEROP)
    cell = isolate.run(code)
    assert (cell.error, cell.value) == (None, value)
    assert isolate.run(code).ok


def test_built_in_modules_give_nodes_results():
    assert in_isolate(BUILT_INS) == under_node(BUILT_INS)


def test_a_file_is_read_as_a_buffer():
    cell = Isolate().run("fs.writeFileSync('a', 'é', 'latin1'); fs.readFileSync('a')")
    assert (cell.value, cell.text) == (b"\xe9", "<Buffer e9>")
