// The file system's rules, over the host's store, which is a flat map of paths with a quota.
const { ask } = require("core");
const WORKSPACE = "/workspace";
const CHUNK = 1 << 20;
const LONGEST_PATH = 4000;
const REASONS = {
  EEXIST: "file already exists",
  EINVAL: "invalid argument",
  EISDIR: "illegal operation on a directory",
  ENAMETOOLONG: "name too long",
  ENOENT: "no such file or directory",
  ENOSPC: "no space left on device",
  ENOTDIR: "not a directory",
  ENOTEMPTY: "directory not empty",
  EPERM: "operation not permitted",
};

function fail(code, path) {
  throw Object.assign(new Error(`${code}: ${REASONS[code]}, '${path}'`), { code, path });
}

function absolute(path) {
  if (typeof path !== "string") throw new TypeError("The path must be a string");
  if (!path) fail("ENOENT", path);
  const whole = path[0] === "/" ? path : `${WORKSPACE}/${path}`;
  if (whole.length > LONGEST_PATH) fail("ENAMETOOLONG", path.slice(0, 100));
  if (path.includes("\0") || !path.isWellFormed()) fail("EINVAL", path);
  const parts = [];
  for (const part of whole.split("/")) {
    if (part === "..") parts.pop();
    else if (part && part !== ".") parts.push(part);
  }
  return `/${parts.join("/")}`;
}

const parent = (path) => path.slice(0, path.lastIndexOf("/")) || "/";
const inside = (path) => (path === "/" ? path : `${path}/`);
const below = (path) => ask("store.list", inside(path)).filter((name) => name !== path).sort();

// { size, modified }, where a folder's size is null. Null if there is nothing.
function find(path) {
  const found = ask("store.stat", path);
  return found && { size: found[0], modified: found[1] };
}

function existing(path) {
  const found = find(path);
  if (!found) fail(find(parent(path))?.size >= 0 && !isFolder(parent(path)) ? "ENOTDIR" : "ENOENT", path);
  return found;
}

const isFolder = (path) => find(path)?.size === null;

function put(path, content, append) {
  if (!isFolder(parent(path))) existing(path);
  const now = Math.floor(require("clock").now()); // code may have replaced Date
  if (!ask("store.write", path, content, append, now)) fail("ENOSPC", path);
}

exports.absolute = absolute;
exports.exists = (path) => find(absolute(path)) !== null;
exports.stat = (path) => existing(absolute(path));

// Gives base64.
exports.readPart = (path, offset, length) => {
  if (existing((path = absolute(path))).size === null) fail("EISDIR", path);
  return ask("store.read", path, offset, length);
};

exports.read = (path) => {
  const bytes = new Uint8Array(exports.stat(path).size ?? 0);
  for (let offset = 0; offset < bytes.length || !offset; offset += CHUNK) {
    bytes.subarray(offset).setFromBase64(exports.readPart(path, offset, CHUNK));
  }
  return bytes;
};

// Takes base64. A write that does not fit changes nothing.
exports.writePart = (path, content, append) => {
  if (isFolder((path = absolute(path)))) fail("EISDIR", path);
  put(path, content, append);
};

exports.makeFolder = (path, recursive) => {
  const found = find((path = absolute(path)));
  if (found && !(recursive && found.size === null)) fail("EEXIST", path);
  if (found) return;
  const missing = [path];
  while (recursive && !find(parent(missing[0]))) missing.unshift(parent(missing[0]));
  for (const folder of missing) put(folder, null, false);
};

// Names relative to the folder.
exports.list = (path, recursive) => {
  if (existing((path = absolute(path))).size !== null) fail("ENOTDIR", path);
  const names = below(path).map((name) => name.slice(inside(path).length));
  return recursive ? names : names.filter((name) => !name.includes("/"));
};

exports.remove = (path, recursive) => {
  const children = existing((path = absolute(path))).size === null ? below(path) : [];
  if (path === "/" || path === WORKSPACE) fail("EPERM", path);
  if (children.length && !recursive) fail("ENOTEMPTY", path);
  for (const name of [...children.reverse(), path]) ask("store.remove", name);
};

exports.move = (source, target) => {
  const movesFolder = existing((source = absolute(source))).size === null;
  if (source === (target = absolute(target))) return;
  if (source === "/" || source === WORKSPACE) fail("EPERM", source);
  if (target.startsWith(inside(source))) fail("EINVAL", target);
  if (!isFolder(parent(target))) existing(target);
  if (find(target) && isFolder(target) !== movesFolder) {
    fail(movesFolder ? "ENOTDIR" : "EISDIR", target);
  }
  if (movesFolder && below(target).length) fail("ENOTEMPTY", target);
  const moved = movesFolder ? [source, ...below(source)] : [source];
  const pairs = moved.map((name) => [name, target + name.slice(source.length)]);
  if (pairs.some((pair) => pair[1].length > LONGEST_PATH)) fail("ENAMETOOLONG", target);
  if (!ask("store.move", pairs)) fail("ENOSPC", target);
};

function describe(path, name) {
  const { size, modified } = existing(path);
  return { name, path, type: size === null ? "directory" : "file", size: size ?? 0, modified };
}

// The host's own file calls.
const calls = {
  read: exports.readPart,
  write(path, content, append) {
    if (!find(parent(absolute(path)))) exports.makeFolder(parent(absolute(path)), true);
    exports.writePart(path, content, append);
  },
  list: (path, recursive) =>
    exports.list(path, recursive).map((name) => describe(inside(absolute(path)) + name, name)),
  stat: (path) => describe(absolute(path), absolute(path).split("/").pop()),
  mkdir: (path) => exports.makeFolder(path, true),
  move: exports.move,
  remove: exports.remove,
};

exports.answer = (name, values) => {
  try {
    return JSON.stringify(["done", { value: calls[name](...values) }]);
  } catch (error) {
    return JSON.stringify(["done", { code: error.code ?? "EINVAL", path: error.path }]);
  }
};
