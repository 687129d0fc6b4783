// Reads and writes JSON with {"$sandroom": [kind, content]} where JSON has no form.
// sandroom/api/tagged.py and guest/isolate/prelude/plain.js are the other ends.
import { asBytes, fromBase64, toBase64, toHex } from "./bytes.js";
import { isRecord, show } from "./checks.js";
import { invalid } from "./errors.js";

export const TAG = "$sandroom";
const MAX_DEPTH = 100;
const bits = new DataView(new ArrayBuffer(8));

const tagged = (kind, content) => ({ [TAG]: [kind, content] });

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

// This writes the same bytes as sandroom/walls/isolate/values.py, since reading them costs gas.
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
  if (Array.isArray(value) || value instanceof Set) {
    return Array.from(value, (item) => encode(item, depth + 1));
  }
  if (typeof value.toJSON === "function") return encode(value.toJSON(), depth + 1);
  if (value instanceof Map) return encodeRecord(value, depth);
  if (isRecord(value)) return encodeRecord(Object.entries(value), depth);
  throw new TypeError("it is not plain data");
}

export function encodeInput([name, value]) {
  try {
    return encode(value);
  } catch (error) {
    throw invalid(`The input ${show(name)} cannot be passed: ${error.message}.`, "Pass plain data.");
  }
}

function readNumber(hex) {
  if (hex.length !== 16) throw new TypeError("a tag is malformed");
  bits.setBigUint64(0, BigInt(`0x${hex}`));
  return bits.getFloat64(0);
}

// Members or keys that differ only by their Python type would merge, so then the array is kept.
const unlessMerged = (collection, items) => (collection.size === items.length ? collection : items);

const FROM_ARRAY = {
  __proto__: null,
  entries: Object.fromEntries,
  map: (pairs) => unlessMerged(new Map(pairs), pairs),
  set: (members) => unlessMerged(new Set(members), members),
  frozenset: (members) => unlessMerged(new Set(members), members),
};

const FROM_TEXT = {
  __proto__: null,
  bigint: (hex) => (hex[0] === "-" ? -BigInt(`0x${hex.slice(1)}`) : BigInt(`0x${hex}`)),
  bytes: fromBase64,
  number: readNumber,
  text: (quoted) => `${JSON.parse(quoted)}`,
};

// `readOther(kind, text)` reads the kinds for which JavaScript has no exact type. Unless it is
// given they stay text, since a number would round a decimal, and a Date a time.
export function untag(root, readOther = (_, text) => text) {
  function read(value) {
    if (typeof value !== "object" || value === null) return value;
    if (Array.isArray(value)) return value.map(read);
    if (!Object.hasOwn(value, TAG)) {
      // Each key is the object's own already, so not even "__proto__" reaches a setter.
      for (const key of Object.keys(value)) value[key] = read(value[key]);
      return value;
    }
    const [kind, content] = value[TAG];
    if (Array.isArray(content) && kind in FROM_ARRAY) return FROM_ARRAY[kind](read(content));
    if (typeof content !== "string") throw new TypeError("a tag is malformed");
    return kind in FROM_TEXT ? FROM_TEXT[kind](content) : readOther(kind, content);
  }

  return read(root);
}

// For a part of a server's message, which says by `is_tagged` whether it has tags.
export function untagFields(message) {
  if (message?.is_tagged !== true) return message;
  const { is_tagged, ...fields } = message;
  return untag(fields);
}
