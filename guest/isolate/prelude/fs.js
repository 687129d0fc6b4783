// The common part of Node's `fs`, over files.js. Without an encoding, data is a Buffer.
const files = require("files");
const buffer = () => require("built_ins").Buffer;

// These need no Buffer.
const CODECS = {
  __proto__: null,
  utf8: [
    (text) => native.encode(text.toWellFormed()),
    (bytes) => new (require("encoding").TextDecoder)("utf-8", { ignoreBOM: true }).decode(bytes),
  ],
  base64: [(text) => Uint8Array.fromBase64(text), (bytes) => bytes.toBase64()],
  hex: [(text) => Uint8Array.fromHex(text), (bytes) => bytes.toHex()],
};

function codec(options, fallback) {
  const name = (typeof options === "string" ? options : options?.encoding) ?? fallback;
  if (!name) return undefined;
  const found = CODECS[name.toLowerCase().replace("-", "")];
  if (!found && !buffer().isEncoding(name)) throw new TypeError(`Unknown encoding: ${name}`);
  return found ?? [(text) => buffer().from(text, name), (bytes) => buffer().from(bytes).toString(name)];
}

function base64(data, options) {
  if (typeof data === "string") return codec(options, "utf8")[0](data).toBase64();
  if (!ArrayBuffer.isView(data)) throw new TypeError("The data must be a string or a typed array");
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength).toBase64();
}

function stat(path) {
  const { size, modified } = files.stat(path);
  return {
    size: size ?? 0,
    mtimeMs: modified,
    mtime: new Date(modified),
    isFile: () => size !== null,
    isDirectory: () => size === null,
    isSymbolicLink: () => false,
  };
}

function refuse(code, path) {
  throw Object.assign(new Error(`${code}: '${path}'`), { code, path });
}

const calls = {
  readFile(path, options) {
    const bytes = files.read(path);
    const decode = codec(options)?.[1];
    return decode ? decode(bytes) : Object.setPrototypeOf(bytes, buffer().prototype);
  },
  writeFile(path, data, options) {
    if (options?.flag?.includes("x") && files.exists(path)) refuse("EEXIST", path);
    files.writePart(path, base64(data, options), options?.flag?.[0] === "a");
  },
  appendFile: (path, data, options) => files.writePart(path, base64(data, options), true),
  copyFile: (source, target) => calls.writeFile(target, files.read(source)),
  mkdir: (path, options) => files.makeFolder(path, Boolean(options?.recursive)),
  readdir(path, options) {
    const names = files.list(path, Boolean(options?.recursive));
    return options?.withFileTypes ? names.map((name) => ({ name, ...stat(`${path}/${name}`) })) : names;
  },
  rename: files.move,
  rm(path, options) {
    if (options?.force && !files.exists(path)) return;
    if (!options?.recursive && stat(path).isDirectory()) refuse("EISDIR", path);
    files.remove(path, true);
  },
  rmdir: (path) => (stat(path).isFile() ? refuse("ENOTDIR", path) : files.remove(path, false)),
  unlink: (path) => calls.rm(path),
  access: (path) => void stat(path),
  stat,
  lstat: stat,
};

function existsSync(path) {
  try {
    return files.exists(path);
  } catch {
    return false;
  }
}

const fs = (exports.fs = { promises: {}, existsSync });
for (const [name, call] of Object.entries(calls)) {
  fs[`${name}Sync`] = call;
  const promised = (fs.promises[name] = async (...values) => call(...values));
  // With a callback as in Node, and otherwise as a promise.
  fs[name] = (...values) => {
    if (typeof values.at(-1) !== "function") return promised(...values);
    const callback = values.pop();
    promised(...values).then((result) => callback(null, result), callback);
  };
}
