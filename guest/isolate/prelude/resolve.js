// Finds the module that a specifier names, by Node's rules, among the host's `modules`.
// Those are a flat map of paths. A path that ends with a slash is a link from a package to one of
// its dependencies, and holds that one's folder. A folder here ends with a slash, or is "".
const { ask, cell } = require("core");
const builtIns = require("built_ins");
const ENDINGS = ["", ".js", ".mjs", ".cjs", ".json", ".ts", ".mts", ".cts"];
const EMPTY = (exports.EMPTY = "sandroom:empty"); // what a package's `browser` field turns off

const sources = new Map(); // fetched, and not yet taken
const known = new Set();
const manifests = new Map();
let missing = new Set(); // for one cell, since a restored isolate has other grants
let missingIn;

function isThere(path) {
  if (known.has(path)) return true;
  if (missingIn !== cell.count) [missing, missingIn] = [new Set(), cell.count];
  if (missing.has(path)) return false;
  const source = ask("module", path);
  if (source === null) return missing.add(path), false;
  known.add(path);
  sources.set(path, source);
  return true;
}

function notFound(name, base) {
  const importer = base?.includes("/") ? ` from '${base}'` : "";
  const hint = "only what is in `modules` can be imported";
  const message = `Cannot find module '${name}'${importer}: ${hint}`;
  return Object.assign(new ReferenceError(message), { code: "MODULE_NOT_FOUND" });
}

exports.takeSource = (path) => {
  const source = sources.get(path) ?? ask("module", path);
  sources.delete(path);
  if (source === null) throw notFound(path);
  return source;
};

function manifest(folder) {
  const path = `${folder}package.json`;
  if (!manifests.has(path) && isThere(path)) {
    try {
      manifests.set(path, Object(JSON.parse(exports.takeSource(path))));
    } catch (error) {
      throw new SyntaxError(`${path} is not JSON: ${error.message}`);
    }
  }
  return manifests.get(path);
}

function normalise(path) {
  const parts = [];
  for (const part of path.split("/")) {
    if (part === "..") parts.pop();
    else if (part && part !== ".") parts.push(part);
  }
  return parts.join("/");
}

const asFolder = (path) => path && `${path}/`;

// The folders that hold `path`, innermost first.
function* foldersOf(path) {
  for (let end = path.lastIndexOf("/"); end > 0; end = path.lastIndexOf("/", end - 1)) {
    yield path.slice(0, end + 1);
  }
  yield "";
}

const scopeOf = (path) => foldersOf(path).find(manifest);

// TypeScript names a module by the file that it would compile to.
function asFile(path) {
  const paths = [...ENDINGS.map((ending) => path + ending), path.replace(/(\.[mc]?)js$/, "$1ts")];
  return path ? paths.find(isThere) : undefined;
}

function folderMain(folder, kind) {
  const { main, module } = manifest(folder) ?? {};
  for (const entry of [kind === "import" && module, main]) {
    const path = typeof entry === "string" && normalise(folder + entry);
    const found = path && (asFile(path) ?? asFile(`${path}/index`));
    if (found) return found;
  }
  return asFile(`${folder}index`);
}

function fileOrFolder(text, kind) {
  const path = normalise(text);
  return (/(^|\/)\.{0,2}$/.test(text) ? undefined : asFile(path)) ?? folderMain(asFolder(path), kind);
}

// Gives a target's path, null if it is excluded, or undefined if no condition fits.
function chooseTarget(target, conditions) {
  if (typeof target === "string" || target === null) return target;
  for (const [key, option] of Object.entries(Object(target))) {
    const fits = Array.isArray(target) || key === "default" || conditions.includes(key);
    const chosen = fits ? chooseTarget(option, conditions) : undefined;
    if (chosen !== undefined) return chosen;
  }
}

// The most specific pattern has the longest text before its star, and then in all.
function matchPattern(map, name) {
  const fits = (key) => {
    const [head, tail, more] = key.split("*");
    const isPattern = tail !== undefined && more === undefined;
    return isPattern && name.length >= key.length && name.startsWith(head) && name.endsWith(tail);
  };
  const order = (a, b) => b.indexOf("*") - a.indexOf("*") || b.length - a.length;
  return Object.keys(map).filter(fits).sort(order)[0];
}

