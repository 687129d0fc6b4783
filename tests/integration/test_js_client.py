"""sandroom/client, as `npm pack` ships it, against the real server."""

import json
import os
import subprocess
import sys

import pytest
from support import PROJECT, eventually, must, run
from support.js import application, check_types, snippets, started, workerd
from support.server import FlakyLink, access

PRELUDE = """
import assert from "node:assert/strict";
import { once } from "node:events";
import { connect, FunctionError, SandroomError } from "sandroom/client";
const [url, token] = process.argv.slice(1);
const refused = (promise, code) => assert.rejects(promise, (error) => {
  assert.ok(error instanceof SandroomError && error.hint, error);
  assert.equal(error.code, code, error);
  return true;
});
const all = async (items) => {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
};
const eventually = async (condition) => {
  while (!(await condition())) await new Promise((resolve) => setTimeout(resolve, 10));
};
const bytes = (...values) => new Uint8Array(values);
const text = (data) => new TextDecoder().decode(data);
// Has the test do something, and waits until it is done.
const ask = (deed) => (console.log(deed), once(process.stdin, "data"));
const FOREVER = "await new Promise((done) => setTimeout(done, 1e6))";
const statuses = [];
const client = await connect(url, token, { onStatus: (status) => statuses.push(status) });
"""
# Node has to exit by itself, so a socket or a timer that is left behind fails the test.
ENDING = """
for await (const { id } of client.list("list_rooms")) await client.call("close_room", { room: id });
await client.close();
process.stdin.destroy();
"""
SCRIPTS = {
    "commands": r"""
        const room = await client.createRoom({ env: { myName: "kept" }, limits: { timeout: 50 } });
        assert.deepEqual([room.enforced.timeout, typeof room.enforced.rootUser], [50, "boolean"]);
        const heard = [];
        const split = String.raw`printf '\303'; sleep .05; printf '\251'; printf '\377' >&2`;
        const done = await room.exec(`${split}; cat; echo $myName; exit 3`, {
          stdin: "in ", onStdout: (piece) => heard.push(piece),
        });
        assert.deepEqual([done.ok, done.exitCode, done.stdout], [false, 3, "éin kept\n"]);
        assert.deepEqual([heard.join(""), done.stderrBytes], [done.stdout, bytes(255)]);
        assert.equal((await room.exec(["sleep", "60"], { timeout: 0.05 })).stoppedBy, "timeout");
        const cell = await room.run('{"a_b": 2 ** 70, "text": "[12345678901234567890"}');
        assert.deepEqual(cell.value, { a_b: 2n ** 70n, text: "[12345678901234567890" });
        const shown = [];
        const { events } = await room.run("print('é'); display(1); 2", {
          onDisplay: (event) => shown.push(event),
        });
        assert.deepEqual(events.map((it) => it.text || it.data["text/plain"]), ["é\n", "1", "2"]);
        assert.deepEqual(shown, [events[1]]);
        const typed = { language: "typescript", inputs: { n: 6 } };
        assert.equal((await room.run("(n as number) * 7", typed)).value, 42);
        assert.equal((await room.run("1 / 0")).error.name, "ZeroDivisionError");""",
    "processes": r"""
        const room = await client.createRoom();
        const cat = await room.spawn("cat");
        await cat.write(bytes(104, 105));
        await cat.closeStdin();
        assert.deepEqual([await all(cat), (await cat.wait()).ok], [["hi"], true]);
        const shell = await room.spawn("read; stty size; sleep 60", { pty: true });
        await shell.resize(31, 101);
        await shell.write("\n");
        let seen = "";
        for await (const piece of shell) if ((seen += piece).includes("31 101")) break;
        await refused(shell.wait({ timeout: 0.01 }), "wait_timeout");
        await shell.kill(15);
        assert.equal((await shell.wait()).exitCode, 143);
        const small = await client.createRoom({ limits: { output: 4 } });
        const [late, warnings] = [await small.spawn("printf abcdef"), []];
        process.on("warning", ({ message }) => warnings.push(message));
        await late.wait();
        assert.deepEqual(await all(late), ["cdef"]);
        await eventually(() => warnings.some((it) => it.includes("2 bytes that were dropped")));""",
    "files": r"""
        const room = await client.createRoom();
        for (const size of [0, 5, 2 << 20, (4 << 20) + 1]) {
          const data = new Uint8Array(size).map((_, index) => (index * 7) % 251);
          await room.writeFile(`in/${size}`, data, { mode: 0o400 });
          assert.equal(Buffer.compare(await room.readFile(`in/${size}`), data), 0);
          assert.equal((await room.stat(`in/${size}`)).mode, 0o400);
        }
        await refused(room.readFile("in/5", { maxSize: 4 }), "too_large");
        await room.writeFile("marked", "\ufeffé");
        const signal = new AbortController().signal;
        let parts = 0;
        signal.throwIfAborted = () => assert.ok(parts++ < 1, "given up");
        const partial = room.writeFile("marked", new Uint8Array(3 << 20), { signal });
        await assert.rejects(partial, { message: "given up" });
        const helpers = "grep -sl roomd /proc/*/comm | grep -v /1/";
        await eventually(async () => (await room.exec(helpers)).exitCode);
        assert.deepEqual(await room.readFile("marked"), bytes(239, 187, 191, 195, 169));
        await room.mkdir("out");
        await room.move("marked", "out/moved");
        await room.remove("in");
        const names = (await room.listFiles(".", { recursive: true })).map((file) => file.name);
        assert.deepEqual(names, ["out", "out/moved"]);
        await assert.rejects(room.readFile("in"), { code: "file_not_found", path: /in$/ });""",
    "attaching and watching": """
        const room = await client.createRoom();
        const { id } = await room.spawn("echo early; cat");
        const attached = await (await client.room(room.id)).attach(id);
        assert.deepEqual((await room.processes()).map((p) => [p.id, p.exitCode]), [[id, null]]);
        await attached.closeStdin();
        assert.deepEqual(await all(attached), ["early\\n"]);
        await refused(room.attach("p99"), "not_found");
        const watch = await room.watch();
        assert.equal(await watch.get({ timeout: 0.01 }), null);
        await room.exec("mkdir a b");
        const seen = [];
        for await (const { type, name } of watch) if (seen.push(`${type} ${name}`) === 2) break;
        assert.deepEqual(seen, ["created a", "created b"]);
        const waiting = watch.get();
        await watch.close();
        assert.equal(await waiting, null);
        await room.close();
        await watch.close();""",
    "a session": """
        const room = await client.createRoom();
        const shell = await room.session({ cwd: "/usr", env: { A: "a" } });
        await shell.exec("cd bin; B=b");
        const again = await room.session({ name: shell.name });
        const seen = [];
        const onStdout = (text) => seen.push(text);
        const result = await again.exec("echo $A$B$PWD$(cat)", { stdin: "!", onStdout });
        assert.deepEqual([result.ok, result.stateLost, seen], [true, false, ["ab/usr/bin!\\n"]]);
        await shell.close();
        await refused(again.exec("true"), "not_found");
        await again.close();
        await room.close();""",
    "a room's life": """
        const room = await client.createRoom();
        assert.deepEqual([await room.state(), room.origin], ["running", null]);
        await room.exec("true");
        await room.sleep();
        assert.equal(await room.state(), "sleeping");
        await refused(room.sleep({ toDisc: true }), "invalid_request");
        assert.ok(Object.keys((await room.versions()).parts).length);
        assert.equal((await room.fork()).origin.room, room.id);
        await room.setLifetime(0.01);
        await eventually(async () => (await room.state()) === "closed");
        assert.ok((await room.usage()).awakeSeconds > 0);
        assert.equal((await room.events())[0].type, "room.created");
        const newest = () => room.events({ type: "room", limit: 1 });
        await eventually(async () => (await newest())[0].type === "room.closed");
        const [closed, ...older] = await client.closedRooms({ text: room.id, limit: 1 });
        assert.deepEqual([closed.id, older], [room.id, []]);
        const found = await client.events({ text: room.id, newestFirst: true });
        assert.equal(found[0].type, "room.closed");""",
    "restore and keep": """
        const room = await client.createRoom({ keep: true, functions: { f: () => 1 } });
        const before = await room.snapshot();
        await room.writeFile("mistake", "");
        await room.restore(before, { filesOnly: true });
        assert.deepEqual([await room.listFiles(), room.origin.id], [[], before.id]);
        await room[Symbol.asyncDispose ?? Symbol.for("Symbol.asyncDispose")]();
        const again = await client.room(room.id, { functions: { f: () => 2 } });
        assert.equal((await again.run("host.f()")).value, 2);
        await room.close();""",
    "a stack": r"""
        const command = ["sh", "-c", "echo é; sleep 600"];
        const project = { services: { web: { image: "host", command, stop_signal: "INT" } } };
        const stack = await client.createStack(project, { env: { myName: "kept" } });
        assert.equal((await stack.service("web").exec("echo $myName")).stdout, "kept\n");
        assert.throws(() => stack.service("absent"), { code: "not_found" });
        const following = stack.logs("web", { follow: true });
        assert.equal((await following.next()).value, "é\n");
        assert.equal((await stack.stop("web", { gracePeriod: 600 })).exitCode, 130);
        assert.deepEqual([await all(following), await all(stack.logs("web"))], [[], ["é\n"]]);
        await stack.restart("web");
        await stack.setNetwork({ maxRequests: 1 });
        const [status] = await (await client.stack(stack.id)).ps();
        assert.deepEqual([status.state, status.room], ["running", stack.id]);
        await stack.close();
        await refused(stack.ps(), "room_closed");""",
    "paging": """
        const room = await client.createRoom();
        await room.exec("touch $(seq 100 124)");
        const params = { room: room.id, path: ".", page_size: 10 };
        assert.equal((await client.call("list_files", params)).items.length, 10);
        const names = (await all(client.list("list_files", params))).map((file) => +file.name);
        assert.deepEqual(names, Array.from({ length: 25 }, (_, index) => 100 + index));
        await refused(all(client.list("get_room", { room: room.id })), "invalid_request");""",
    "snapshots, forks and ports": """
        const room = await client.createRoom();
        await room.writeFile("index.html", "first");
        const [snapshot, fork] = [await room.snapshot({ expiresIn: "1h" }), await room.fork()];
        await room.writeFile("index.html", "second");
        for (const copy of [await client.room(fork.id), await client.createRoom({ snapshot })]) {
          assert.equal(text(await copy.readFile("index.html")), "first");
        }
        const plain = await client.createRoom({ snapshot, filesOnly: true });
        assert.equal(text(await plain.readFile("index.html")), "first");
        await room.spawn("python3 -m http.server 8000 --bind 127.0.0.1");
        await eventually(async () => (await room.exec(": </dev/tcp/127.0.0.1/8000")).ok);
        const address = await room.expose(8000);
        assert.equal(await (await fetch(address)).text(), "second");
        assert.deepEqual(await room.ports(), { 8000: address });
        await room.unexpose(8000);
        await assert.rejects(fetch(address));
        await room.close();
        await room.close();
        await refused(room.exec("true"), "room_closed");""",
    "host functions": r"""
        const room = await client.createRoom({ functions: {
          "echo.all": async (...values) => values,
          once: { function: () => {}, maxCalls: 1 },
          shown: () => { throw new FunctionError("Out of stock."); },
          hidden: () => { throw new RangeError("canary"); },
          odd: () => Symbol(),
        } });
        await room.run("from sandroom_host import host");
        const { value } = await room.run("host.echo.all(2 ** 63 - 1, [None], to='x'), host.once()");
        assert.deepEqual(value, [[2n ** 63n - 1n, [null], { to: "x" }], null]);
        for (const [name, message] of Object.entries({
          once: /max_calls of 1/, shown: /^Out of stock\.$/, odd: /not plain data/,
          hidden: /^hidden raised RangeError on the host\.$/,
        })) assert.match((await room.run(`host.${name}()`)).error.message, message);""",
    "inputs and declarations": """
        const inputSchema = { properties: { id: { type: "integer" } }, required: ["id"] };
        const read = { function: ({ id }) => id, description: "Reads one.", inputSchema };
        const room = await client.createRoom({ functions: { read } });
        assert.match(await room.describe(), /def read.self, ., id: int. -> Any:[^]*Reads one/);
        const inputs = { userId: 2n ** 70n, raw: bytes(255) };
        const cell = await room.run("host.read(id=userId), raw", { inputs });
        assert.deepEqual(cell.value, [2n ** 70n, bytes(255)]);""",
    "values that JSON lacks": """
        const room = await client.createRoom({ functions: { size: (set) => set.size } });
        const cell = await room.run(`import datetime, decimal
{1: datetime.date(2024, 2, 29), 2: [{3}, b"a", float("nan"), decimal.Decimal("1.10"), 2 ** 5000]}`);
        const list = [new Set([3]), bytes(97), NaN, "1.10", 2n ** 5000n];
        assert.deepEqual(cell.value, new Map([[1, "2024-02-29"], [2, list]]));
        assert.equal((await room.run("host.size({1, 2})")).value, 2);""",
    "cancelling": """
        const room = await client.createRoom();
        const isSleeping = async () => (await room.exec("grep -qx sleep /proc/*/comm")).ok;
        const [stop, mine] = [new AbortController(), new Error("mine")];
        const sleeping = room.exec("sleep 600", { signal: stop.signal });
        await eventually(isSleeping);
        stop.abort(mine);
        await assert.rejects(sleeping, (error) => error === mine);
        await eventually(async () => !(await isSleeping()));
        await assert.rejects(room.exec("touch late", { signal: stop.signal }), mine);
        await assert.rejects(room.exec("echo; sleep 600", { onStdout() { throw mine; } }), mine);
        await eventually(async () => !(await isSleeping()));
        assert.deepEqual(await room.listFiles(), []);""",
    "database values": """
        const db = await client.createDatabase({ engine: "postgres" });
        const one = async (sql, ...params) => (await db.query(`SELECT ${sql}`, params)).rows[0][0];
        assert.equal(await one("1234567890123456789"), 1234567890123456789n);
        assert.equal(await one("9007199254740991"), 9007199254740991);
        assert.equal(await one("1.10000000000000000001"), "1.10000000000000000001");
        assert.equal(await one("'2024-02-29 01:02:03.000004'::timestamp"),
          "2024-02-29T01:02:03.000004");
        assert.equal(await one("extract(epoch FROM $1::timestamptz)::int", new Date(5000)), 5);
        for (const [type, value] of [
          ["int8", -(2n ** 63n)], ["float8", NaN], ["float8", -Infinity], ["float8", 1e20],
          ["bytea", bytes(0, 255)], ["int8[]", [1, null, 2n ** 60n]], ["text", "é😀"],
          ["jsonb", { big: [2n ** 80n], bigint: "1", quoted: '\\\\":12345678901234567890' }],
        ]) assert.deepEqual(await one(`$1::${type}`, value), value);
        await refused(one("$1", undefined), "invalid_request");
        await assert.rejects(one("1 / 0"), { code: "database_error", sqlstate: "22012" });""",
    "database work": r"""
        const db = await client.createDatabase({ engine: "sqlite" });
        const numbers = Array.from({ length: 5000 }, (_, index) => index);
        const csv = ["n", ...numbers].join("\n");
        assert.equal(await db.seed(csv, { format: "csv", table: "t" }), 5000);
        assert.deepEqual((await all(db.stream("SELECT n FROM t"))).flat(), numbers);
        for await (const _ of db.stream("SELECT n FROM t")) break;
        assert.ok((await db.query("SELECT n FROM t", [], { maxRows: 1 })).truncated);
        const fork = await db.fork();
        const remove = (on, n) => on.execute("DELETE FROM t WHERE n < :n", { n });
        assert.equal((await db.transaction((on) => remove(on, 10))).rowcount, 10);
        const failing = async (on) => (await remove(on, 99), null.x);
        await assert.rejects(db.transaction(failing), TypeError);
        const left = async (on) => (await on.query("SELECT count(*) FROM t")).rows[0][0];
        assert.equal(await left(await client.database(db.id)), 4990);
        assert.equal(await left(fork), 5000);
        await fork.close();
        await refused(left(fork), "room_closed");""",
    "local packages go to an isolate": """
        const cheerio = new URL("node_modules/cheerio", `file://${process.cwd()}/`);
        const room = await client.createRoom({ wall: "isolate", modules: { cheerio } });
        const code = "import { load } from 'cheerio'; load('<p>&eacute;').text() as string";
        assert.equal((await room.run(code, { language: "typescript" })).value, "é");
        await room.close();""",
    "mistakes": """
        await refused(connect(url, `sr_${"0".repeat(48)}`), "unauthorized");
        for (const bad of [undefined, "", "a b"]) await refused(connect(url, bad), "unauthorized");
        await refused(connect(url.slice("http://".length), token), "invalid_request");
        await refused(connect(url, token, { websocket: 1 }), "invalid_request");
        await (await connect(`${url}/`, ` ${token}\\n`)).close();
        await assert.rejects(client.call("list_room"), { code: "not_found", hint: /list_rooms/ });
        const room = await client.createRoom({ wall: "isolate" });
        const loop = {}; loop.env = loop;
        // The server cannot say which request was too deep or too large, so these would hang.
        for (const [options, code] of [
          [{ timout: 1 }, "invalid_request"], [{ timeout: NaN }, "invalid_request"],
          [{ onStdout: 1 }, "invalid_request"], [loop, "invalid_request"],
          [{ timeout: 10n ** 5000n }, "invalid_request"], [{ a: "é".repeat(9 << 20) }, "too_large"],
          [{ a: new Uint8Array(65 << 20) }, "too_large"], [{ a: Array(2e5).fill([]) }, "too_large"],
        ]) await refused(room.run("1", options), code);
        await refused(client.createRoom({ functions: { f: "f" } }), "invalid_request");
        await refused(client.createRoom({ limits: { memory: "1TiB" } }), "forbidden");
        const other = await connect(url, token);
        const waiting = (await other.room(room.id)).run(FOREVER);
        await other.close();
        await refused(waiting, "connection_lost");
        await refused(other.call("list_rooms"), "connection_lost");""",
    "a WebSocket from elsewhere": """
        delete globalThis.WebSocket;
        await assert.rejects(connect(url, token), { code: "unsupported", hint: /WebSocket/ });
        const { WebSocket } = await import("ws");
        await refused(connect(url, "sr_wrong", { WebSocket }), "unauthorized");
        const other = await connect(url, token, { WebSocket });
        const room = await other.createRoom({ wall: "isolate" });
        await room.writeFile("a", new Uint8Array(5000).fill(200));
        assert.deepEqual(await room.readFile("a"), new Uint8Array(5000).fill(200));
        await other.close();""",
    "integers in JSON": r"""
        const { parseExactly, stringify } =
          await import("./node_modules/sandroom/src/client/json.js");
        let seed = 1;
        const below = (n) => (seed = (seed * 48271) % 2147483647) % n;
        const several = (make) => Array.from({ length: below(5) }, make);
        const word = () => several(() => ['"', "\\", ":", ",", "9".repeat(20)][below(5)]).join("");
        const big = () => (below(2) ? 1n : -1n) * (2n ** 53n + BigInt(below(3)));
        const any = (depth) => [
          word, big, () => below(99) / 7e-30,
          () => 2 ** 53 - 1, () => several(() => any(depth - 1)),
          () => Object.fromEntries(several(() => [word(), any(depth - 1)])),
        ][below(depth ? 6 : 4)]();
        for (let round = 0; round < 2000; round++) {
          const value = any(3);
          assert.deepEqual(parseExactly(stringify(value)), value);
        }""",
}
# These run in a folder of their own, with a token that reaches the server's host.
LOCAL_PRELUDE = """
import fs from "node:fs";
process.chdir(%s);
const warnings = [];
process.on("warning", ({ name, message }) => name === "SandroomWarning" && warnings.push(message));
const read = (path) => fs.readFileSync(path, "utf8");
const modeOf = (path) => fs.statSync(path).mode & 0o777;
"""
WITH_LOCAL_FILES = {
    "folders go in and come out": """
        const room = await client.createRoom();
        const large = new Uint8Array((2 << 20) + 1).map((_, index) => index % 251);
        fs.mkdirSync("in/empty", { recursive: true });
        fs.writeFileSync("in/large", large);
        fs.writeFileSync("in/none", "");
        fs.writeFileSync("in/tool", "echo ran", { mode: 0o700 });
        fs.writeFileSync("canary", "private");
        fs.symlinkSync("../canary", "in/link");
        await room.upload("in/");
        assert.equal((await room.exec("in/tool; readlink in/link")).stdout, "ran\\n../canary\\n");
        const saved = await room.download("in", "out");
        const names = ["large", "none", "tool"];
        assert.deepEqual(saved, names.map((name) => fs.realpathSync(`out/${name}`)));
        assert.deepEqual(fs.readdirSync("out").sort(), ["empty", ...names]);
        assert.equal(Buffer.compare(fs.readFileSync("out/large"), large), 0);
        assert.equal(modeOf("out/tool") & 0o100, 0o100);
        await eventually(() => warnings.length);
        assert.match(warnings[0], /left out ".*in.link"/);
        const only = (file) => file.name === "tool";
        assert.equal((await room.download("in", "some", { only })).length, 1);
        await room.upload("canary", "named/copy");
        await room.download("named/copy", "out");
        fs.chmodSync("out/copy", 0o600);
        await room.download("in/tool", "out/copy");
        assert.deepEqual([read("out/copy"), modeOf("out/copy")], ["echo ran", 0o700]);
        await refused(room.upload("missing"), "file_not_found");
        await refused(room.download("in", "out", { max_size: 1 }), "invalid_request");""",
    "a download stays in its folder, and is whole or absent": """
        for (const name of ["out", "elsewhere", "shared"]) fs.mkdirSync(name);
        const mounts = [{ source: fs.realpathSync("shared"), target: "/shared", writable: true }];
        const room = await client.createRoom({ mounts });
        await room.exec("mkdir -p a/sub b/shut; echo new | tee a/file a/sub/file b/open b/secret");
        fs.writeFileSync("elsewhere/file", "canary");
        fs.symlinkSync("../elsewhere/file", "out/file");
        fs.symlinkSync("../elsewhere", "out/sub");
        await refused(room.download("a", "out"), "not_a_directory");
        assert.equal(read("out/file"), "new\\n");
        fs.symlinkSync("../elsewhere", "shared/link");
        fs.symlinkSync("shared/link", "chain");
        for (const target of ["shared", "shared/link/file", "chain/file"]) {
          await refused(room.download("a/file", target), "invalid_request");
        }
        const call = client.call.bind(client);
        client.call = async (method, ...rest) => {
          const result = await call(method, ...rest);
          if (method === "list_files") result.items[0].name = "../elsewhere/file";
          return result;
        };
        await refused(room.download("a", "out"), "file_error");
        client.call = call;
        assert.equal(read("elsewhere/file"), "canary");
        await room.exec("truncate -s 5M sparse; chmod 0 b/shut b/secret");
        await refused(room.download("sparse", "out/file", { maxSize: "3MiB" }), "too_large");
        assert.deepEqual([fs.readdirSync("out"), read("out/file")], [["file", "sub"], "new\\n"]);
        const denied = { code: "permission_denied", hint: /shut.*secret/ };
        await assert.rejects(room.download("b", "b"), denied);
        assert.equal(read("b/open"), "new\\n");""",
    "changes": """
        fs.writeFileSync("kept", "old");
        const mounts = [{ source: process.cwd(), target: "/work", copyOnWrite: true }];
        const room = await client.createRoom({ mounts });
        await room.writeFile("/work/kept", "dropped");
        await (await room.changes()).drop();
        await room.writeFile("/work/new", "applied");
        const changes = await room.changes("/work");
        assert.deepEqual(changes.files, [{ path: "new", type: "added" }]);
        assert.ok(changes.diff.includes("+applied") && !fs.existsSync("new"));
        await changes.apply();
        assert.deepEqual([read("kept"), read("new")], ["old", "applied"]);""",
    "network rules and secrets": """
        const { createServer } = await import("node:http");
        const keys = [];
        const api = createServer((request, reply) => (keys.push(request.headers.key), reply.end()));
        await once(api.listen(0, "127.0.0.1"), "listening");
        const host = `127.0.0.1:${api.address().port}`;
        const room = await client.createRoom({ network: { allow: [] } });
        const get = async () =>
          (await room.exec(`curl -sf --noproxy '' -H "Key: $KEY" http://${host}/`)).ok;
        assert.equal(await get(), false);
        await room.setNetwork({ allow: [`http://${host}`], maxRequests: 9 });
        await room.setSecret("KEY", { value: "made-up-key", hosts: [`http://${host}`] });
        await refused(room.setSecret("KEY", null), "invalid_request");
        assert.ok(await get());
        await room.revokeSecret("KEY");
        assert.ok(await get());
        assert.deepEqual(keys.map((key) => key === "made-up-key"), [true, false]);
        const completed = () => room.actions({ outcome: "completed" });
        await eventually(async () => (await completed()).length === 2);
        api.close();
        api.closeAllConnections();""",
}
ON_A_FLAKY_LINK = {
    "nothing is lost or repeated": r"""
        const calls = [];
        const note = async (n) => (calls.push(n), n % 7 || (await ask("cut")), n);
        const room = await client.createRoom({ functions: { note } });
        let heard = "";
        const cell = await room.run(
          "from sandroom_host import host\nfor n in range(40): print(host.note(n), 'x' * 50000)",
          { onStdout: (piece) => (heard += piece) },
        );
        const numbers = Array.from({ length: 40 }, (_, n) => n);
        assert.deepEqual(calls, numbers);
        assert.ok(cell.ok && heard === numbers.map((n) => `${n} ${"x".repeat(50000)}\n`).join(""));
        assert.ok(statuses.filter((status) => status === "reconnecting").length >= 6);""",
    "a command whose reply was lost runs once": r"""
        const room = await client.createRoom();
        await ask("swallow");
        const running = room.exec("echo ran >>log; echo out");
        await ask("await exec.done");
        await ask("cut");
        assert.equal((await running).stdout, "out\n");
        assert.equal(text(await room.readFile("log")), "ran\n");""",
    "a silent connection is made again": """
        // No beat counts before the link is silent, or a slow handshake would fail the connect.
        let [isSilent, hasNoticed] = [false, false];
        const every = setInterval;
        globalThis.setInterval = (beat, delay) => every(() => isSilent && beat(), delay);
        const onStatus = (status) => (hasNoticed ||= status === "reconnecting");
        const watchful = await connect(url, token, { heartbeat: 0.1, onStatus });
        await ask("swallow");
        const listing = watchful.call("list_rooms");
        isSilent = true;
        await eventually(() => hasNoticed);
        await ask("cut");
        assert.deepEqual((await listing).items, []);
        await watchful.close();""",
    "after its session has ended, only what was never sent is sent": """
        let [isDown, resuming] = [false, null];
        class Gated extends WebSocket {
          constructor(address, protocols) {
            super(isDown ? address.replace("/rpc", "/nothing") : address, protocols);
            if (address.includes("received")) resuming = [address, protocols];
          }
        }
        const gated = await connect(url, token, { WebSocket: Gated });
        const room = await gated.createRoom({ wall: "isolate" });
        const running = refused(room.run(FOREVER), "connection_lost");
        await ask("await run");
        isDown = true;
        await ask("cut");
        await eventually(() => resuming);
        const unsent = gated.call("list_rooms");
        const ender = new WebSocket(...resuming);
        await once(ender, "message");
        ender.close(1000);
        await ask("await run.failed");
        isDown = false;
        await running;
        assert.equal((await unsent).items[0].id, room.id);
        await gated.close();""",
    "a room that is made too late is closed": """
        const stop = new AbortController();
        await ask("swallow");
        const creating = client.createRoom({ signal: stop.signal });
        await ask("await room.created");
        stop.abort();
        await assert.rejects(creating, { name: "AbortError" });
        await ask("cut");
        await ask("await room.closed");""",
}
TYPED = """
import { connect, SandroomError } from "sandroom/client";
import type { Cell, Client, Database, Process, Room, Stack, Watch } from "sandroom/client";
await using client = await connect("url", "token", { WebSocket });
await using db = await client.createDatabase({ engine: "sqlite", limits: { memory: "1GiB" } });
await using room = await client.createRoom({
  network: { allow: ["a.test"], maxRequests: 1 }, databases: { URL: db },
  functions: { a: (n: number) => n, b: { function: async () => 1, maxCalls: 1 } },
});
const code: number = (await room.exec(["ls"], { stdin: "", onStdout: (t) => t.trim() })).exitCode;
for await (const text of await room.spawn("ls", { pty: true })) text.trim();
await client.createRoom({ snapshot: await room.snapshot({ expiresIn: "1h" }) });
const count: number = await db.transaction(async (on) => (await on.query("", [1n])).rowcount);
const data: Uint8Array = await client.call("read_file", { room: room.id, path: "a" });
await client.call("exec", { room: "", command: "" }, { onOutput: (_, bytes) => bytes.byteLength });
const next: string | null = (await client.call("list_rooms")).next;
for await (const { state } of client.list("list_rooms")) state === "sleeping";
const isBusy = (error: unknown) => error instanceof SandroomError && error.code === "rate_limited";
// These list what the running package has, so the types can neither lack nor invent a name.
type Names<T> = Record<Exclude<keyof T, symbol>, 1>;
const names: [
  Names<Client>, Names<Room>, Names<Process>, Names<Database>, Names<Cell>, Names<Watch>,
  Names<Stack>,
] = %s;
// @ts-expect-error
await client.call("list_room");
// @ts-expect-error
await client.call("exec", { room: room.id });
// @ts-expect-error
await client.call("get_room");
// @ts-expect-error
await room.exec("ls", { timout: 1 });
// @ts-expect-error
client.list("get_room", { room: room.id });
// @ts-expect-error
await db.seed("", { format: "xml" });
"""
NAMES = """
const namesOf = (value) => value === Object.prototype ? [] :
  [...Object.getOwnPropertyNames(value), ...namesOf(Object.getPrototypeOf(value))];
const [room, db] = [await client.createRoom(), await client.createDatabase({ engine: "sqlite" })];
const handles = [client, room, await room.spawn("true"), db, await room.run("")];
handles.push(await room.watch(), await client.createStack({ services: { a: { image: "host" } } }));
await ask(JSON.stringify(handles.map((handle) => Object.fromEntries(
  namesOf(handle).filter((name) => name !== "constructor").map((name) => [name, 1])))));
"""


