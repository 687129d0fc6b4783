// Plain data to and from the guest. guest/isolate/prelude/plain.js is the other end.
// This writes the same bytes as sandroom/walls/isolate/values.py, since reading them costs gas.
import { asBytes, fromUtf8, toBase64, toHex, toUtf8 } from "../bytes.js";
import { isRecord } from "../checks.js";
import { TAG, untag } from "../tagged.js";

const MAX_DEPTH = 100;
const MAX_ITEMS = 4_000_000; // with the tags, four times what the prelude sends
const [QUOTE, BACKSLASH, COMMA, BRACKET, BRACE] = toUtf8('"\\,[{');
const bits = new DataView(new ArrayBuffer(8));

const tagged = (kind, content) => ({ [TAG]: [kind, content] });

export const dumps = (message) => toUtf8(JSON.stringify(message ?? null));

function encodeNumber(value) {
  if (Object.is(value, 0) || (Math.abs(value) >= 1e-4 && Math.abs(value) < 2 ** 53)) return value;
  if (Number.isNaN(value)) return tagged("number", "7ff8000000000000"); // engines differ in its bits
  bits.setFloat64(0, value);
  return tagged("number", toHex(new Uint8Array(bits.buffer)));
}

function encodeRecord(entries, depth) {
  const record = { __proto__: null };
  for (const [key, item] of entries) {
    if (typeof key !== "string") throw new TypeError("a key is not a string");
    if (item !== undefined) record[key] = encode(item, depth + 1);
  }
  return TAG in record ? tagged("entries", Object.entries(record)) : record;
}

// Throws if it is not plain data. An instance of a class is not, lest its fields leak.
export function encode(value, depth = 0) {
  if (value === undefined || value === null) return null;
  if (typeof value === "string" || typeof value === "boolean") return value;
  if (typeof value === "number") return encodeNumber(value);
  if (typeof value === "bigint") return tagged("bigint", value.toString(16));
  if (value instanceof Uint8Array || value instanceof ArrayBuffer) {
    return tagged("bytes", toBase64(asBytes(value)));
  }
  if (depth > MAX_DEPTH) throw new RangeError("it is too deep");
  if (Array.isArray(value)) return Array.from(value, (item) => encode(item, depth + 1));
  if (typeof value.toJSON === "function") return encode(value.toJSON(), depth + 1);
  if (value instanceof Map) return encodeRecord(value, depth);
  if (isRecord(value)) return encodeRecord(Object.entries(value), depth);
  throw new TypeError("it is not plain data");
}

function readDate(kind, text) {
  if (kind !== "datetime") throw new TypeError("a tag is malformed");
  return new Date(text);
}

function countItems(data) {
  let [count, inString] = [0, false];
  for (let at = 0; at < data.length; at++) {
    const byte = data[at];
    if (byte === BACKSLASH) at++;
    else if (byte === QUOTE) inString = !inString;
    else if (!inString && (byte === COMMA || byte === BRACKET || byte === BRACE)) count++;
  }
  return count;
}

// Throws if it is malformed, or would take too much memory.
export function loads(data) {
  if (data.length > MAX_ITEMS && countItems(data) > MAX_ITEMS) {
    throw new RangeError("it has too many items");
  }
  return untag(JSON.parse(fromUtf8(data)), readDate);
}

const KINDS = {
  s: (value) => typeof value === "string",
  S: (value) => typeof value === "string" || value === null,
  i: Number.isInteger,
  I: (value) => Number.isInteger(value) || value === null,
  b: (value) => typeof value === "boolean",
  a: Array.isArray,
  o: isRecord,
};

// `shape` has a letter of KINDS for each value.
export const fits = (values, shape) =>
  Array.isArray(values) &&
  values.length === shape?.length &&
  values.every((value, index) => KINDS[shape[index]](value));
