// A program for E2B's npm packages. test_e2b_inside.py runs it against a server of its own.
import assert from "node:assert/strict";
import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { CommandExitError, FileNotFoundError, Sandbox, TimeoutError } from "e2b";

const sandbox = await Sandbox.create({ metadata: { "a b": "ü&%" }, envs: { A: "1" } });
const { commands, files, pty, sandboxId } = sandbox;
const found = await Sandbox.list({ query: { metadata: { "a b": "ü&%" } } }).nextItems();
assert.deepEqual(found.map((info) => info.sandboxId), [sandboxId]);
await sandbox.setTimeout(100_000);
assert.ok((await sandbox.getInfo()).endAt - Date.now() <= 100_000);

assert.equal((await commands.run("echo $A; pwd")).stdout, "1\n/home/user\n");
await assert.rejects(commands.run("exit 3"), (e) => e instanceof CommandExitError && e.exitCode === 3);
await assert.rejects(commands.run("sleep 60", { timeoutMs: 300 }), TimeoutError);
const cat = await commands.run("head -1", { background: true, stdin: true });
await commands.sendStdin(cat.pid, "line\n");
assert.equal((await cat.wait()).stdout, "line\n");

let shown = "";
const terminal = await pty.create({ cols: 90, rows: 30, onData: (d) => (shown += Buffer.from(d)) });
await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(shown, /30 90/);

let resolve;
const changed = new Promise((given) => (resolve = given));
const watch = await files.watchDir(".", resolve);
await files.write("one", "é");
assert.equal((await changed).name, "one");
await watch.stop();
await files.write([{ path: "d/two ü", data: new Uint8Array([0, 255]).buffer }, { path: "d/none", data: "" }]);
assert.deepEqual([...(await files.read("d/two ü", { format: "bytes" }))], [0, 255]);
assert.deepEqual([await files.read("one"), await files.read("d/none")], ["é", ""]);
assert.deepEqual((await files.list("d")).map((entry) => entry.size), [0, 2]);
await assert.rejects(files.read("absent"), FileNotFoundError);

await files.write("tagged", "1", { metadata: { a: "b" } });
assert.deepEqual((await files.getInfo("tagged")).metadata, { a: "b" });
assert.equal(await (await fetch(await sandbox.downloadUrl("one", { useSignatureExpiration: 600 }))).text(), "é");
assert.ok((await sandbox.getMetrics()).at(-1).memUsed > 0);

const { snapshotId } = await sandbox.createSnapshot({ name: "named" });
assert.match(snapshotId, /\/named:default$/);
assert.ok((await sandbox.pause()) && !(await sandbox.isRunning()));
assert.equal(await (await Sandbox.connect(sandboxId)).files.read("one"), "é");
assert.ok(await (await Sandbox.create(snapshotId)).files.exists("one"));
await sandbox.kill();
assert.equal(await sandbox.isRunning(), false);

const interpreter = await Interpreter.create();
await interpreter.runCode("x = 41");
const cell = await interpreter.runCode("print('hi'); x + 1");
assert.deepEqual([cell.text, cell.logs.stdout, cell.executionCount], ["42", ["hi\n"], 2]);
const context = await interpreter.createCodeContext({ cwd: "/tmp" });
assert.equal((await interpreter.runCode("x", { context })).error.name, "NameError");
await interpreter.restartCodeContext(context);
await interpreter.removeCodeContext(context);
assert.deepEqual((await interpreter.listCodeContexts()).map((it) => it.language), ["python", "javascript"]);
console.log("done");