def play(script, url, token, do=None):
    command = ("node", "--experimental-websocket", "--no-warnings", "--input-type=module", "-e")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with started(*command, PRELUDE + script + ENDING, url, token, **pipes) as node:
        for line in node.stdout:
            do(line.strip())
            print(file=node.stdin, flush=True)
        assert node.wait() == 0


def test_the_generated_files_are_current():
    done = run(sys.executable, PROJECT / "scripts/client-types", "--check")
    assert not done.returncode, done.stderr


@pytest.mark.parametrize("name", SCRIPTS)
def test_under_node(served, name):
    play(SCRIPTS[name], served.url, served.token())


@pytest.mark.parametrize("name", WITH_LOCAL_FILES)
def test_with_local_files(served, name, tmp_path):
    script = LOCAL_PRELUDE % json.dumps(str(tmp_path)) + WITH_LOCAL_FILES[name]
    play(script, served.url, served.token(host_access=True))


@pytest.mark.parametrize("name", ON_A_FLAKY_LINK)
def test_on_a_flaky_link(served, name):
    direct = served.http(token := served.token())

    def do(deed):
        if deed == "cut":
            link.cut()
        elif deed == "swallow":
            link.swallows_replies = True
        else:
            eventually(lambda: direct.get(f"/api/events?type={deed[6:]}").json()["items"])

    with FlakyLink(served.port) as link:
        play(ON_A_FLAKY_LINK[name], link.url, token, do)


