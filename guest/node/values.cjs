// Runs the isolate's plain.js, so that values cross to and from the host alike on every wall.
"use strict";
const { readFileSync } = require("node:fs");
const { types } = require("node:util");
const { compileFunction } = require("node:vm");

const asBuffer = (bytes) => Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);

// Node has these methods only from version 25.
class Bytes extends Uint8Array {
  static fromBase64 = (text) => new Uint8Array(Buffer.from(text, "base64"));
  static fromHex = (text) => new Uint8Array(Buffer.from(text, "hex"));

  toBase64() {
    return asBuffer(this).toString("base64");
  }

  toHex() {
    return asBuffer(this).toString("hex");
  }
}

const HOLD_NO_DATA = ["Promise", "RegExp", "WeakMap", "WeakSet", "GeneratorObject", "BoxedPrimitive"];
const KINDS = ["Uint8Array", "ArrayBuffer", "DataView", "Date", "Set", "Map", ...HOLD_NO_DATA];

function className(value) {
  if (typeof value !== "object") return typeof value === "function" ? "Function" : "";
  if (types.isNativeError(value)) return "Error";
  return KINDS.find((kind) => types[`is${kind}`](value)) ?? "Object";
}

const filename = `${__dirname}/plain.js`;
const load = compileFunction(readFileSync(filename, "utf8"), ["exports", "native", "Uint8Array"], { filename });
load(exports, { className, proxyTarget: () => undefined }, Bytes);
