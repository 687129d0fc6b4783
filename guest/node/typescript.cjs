// Strips types as an isolate does. Lines stay where they are.
"use strict";

let bundle;
const strip = (code, isModule) => (bundle ??= require("./bundles.cjs").load("typescript")).strip(code, isModule);

exports.isTypeScript = (file) => /\.[cm]?ts$/.test(file);

// A cell keeps the imports that it does not use. If it does not compile, its code throws the error.
exports.stripCell = (source) => strip(source, false).code;

exports.stripFile = (source, file) => {
  const { code, error } = strip(source.replace(/^\ufeff/, ""), true);
  if (!error) return code;
  const stack = `SyntaxError: ${error.message}\n    at ${file}:${error.line}:${error.column}`;
  throw Object.assign(new SyntaxError(error.message), { stack });
};
