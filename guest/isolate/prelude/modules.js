// Imports and `require`. Nothing can be loaded but the host's `modules`, and the built-in ones.
const { cell } = require("core");
const builtIns = require("built_ins");
const resolver = require("resolve");
const AS_MODULE = 1;
const FULFILLED = 1;
const REJECTED = 2;
const HANDOVER = "sandroom.module"; // a global that no cell can declare
const REQUIRED = "required:"; // starts the name of a module through which `require` imports
const FAILED = "\n// This TypeScript does not compile."; // ends the code that throws its error

const commonJs = new Map();
const unfinished = new Set(); // of `commonJs`
const esModules = new Set();
const namespaces = new Map(); // what `require` gives for each of `esModules`
let lastCell;

// A module whose loading ended with an earlier cell has only part of its exports.
function forgetUnfinished() {
  if (lastCell === cell.count) return;
  lastCell = cell.count;
  native.forgetUnfinishedModules();
  for (const name of unfinished) commonJs.delete(name);
  unfinished.clear();
}

function takeSource(name) {
  const source = resolver.takeSource(name);
  if (source.endsWith(FAILED)) native.execute(native.compile(source, name, 0));
  return source;
}

const isBuiltIn = (name) => name.startsWith("node:") && builtIns.has(name.slice(5));
const isData = (name) => isBuiltIn(name) || name === resolver.EMPTY || name.endsWith(".json");

exports.resolve = (name, base, kind = "import") => {
  forgetUnfinished();
  return base.startsWith(REQUIRED) ? name : resolver.resolve(name, base, kind);
};

function requireFrom(base) {
  const resolve = (name) => exports.resolve(String(name), base, "require");
  return Object.assign((name) => load(resolve(name)), { resolve });
}

function wrap(source, name) {
  const body = source.startsWith("#!") ? `//${source.slice(2)}` : source;
  // The outer function lets the body declare its own __dirname.
  const head = "((__filename, __dirname) => function (exports, require, module) {";
  const wrapper = native.execute(native.compile(`${head}${body}\n})`, name, 0));
  return wrapper(`/${name}`, `/${name.slice(0, Math.max(name.lastIndexOf("/"), 0))}`);
}

// Gives undefined for a source with the syntax of an ES module.
function wrapUnlessEsModule(source, name) {
  if (/\.m[jt]s$/.test(name)) return undefined;
  try {
    return wrap(source, name);
  } catch (error) {
    if (!/\b(import|export|await)\b/.test(source)) throw error;
    return undefined; // or it has an error, which compiling it again will report
  }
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

function cannotRequire(name, code, reason) {
  const message = `Cannot require the ES module '${name}', ${reason}: use import`;
  return Object.assign(new Error(message), { code });
}

// Runs `source`, which imports the module `name`, and gives its namespace without waiting.
function evaluateNow(source, name) {
  const compiled = native.compile(source, REQUIRED + name, AS_MODULE);
  if (native.needsLoadingModule(compiled)) {
    throw cannotRequire(name, "ERR_REQUIRE_CYCLE_MODULE", "which is in a cycle with its caller");
  }
  const evaluated = native.evaluateModule(compiled);
  const [state, error] = native.peek(evaluated);
  evaluated.catch(() => {}); // so that it does not count as unhandled
  if (state === REJECTED) throw error;
  if (state === FULFILLED) return native.namespace(compiled);
  throw cannotRequire(name, "ERR_REQUIRE_ASYNC_MODULE", "which has a top-level await");
}

// As Node does, this marks a default export for code that was compiled from ES modules.
function requireEsModule(name) {
  if (namespaces.has(name)) return namespaces.get(name);
  const from = `from ${JSON.stringify(name)};`;
  let { all } = evaluateNow(`export * as all ${from}`, name);
  if ("module.exports" in all) {
    all = all["module.exports"];
  } else if ("default" in all && !("__esModule" in all)) {
    const marked = `export * ${from} export { default } ${from} export const __esModule = true`;
    all = evaluateNow(marked, name);
  }
  namespaces.set(name, all);
  return all;
}

function load(name) {
  if (isBuiltIn(name)) return builtIns.load(name.slice(5));
  if (name === resolver.EMPTY) return {};
  if (commonJs.has(name)) return commonJs.get(name).exports;
  if (esModules.has(name)) return requireEsModule(name);
  const source = takeSource(name);
  if (name.endsWith(".json")) return run(name, (_, __, m) => (m.exports = JSON.parse(source)));
  const wrapped = wrapUnlessEsModule(source, name);
  return wrapped ? run(name, wrapped) : requireEsModule(name);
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
  if (isData(name) || commonJs.has(name)) return facade(name, load(name));
  const source = takeSource(name);
  const mayBeCommonJs =
    /\.c[jt]s$/.test(name) || source.includes("exports") || source.includes("require(");
  const wrapped = mayBeCommonJs && wrapUnlessEsModule(source, name);
  if (wrapped) return facade(name, run(name, wrapped));
  esModules.add(name);
  return source;
}

exports.compile = (name) => native.compile(asEsModule(name), name, AS_MODULE);

// Runs a cell's source as a module, and gives a promise of its namespace.
exports.evaluate = (source, name) => {
  forgetUnfinished();
  const compiled = native.compile(source, name, AS_MODULE);
  return native.evaluateModule(compiled).then(() => native.namespace(compiled));
};

exports.require = requireFrom("cell");
