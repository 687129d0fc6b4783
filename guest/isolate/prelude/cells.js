// Cells that are more than a plain script: one with imports, a module, or an object literal.
const modules = require("modules");
const AS_CELL = 128;
const STRICT = 8;
const NAME = String.raw`[\p{ID_Start}$_][\p{ID_Continue}$]*`;
const COMMENT = /\/\*[^]*?\*\/|\/\/.*/g;
const IMPORT = new RegExp(
  String.raw`\bimport(?![\w$])(?!\s*[(.])((?:[^'"();/]|${COMMENT.source})*?)(['"])[^'"\n]*\2` +
    String.raw`(?:\s*with\s*\{[^}]*\})?`,
  "g",
);
const BOUND_NAME = new RegExp(String.raw`(${NAME})\s*(?:[,}]|from\s*$)`, "gu");

const blank = (text) => text.replace(/[^\n]/g, " ");

function attempt(code, name, flags = AS_CELL) {
  try {
    return native.compile(code, name, flags);
  } catch {
    return undefined;
  }
}

// The parser decides what is a statement, and what is only text in a string or a comment.
function takeImports(code, name) {
  let [rest, imports, names] = ["", "", []];
  for (const match of code.matchAll(IMPORT)) {
    const before = rest + code.slice(rest.length, match.index);
    if (!attempt(before, name) || attempt(`${before}@`, name)) continue;
    imports += `${blank(code.slice(rest.length, match.index))}${match[0]};`;
    rest = `${before};${blank(match[0]).slice(1)}`;
    names.push(...Array.from(match[1].replace(COMMENT, " ").matchAll(BOUND_NAME), (m) => m[1]));
  }
  return { rest: rest + code.slice(rest.length), imports, names };
}

// The engine never frees a module, so cells that begin alike share theirs.
const imported = new Map();

async function withImports({ imports, names }, compiled, name) {
  const id = name.slice(0, name.lastIndexOf("/") + 1) + imports.trim();
  const source = `${imports}export { ${names} };`;
  if (!imported.has(id)) imported.set(id, await modules.evaluate(source, name));
  const bindings = imported.get(id);
  for (const key of names) {
    native.forget(key);
    const define = (property) => Reflect.defineProperty(globalThis, key, property);
    const set = (value) => define({ value, writable: true });
    // A `var` of an earlier cell cannot become a getter.
    if (!define({ get: () => bindings[key], set, configurable: true })) set(bindings[key]);
  }
  return native.execute(compiled);
}

async function asModule(code, name) {
  const exported = await modules.evaluate(code, name);
  const any = Object.keys(exported).length > 0;
  return { value: "default" in exported ? exported.default : any ? { ...exported } : undefined };
}

exports.evaluate = (code, name) => {
  name = /^\/\/# sourceURL=(.+?)\s*$/m.exec(code.slice(code.lastIndexOf("//# sourceURL=")))?.[1] ?? name;
  const isLiteral = code.trimStart()[0] === "{" && code.trimEnd().endsWith("}");
  const whole = (isLiteral && attempt(`(${code})`, name)) || attempt(code, name);
  if (whole) return native.execute(whole);
  const parts = takeImports(code, name);
  const flags = parts.imports ? AS_CELL | STRICT : AS_CELL;
  const compiled = parts.imports && attempt(parts.rest, name, flags);
  if (compiled) return withImports(parts, compiled, name);
  if (/\bexport\b|\bimport\b/.test(parts.rest)) return asModule(code, name);
  return native.compile(parts.rest, name, flags); // throws the syntax error
};
