// Module hooks for the user's own files: TypeScript, imports with no ending, and either kind of module
// in a .js file. They work both on Node's thread for hooks and, from Node 22.15, on the main thread.
"use strict";
const fs = require("node:fs");
const Module = require("node:module");
const { fileURLToPath, pathToFileURL } = require("node:url");
const { compileFunction } = require("node:vm");
const { isTypeScript, stripFile } = require("./typescript.cjs");

const ENDINGS = [".ts", ".js", "/index.ts", "/index.js"];
const COMMON_JS_NAMES = ["require", "module", "__filename", "__dirname"];

let mainUrl; // of the script that Node was started with

const isFile = (url) => fs.statSync(url, { throwIfNoEntry: false })?.isFile();
const isUsers = (url) => url?.startsWith("file:") && !url.includes("/node_modules/") && !url.includes(__dirname);

// Returns the specifier of the file that TypeScript would take this one to mean.
function complete(specifier, parent) {
  if (!/^\.{0,2}\/|^\.\.?$/.test(specifier) || !isUsers(parent)) return specifier;
  const stem = specifier.replace(/\/$/, "");
  const choices = [specifier, specifier.replace(/\.([cm]?)js$/, ".$1ts"), ...ENDINGS.map((ending) => stem + ending)];
  return choices.find((choice) => attempt(() => isFile(new URL(choice, parent)))) ?? specifier;
}

function attempt(work) {
  try {
    return work();
  } catch {
    return undefined;
  }
}

const isCommonJs = (source) => attempt(() => compileFunction(source.replace(/^#!/, "//"), ["require", "module"]));

// Code for ts-node, tsx or Bun mixes `import` with `require` and `__dirname`. These go after its last
// line as imports, which are hoisted, so that no line or column moves.
function withCommonJsNames(source, url) {
  const isFree = (name) => !new RegExp(String.raw`\b(const|let|var|function|import|as)\s+${name}\b`).test(source);
  const names = COMMON_JS_NAMES.filter((name) => source.includes(name) && isFree(name));
  if (!names.length) return source;
  const file = fileURLToPath(url);
  const isMain = url === mainUrl;
  const helper = `import { createRequire } from "node:module"; import { dirname } from "node:path";
    export const __filename = ${JSON.stringify(file)}, __dirname = dirname(__filename);
    export const module = { exports: {} }, require = createRequire(__filename);
    require.main = ${isMain} ? module : undefined;`;
  return `${source}\nimport { ${names} } from "data:text/javascript;base64,${Buffer.from(helper).toString("base64")}";`;
}

exports.complete = complete;

exports.resolve = (specifier, context, next) => {
  if (!context.parentURL) mainUrl ??= specifier.startsWith("/") ? pathToFileURL(specifier).href : specifier;
  const retry = /^\.\.?\//.test(specifier) && /\?attempt=\d+$/.exec(context.parentURL); // of modules.cjs
  return next(complete(specifier, context.parentURL) + (retry?.[0] ?? ""), context);
};

exports.load = (url, context, next) => {
  if (!isUsers(url) || [...(context.conditions ?? [])].includes("require")) return next(url, context);
  const file = fileURLToPath(url);
  const read = () => fs.readFileSync(file, "utf8").replace(/^\ufeff/, "");
  const isTyped = (context.importAttributes ?? context.importAssertions)?.type;
  if (file.endsWith(".json") && !isTyped) {
    return { format: "module", source: `export default JSON.parse(${JSON.stringify(read())})`, shortCircuit: true };
  }
  if (!isTypeScript(file) && !file.endsWith(".js")) return next(url, context);
  const source = isTypeScript(file) ? stripFile(read(), file) : read();
  if (!file.endsWith(".cts") && (file.endsWith(".mts") || !isCommonJs(source))) {
    return { format: "module", source: withCommonJsNames(source, url), shortCircuit: true };
  }
  if (!isTypeScript(file)) return next(url, context);
  // Without a source, Node hands the file to `require`, which loaders.cjs has taught TypeScript.
  return { format: "commonjs", source: Module.registerHooks ? source : undefined, shortCircuit: true };
};
