// The built-in modules of Node that an isolate has. Each is loaded on first use.
const bundled = (name) => () => require("bundles").load(name);
const loaded = { __proto__: null };
const load = (name) => (loaded[name] ??= MODULES[name]());

function path() {
  const posix = require("bundles").load("path");
  posix.toNamespacedPath ??= (text) => text;
  return posix;
}

const TIMERS = "clearImmediate clearInterval clearTimeout setImmediate setInterval setTimeout";
const pick = (library, names) =>
  Object.fromEntries(names.split(" ").map((name) => [name, require(library)[name]]));

function timerPromises() {
  const timers = require("timers");
  const setTimeout = (delay, value, { signal } = {}) =>
    new Promise((resolve, reject) => {
      signal?.throwIfAborted();
      const timer = timers.setTimeout(resolve, delay, value);
      signal?.addEventListener("abort", () => (timers.clearTimeout(timer), reject(signal.reason)));
    });
  return { setTimeout, setImmediate: (value, options) => setTimeout(0, value, options) };
}

const MODULES = {
  __proto__: null,
  assert: bundled("assert"),
  "assert/strict": () => load("assert").strict,
  buffer: bundled("buffer"),
  events: bundled("events"),
  fs: () => require("fs").fs,
  "fs/promises": () => load("fs").promises,
  path,
  "path/posix": path,
  process: () => require("process").process,
  querystring: bundled("querystring"),
  stream: bundled("stream"),
  "stream/promises": () => load("stream").promises,
  string_decoder: bundled("string_decoder"),
  timers: () => pick("timers", TIMERS),
  "timers/promises": timerPromises,
  url: () => pick("url", "URL URLSearchParams"),
  util: bundled("util"),
  "util/types": () => load("util").types,
};

exports.has = (name) => name in MODULES;
exports.load = load;
Object.defineProperty(exports, "Buffer", { get: () => load("buffer").Buffer });