// Looks a name up in `exports` or `imports`. An isolate lacks most of Node, as a worker does, so
// it takes the build for Node only where there is no other.
function mapped(map, name, kind) {
  const key = Object.hasOwn(map, name) ? name : matchPattern(map, name);
  if (key === undefined) return undefined;
  let target = chooseTarget(map[key], [kind, "worker", "browser"]);
  if (target === undefined) target = chooseTarget(map[key], [kind, "node", "module-sync"]);
  if (!target || key === name) return target;
  const star = key.indexOf("*");
  return target.split("*").join(name.slice(star, name.length - (key.length - star - 1)));
}

function inPackage(folder, subpath, kind) {
  let map = manifest(folder)?.exports;
  if (map && (typeof map === "string" || !Object.keys(map)[0]?.startsWith("."))) map = { ".": map };
  const target = map ? mapped(map, `.${subpath}`, kind) : undefined;
  return target ? asFile(normalise(folder + target)) : undefined;
}

// A file that `exports` does not list can be imported too: the grant is what hides things.
const inFolder = (folder, subpath, kind) =>
  inPackage(folder, subpath, kind) ?? fileOrFolder(`${folder}.${subpath}`, kind);

function dependency(folder, name) {
  const place = `${folder}node_modules/${name}/`;
  if (isThere(place)) return sources.get(place);
  return manifest(place) && place;
}

function bare(specifier, base, kind) {
  const [, name, rest] = /^((?:@[^/]*\/)?[^/]*)(.*)$/s.exec(specifier);
  const subpath = rest === "/" ? "" : rest;
  const scope = scopeOf(base);
  const own = scope !== undefined && manifest(scope).name === name && inPackage(scope, subpath, kind);
  if (own) return own;
  const installed = (folder) => {
    const found = dependency(folder, name);
    return found === undefined ? undefined : inFolder(found, subpath, kind);
  };
  for (const folder of foldersOf(base)) {
    if (folder && dependency(folder, name) !== undefined) return installed(folder);
  }
  if (!rest && isThere(name)) return name;
  const granted = manifest(`${name}/`) && inFolder(`${name}/`, subpath, kind);
  if (granted) return granted;
  return (specifier.endsWith("/") ? undefined : asFile(specifier)) ??
    fileOrFolder(specifier, kind) ?? installed("");
}

function internal(specifier, base, kind) {
  const scope = scopeOf(base);
  const target = scope !== undefined && mapped(Object(manifest(scope).imports), specifier, kind);
  if (!target || target.startsWith("#")) return undefined;
  return find(target, `${scope}package.json`, kind);
}

function find(specifier, base, kind) {
  if (/^\.\.?(\/|$)/.test(specifier)) return fileOrFolder(`${base}/../${specifier}`, kind);
  if (specifier.startsWith("#")) return internal(specifier, base, kind) ?? asFile(specifier);
  const name = specifier.replace(/^node:/, "");
  if (!builtIns.has(name)) return bare(specifier, base, kind);
  // The host may grant a module in place of a built-in one.
  const mayReplace = name === specifier && name.split("/")[0] !== "fs";
  if (mayReplace && isThere(name)) return name;
  return (mayReplace && manifest(`${name}/`) && inFolder(`${name}/`, "", kind)) || `node:${name}`;
}

// A package may say what to use where a module of Node's is missing.
function browserReplacement(specifier, base, kind) {
  const scope = scopeOf(base);
  const replacement = scope === undefined ? undefined : manifest(scope).browser?.[specifier];
  if (replacement === false) return EMPTY;
  return typeof replacement === "string" && find(replacement, `${scope}package.json`, kind);
}

// `kind` is "import" or "require".
exports.resolve = (specifier, base, kind) => {
  const found = find(specifier, base, kind) || browserReplacement(specifier, base, kind);
  if (!found) throw notFound(specifier, base);
  return found;
};
