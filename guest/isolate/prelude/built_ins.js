// The built-in modules of Node that an isolate has. Each is loaded on first use.
const bundled = (name) => () => require("bundles").load(name);
const load = (name) => MODULES[name]();

function path() {
  const posix = require("bundles").load("path");
  posix.toNamespacedPath ??= (text) => text;
  return posix;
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
  util: bundled("util"),
  "util/types": () => load("util").types,
};

exports.has = (name) => name in MODULES;
exports.load = load;
Object.defineProperty(exports, "Buffer", { get: () => load("buffer").Buffer });
