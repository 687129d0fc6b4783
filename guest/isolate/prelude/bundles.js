// Third-party code and data, from guest/isolate/packages. The host keeps them, and not the guest's
// module, so that snapshots do not carry them.
const BUILD = "the build puts the id of its bundles here";
const loaded = new Map();

// The host answers with no bytes for a file that it does not have.
function read(file) {
  const bytes = native.askForBytes(JSON.stringify(["bundle", file]));
  return bytes.length ? bytes : undefined;
}

exports.text = (file) => {
  const bytes = read(file);
  return bytes && native.decode(bytes);
};

// Bytecode fits only the build that made it. The guest of an older snapshot compiles the source.
function compiled(name) {
  const bytecode = read(`${name}.${BUILD}.qbc`);
  if (bytecode) return native.deserialise(bytecode);
  const source = exports.text(`${name}.js`);
  return source && native.compile(source, "<input>", 0); // errors.js hides frames of this name
}

function requireInBundle(specifier) {
  const [kind, name] = specifier.split(":");
  if (kind === "prelude") return require(name);
  return kind === "node" ? require("built_ins").load(name) : exports.load(name);
}

// Gives a bundle's exports, or undefined if there is no such bundle.
exports.find = (name) => {
  if (loaded.has(name)) return loaded.get(name);
  const code = compiled(name);
  if (!code) return undefined;
  const module = { exports: {} };
  native.execute(code)(native.builtIns)(module, module.exports, requireInBundle);
  loaded.set(name, module.exports);
  return module.exports;
};

exports.load = (name) => {
  const found = exports.find(name);
  if (found === undefined) throw new Error(`This installation of Sandroom has no bundle '${name}'`);
  return found;
};
