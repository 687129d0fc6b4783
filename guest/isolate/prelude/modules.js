// Imports and `require`. Nothing can be loaded but the host's `modules`, and `fs`.
const { ask, cell } = require("core");
const AS_MODULE = 1;
const ENDINGS = ["", ".js", ".mjs", ".cjs", ".json", "/index.js", "/index.mjs"];
const builtIns = require("built_ins");
const HANDOVER = "sandroom.module"; // a global that no cell can declare

const sources = new Map(); // fetched, and not yet compiled
const known = new Set();
const commonJs = new Map();
const unfinished = new Set(); // of `commonJs`
let lastCell;

// A module whose loading ended with an earlier cell has only part of its exports.
function forgetUnfinished() {
  if (lastCell === cell.count) return;
  lastCell = cell.count;
  native.forgetUnfinishedModules();
  for (const name of unfinished) commonJs.delete(name);
  unfinished.clear();
}

function isThere(name) {
  if (known.has(name)) return true;
  const source = ask("module", name);
  if (source === null) return false;
  known.add(name);
  sources.set(name, source);
  return true;
}

function takeSource(name) {
  const source = sources.get(name) ?? ask("module", name);
  sources.delete(name);
  if (source === null) throw notFound(name);
  return source;
}

function notFound(name) {
  const message = `Cannot find module '${name}': only what is in \`modules\` can be imported`;
  return Object.assign(new ReferenceError(message), { code: "MODULE_NOT_FOUND" });
}

function normalise(path) {
  const parts = [];
  for (const part of path.split("/")) {
    if (part === "..") parts.pop();
    else if (part && part !== ".") parts.push(part);
  }
  return parts.join("/");
}

const withEnding = (path) => ENDINGS.map((ending) => path + ending).find(isThere);

function chooseExport(target, condition) {
  if (typeof target !== "object" || target === null) return target;
  for (const [key, option] of Object.entries(target)) {
    const fits = Array.isArray(target) || key === condition || key === "default";
    const chosen = fits && chooseExport(option, condition);
    if (chosen) return chosen;
  }
}

function inPackage(name, condition) {
  const [, root, rest] = /^((?:@[^/]*\/)?[^/]*)(.*)$/s.exec(name);
  if (!isThere(`${root}/package.json`)) return undefined;
  const manifest = load(`${root}/package.json`);
  const entry = manifest.exports?.[`.${rest}`] ?? (rest ? undefined : manifest.exports);
  const main = rest ? undefined : (condition === "import" && manifest.module) || manifest.main;
  const file = chooseExport(entry, condition) ?? main;
  return file && withEnding(normalise(`${root}/${file}`));
}

exports.resolve = (name, base, condition = "import") => {
  forgetUnfinished();
  const bare = name.replace(/^node:/, "");
  if (builtIns.has(bare) && (bare !== name || !isThere(name))) return `node:${bare}`;
  const isRelative = /^\.\.?(\/|$)/.test(name);
  const path = isRelative ? normalise(`${base}/../${name}`) : name;
  const found = isThere(path) ? path : (!isRelative && inPackage(path, condition)) || withEnding(path);
  if (!found) throw notFound(name);
  return found;
};

const requireFrom = (base) => (name) => load(exports.resolve(String(name), base, "require"));

function wrap(source, name) {
  const body = source.startsWith("#!") ? `//${source.slice(2)}` : source;
  return native.execute(native.compile(`(function (exports, require, module) {${body}\n})`, name, 0));
}

function run(name, wrapped) {
  const module = { exports: {} };
  unfinished.add(name);
  commonJs.set(name, module);
  try {
    wrapped.call(module.exports, module.exports, requireFrom(name), module);
  } catch (error) {
    commonJs.delete(name);
    throw error;
  }
  unfinished.delete(name);
  return module.exports;
}

function load(name) {
  if (name.startsWith("node:") && builtIns.has(name.slice(5))) return builtIns.load(name.slice(5));
  if (commonJs.has(name)) return commonJs.get(name).exports;
  const source = takeSource(name);
  if (name.endsWith(".json")) return run(name, (_, __, m) => (m.exports = JSON.parse(source)));
  return run(name, wrap(source, name));
}

// An ES module that stands for a CommonJS one.
function facade(name, value) {
  const keys = Object(value) === value && !Array.isArray(value) ? Object.keys(value) : [];
  const named = keys.filter((key) => key !== "default" && key.isWellFormed()).map(JSON.stringify);
  const slot = `globalThis["${HANDOVER}"]`;
  if (!globalThis[HANDOVER]) Object.defineProperty(globalThis, HANDOVER, { value: new Map() });
  globalThis[HANDOVER].set(name, value);
  const lines = named.map((key, n) => `const v${n} = v[${key}]; export { v${n} as ${key} };`);
  return `const v = ${slot}.get(${JSON.stringify(name)}); export default v; ${lines.join("")}`;
}

function asEsModule(name) {
  if (name.startsWith("node:") || name.endsWith(".json") || commonJs.has(name)) {
    return facade(name, load(name));
  }
  const source = takeSource(name);
  if (name.endsWith(".mjs") || !(source.includes("exports") || source.includes("require("))) {
    return source;
  }
  let wrapped;
  try {
    wrapped = wrap(source, name);
  } catch {
    return source; // it has ES syntax, or an error that compiling it will report
  }
  return facade(name, run(name, wrapped));
}

exports.compile = (name) => native.compile(asEsModule(name), name, AS_MODULE);

// Runs a cell's source as a module, and gives a promise of its namespace.
exports.evaluate = (source, name) => {
  forgetUnfinished();
  return native.evaluateModule(native.compile(source, name, AS_MODULE));
};

exports.require = requireFrom("cell");