def test_the_client_renews_a_lease_until_it_is_closed(served):
    script = """
        const other = await connect(url, token);
        const room = await other.createRoom({ wall: "isolate", lease: 4 });
        await ask(room.id);
        await other.close();
        await eventually(async () => !(await all(client.list("list_rooms"))).length);"""

    def until_renewed(room):
        calls = lambda: [(call["operation"], call["room"]) for call in served.logged("call")]  # noqa: E731
        eventually(lambda: ("renew_lease", room) in calls())

    play(script, served.url, served.token(), until_renewed)


def test_a_revoked_token_and_a_server_that_has_gone(served):
    script = """
        const room = await client.createRoom({ wall: "isolate" });
        const running = refused(room.run(FOREVER), "unauthorized");
        await ask("revoke");
        await running;
        await refused(client.call("list_rooms"), "unauthorized");
        await ask("close");
        await refused(connect(url, token), "connection_lost");
        process.exit();"""

    def do(deed):
        access().revoke(token) if deed == "revoke" else link.close()

    with FlakyLink(served.port) as link:
        play(script, link.url, token := served.token(), do)


def test_types(served):
    play(NAMES, served.url, served.token(), lambda names: check_types(TYPED % names))


def test_in_workerd(served):
    source = """
        import { connect } from "sandroom/client";
        export default { async fetch(request) {
          const [url, token] = await request.json();
          const { code } = await connect(url, "sr_wrong").catch((error) => error);
          const client = await connect(url, token);
          const room = await client.createRoom();
          await room.writeFile("a", new Uint8Array(5000));
          const { stdoutBytes } = await room.exec("cat a");
          const { length } = await room.readFile("a");
          const local = await room.upload("a").catch((error) => error);
          await room.close();
          await client.close();
          return Response.json([code, stdoutBytes.length, length, local.code]);
        } };"""
    with workerd(source, reaches_loopback=True) as send:
        reply = send(json.dumps([served.url, served.token()]))
    assert reply == '["unauthorized",5000,5000,"unsupported"]'


def test_the_manual(served):
    (snippet,) = [code for code in snippets("js") if "sandroom/client" in code]
    env = os.environ | {"SANDROOM_URL": served.url, "SANDROOM_TOKEN": served.token()}
    command = ("node", "--experimental-websocket", "--input-type=module")
    assert must(*command, input=snippet, cwd=application(), env=env).startswith("1\n2\n3\nroom.")
