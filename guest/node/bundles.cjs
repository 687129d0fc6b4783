// Loads the third-party JavaScript that isolates use too, from guest/isolate/packages.
"use strict";
const { readFileSync } = require("node:fs");
const { runInThisContext } = require("node:vm");

exports.load = (name) => {
  const filename = `${__dirname}/bundles/${name}.js`;
  const module = { exports: {} };
  runInThisContext(readFileSync(filename, "utf8"), { filename })(globalThis)(module, module.exports, require);
  return module.exports;
};
