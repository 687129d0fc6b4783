// Runs JavaScript and TypeScript cells, one after another. rooms/features/cells.py is the other end.
// Descriptor 3 is a socket to the host, with the messages of guest/python/_sandroom/cells.py.
"use strict";
if (parseInt(process.versions.node) < 18) process.exit(127);
const net = require("node:net");
const scope = require("./scope.cjs"); // first, so that it sees only Node's own globals
const { isBackground, timerFunction } = require("./activity.cjs");
const { Cell, INTERRUPT_REPLY } = require("./cell.cjs");
const functions = require("./host.cjs");
const interrupts = require("./interrupts.cjs");
const modules = require("./modules.cjs");
const { failure, toJson } = require("./results.cjs");
require("./output.cjs");

const MAX_LATE_ERROR = 1 << 16; // bytes
const EXITED = Symbol("process.exit");
const SIGNAL_DELAY = 25; // milliseconds
const { setImmediate, setTimeout } = globalThis;
const exit = process.exit.bind(process);
const control = new net.Socket({ fd: 3 }).setEncoding("utf8");
let cell;
let count = 0;
let wasSignalled = false; // since the last cell began

// Sets or removes variables, and returns the argument that would undo that.
function swapEnvironment(variables) {
  const before = {};
  for (const [name, value] of Object.entries(variables ?? {})) {
    before[name] = process.env[name];
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  return before;
}

function run(request) {
  swapEnvironment(request.env);
  if (request.reseed) {
    require("./reseed.cjs").reseed();
    functions.disconnect();
  }
  const before = swapEnvironment(request.cell_env);
  process.exitCode = undefined;
  interrupts.reset();
  control.write(" ");
  cell = new Cell(`<cell ${++count}>`, request.limit, (reply, isCutShort) => {
    cell = undefined;
    if (isCutShort) functions.disconnect();
    // What the cell's last promises still print belongs to it.
    setImmediate(() => {
      swapEnvironment(before);
      // An interrupt kills the cell's children, and `execSync` may throw before Node sees the signal.
      control.write(`${toJson(wasSignalled && reply.error ? INTERRUPT_REPLY : reply)}\n`);
    });
  });
  cell.start(request);
}

// A signal that was meant for the last cell must not stop this one. It came before the request, but
// the loop may see it only in its next turn, and Node's own thread for SIGINT a little later.
function runAfterSignals(request) {
  const start = () => {
    if (wasSignalled) setTimeout(start, SIGNAL_DELAY);
    else run(request);
    wasSignalled = false;
  };
  setImmediate(setImmediate, start);
}

function onUncaught(error) {
  if (error === EXITED) return;
  if (cell && !isBackground()) cell.fail(error);
  else console.error(failure(error, MAX_LATE_ERROR).error.traceback);
}

process.on("uncaughtException", onUncaught).on("unhandledRejection", onUncaught);
process.on("SIGURG", () => {
  wasSignalled = true;
  cell?.fail(interrupts.INTERRUPTED);
});
process.exit = (code) => {
  if (!isBackground()) cell?.exit(code ?? process.exitCode);
  throw EXITED;
};
process.argv.length = 1;
process.execArgv = [];
Error.stackTraceLimit = 30; // the runner's own frames take some

const NAMES = {
  require: modules.require,
  module: modules.module,
  exports: modules.module.exports,
  __dirname: process.cwd(),
  __filename: modules.cellFile(),
  setTimeout: timerFunction("setTimeout"),
  setInterval: timerFunction("setInterval"),
  host: functions.host,
  fs: require("node:fs"),
};
if (!globalThis.crypto) globalThis.crypto = require("node:crypto").webcrypto; // Node 18
for (const [name, value] of Object.entries(NAMES)) scope.provide(name, () => value);

let line = "";
control.on("close", () => exit(0)).on("error", () => exit(0));
control.on("data", (data) => {
  line += data;
  if (!data.endsWith("\n")) return;
  runAfterSignals(JSON.parse(line));
  line = "";
});
