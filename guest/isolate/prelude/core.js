// Answers the host, and loads the other libraries on demand.
// docs/internals/isolates.md lists the messages.
const { parse, stringify } = JSON;
const { defineProperty, is } = Object;
const { index } = exports;
const libraries = { __proto__: null, core: exports };
const PENDING = 0;
const REJECTED = 2;
const AS_CELL = 128; // allows top-level await, and gives a promise of { value }

require = (name) => {
  if (libraries[name]) return libraries[name];
  const library = {};
  native.execute(native.library(index[name][0], index[name][1]))(native, require, library);
  return (libraries[name] = library);
};

const ask = (...message) => parse(native.ask(stringify(message)));

// The cell that is running. Libraries keep what must end with it here.
const cell = { count: 0, limit: 0, promise: undefined, timers: undefined, calls: undefined,
  rejected: undefined, exitCode: 0 };

function start(code, limit) {
  cell.limit = limit;
  cell.promise = cell.timers = cell.calls = cell.rejected = undefined;
  cell.exitCode = 0;
  const name = `cell-${++cell.count}`;
  let compiled;
  if (code.trimStart()[0] !== "{" && !code.includes("//# sourceURL=")) {
    try {
      compiled = native.compile(code, name, AS_CELL);
    } catch {} // cells.js tries again, and reports it
  }
  cell.promise = compiled ? native.execute(compiled) : require("cells").evaluate(code, name);
}

function advance() {
  native.drain();
  if (cell.rejected?.size) throw native.peek(cell.rejected.values().next().value)[1];
  if (cell.timers?.size || cell.calls?.size) {
    return stringify(["wait", cell.timers ? require("timers").delay() : null]);
  }
  const main = native.peek(cell.promise);
  cell.promise = undefined;
  if (main[0] === REJECTED) throw main[1];
  if (main[0] === PENDING) throw new Error("An await can never finish: nothing is left to do");
  const value = main[1].value;
  if (!cell.exitCode && value === undefined) return '["done",{}]';
  if (!cell.exitCode && isSimple(value)) return `["done",{"value":${value},"text":"${value}"}]`;
  return require("results").done(value);
}

const isSimple = (value) =>
  typeof value === "boolean" || (typeof value === "number" && is(value, value | 0));
const failed = (error) => require("results").failed(error);

function receive(text) {
  try {
    const message = parse(text);
    const kind = message[0];
    if (kind === "file") return require("files").answer(message[1], message[2]);
    const isRestored = message[kind === "run" ? 3 : 4];
    if (isRestored) for (const name in libraries) libraries[name].restored?.();
    if (kind === "run") {
      start(message[1], message[2]);
    } else if (kind === "wake") {
      require("timers").fire();
    } else if (kind === "strip") {
      return require("typescript").answer(message[1], message[2]);
    } else {
      require("calls").settle(message[1], message[2], message[3]);
    }
    return advance();
  } catch (error) {
    return failed(error);
  }
}

exports.ask = ask;
exports.cell = cell;
// The host keeps the output limit. This only saves sending it what it would drop.
exports.write = (stream, text) => ask("write", stream, text.slice(0, cell.limit + 1).toWellFormed());
exports.hooks = {
  receive,
  now: () => require("clock").now(),
  resolve: (name, base) => require("modules").resolve(name, base),
  compile: (name) => require("modules").compile(name),
  rejected(promise, handled) {
    (cell.rejected ??= new Set())[handled ? "delete" : "add"](promise);
  },
};

const onDemand = (library, names) => {
  for (const name of names.split(" ")) {
    const set = (value) => {
      defineProperty(globalThis, name, { value, writable: true, configurable: true });
      return value;
    };
    const get = () => set(require(library)[name]);
    defineProperty(globalThis, name, { get, set, configurable: true, enumerable: false });
  }
};
onDemand("abort", "AbortController AbortSignal Event EventTarget");
onDemand("built_ins", "Buffer");
onDemand("calls", "host");
onDemand("clock", "performance");
onDemand("clone", "structuredClone");
onDemand("console", "console");
onDemand("encoding", "TextDecoder TextEncoder");
onDemand("fetch", "fetch");
onDemand("fs", "fs");
onDemand("http", "Headers Request Response");
onDemand("locale", "Intl");
onDemand("modules", "require");
onDemand("process", "process");
onDemand("random", "crypto");
onDemand("timers", "clearImmediate clearInterval clearTimeout setImmediate setInterval setTimeout");
onDemand("url", "URL URLSearchParams");
Math.random = { random: () => require("random").fraction() }.random;

// The engine's own versions of these ignore their locale and their options.
const localised = (kind, name, implementation) => {
  const { [name]: value } = {
    [name](...values) {
      return require("locale")[implementation](this, ...values);
    },
  };
  defineProperty(kind.prototype, name, { value, writable: true, configurable: true });
};
localised(Array, "toLocaleString", "list");
localised(Object.getPrototypeOf(Int8Array), "toLocaleString", "list");
localised(String, "toLocaleUpperCase", "upperCase");
localised(String, "toLocaleLowerCase", "lowerCase");
localised(String, "localeCompare", "compare");
localised(Number, "toLocaleString", "number");
localised(BigInt, "toLocaleString", "bigint");
localised(Date, "toLocaleString", "both");
localised(Date, "toLocaleDateString", "date");
localised(Date, "toLocaleTimeString", "time");
globalThis.self = globalThis.global = globalThis;

// Most isolates need these. Loaded now, their code is in pages that all isolates share.
for (const name of ["brief", "console", "errors", "plain", "results"]) require(name);
