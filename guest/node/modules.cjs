// `require` and `import` for cells, which resolve as if the cell were a file in the current folder.
"use strict";
const { existsSync } = require("node:fs");
const Module = require("node:module");
const path = require("node:path");
const { pathToFileURL } = require("node:url");

const NOT_FOUND = /^ERR_(MODULE_NOT_FOUND|UNSUPPORTED_DIR_IMPORT)$/;

const isFile = (name) => /^(\.\.?(\/|$)|\/|file:)/.test(name);
const cellFile = (exports.cellFile = () => path.join(process.cwd(), "cell.js"));

// Node remembers a package.json that it did not find, and would then misread the package once it is
// installed. So it is asked only about packages that are there.
function checkInstalled(name, load) {
  if (isFile(name) || Module.isBuiltin(name) || /^#|:/.test(name)) return;
  const [root] = /^(@[^/]*\/)?[^/]*/.exec(name);
  const places = load.resolve.paths(name).map((folder) => path.join(folder, root));
  if (places.some((place) => existsSync(place) || existsSync(`${place}.js`))) return;
  const message = `Cannot find module '${name}'. Install it with npm, or add it with Image().npm("${root}").`;
  throw Object.assign(new Error(message), { code: "MODULE_NOT_FOUND" });
}

exports.require = new Proxy(() => {}, {
  apply(_, __, [name]) {
    const load = Module.createRequire(cellFile());
    if (typeof name === "string") checkInstalled(name, load);
    if (isFile(name)) require("./loaders.cjs").extendRequire();
    return load(name);
  },
  get: (_, key) => (key === "main" ? exports.module : Module.createRequire(cellFile())[key]),
});

exports.module = { exports: {} };

const importers = new Map(); // by the file that they resolve from

function importer() {
  const file = cellFile();
  if (!importers.has(file)) {
    const module = new Module(file);
    module._compile("module.exports = (name) => import(name)", file);
    importers.set(file, module.exports);
  }
  return importers.get(file);
}

const failures = new Map(); // how often each file has failed to load

// Node would remember a failure after the file is mended, so the next attempt has another URL.
async function importFile(name) {
  require("./loaders.cjs").extendImport();
  const parent = pathToFileURL(cellFile()).href;
  const url = new URL(require("./hooks.cjs").complete(name, parent), parent);
  const [key, count] = [url.href, failures.get(url.href) ?? 0];
  if (count) url.search = `attempt=${count}`;
  try {
    return await importer()(url.href);
  } catch (error) {
    failures.set(key, count + 1);
    throw error;
  }
}

async function importPackage(name) {
  const load = Module.createRequire(cellFile());
  checkInstalled(name, load);
  try {
    return await importer()(name);
  } catch (error) {
    if (!NOT_FOUND.test(error?.code)) throw error;
    let file; // `require` also finds "lodash/chunk", and the folders of NODE_PATH
    try {
      file = load.resolve(name);
    } catch {
      throw error;
    }
    return importer()(pathToFileURL(file).href);
  }
}

const facades = new Map(); // by a CommonJS module's exports

// Node finds a CommonJS module's names by reading its source, and misses many, such as all of lodash's.
function facade(value) {
  const index = facades.size;
  const names = Object(value) === value && !Array.isArray(value) ? Object.keys(value) : [];
  const lines = names
    .filter((name) => name !== "default" && /^[\w$]+$/.test(name))
    .map((name, n) => `let v${n}; try { v${n} = all["${name}"]; } catch {} export { v${n} as "${name}" };`);
  const source = `const all = globalThis[Symbol.for("sandroom.exports")][${index}]; export default all; ${lines.join("")}`;
  (globalThis[Symbol.for("sandroom.exports")] ??= [])[index] = value;
  return import(`data:text/javascript;base64,${Buffer.from(source).toString("base64")}`);
}

exports.load = async (name) => {
  const isJson = name.endsWith(".json") && !name.startsWith("file:");
  const namespace = isJson ? { default: exports.require(name) } : await (isFile(name) ? importFile : importPackage)(name);
  const value = namespace.default;
  const isCommonJs = Object.values(require.cache).some((module) => module.exports === value);
  if (!isCommonJs || !("default" in namespace)) return namespace;
  if (!facades.has(value)) facades.set(value, facade(value));
  return facades.get(value);
};
