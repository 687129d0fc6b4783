// Installs hooks.cjs for `import`, and does the same for `require`.
"use strict";
const { readFileSync } = require("node:fs");
const Module = require("node:module");
const { pathToFileURL } = require("node:url");
const hooks = require("./hooks.cjs");
const { stripFile } = require("./typescript.cjs");

function once(work) {
  let isDone = false;
  return () => {
    if (!isDone) work();
    isDone = true;
  };
}

exports.extendRequire = once(() => {
  for (const ending of [".ts", ".mts", ".cts"]) {
    require.extensions[ending] = (module, file) =>
      module._compile(stripFile(readFileSync(file, "utf8"), file), file);
  }
  const resolve = Module._resolveFilename;
  Module._resolveFilename = function (name, parent, ...rest) {
    const from = parent?.filename && pathToFileURL(parent.filename).href;
    return resolve.call(this, hooks.complete(name, from), parent, ...rest);
  };
});

exports.extendImport = once(() => {
  exports.extendRequire();
  const { resolve, load } = hooks;
  if (Module.registerHooks) return Module.registerHooks({ resolve, load });
  Module.register?.(pathToFileURL(`${__dirname}/hooks.cjs`).href); // Node has it from 18.19
});
