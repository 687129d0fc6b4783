// A database's values, to and from the JSON form of sandroom/api/database_values.py.
import { asBytes, fromBase64, toBase64 } from "../bytes.js";
import { isRecord, show } from "../checks.js";
import { invalid } from "../errors.js";
import { parseExactly, stringify } from "./json.js";

const MAX_DEPTH = 60;

function readJson(text) {
  try {
    return parseExactly(text);
  } catch {
    return text;
  }
}

// The other types stay text: a number would round a decimal, and a Date a timestamp.
const READERS = new Map([
  ["bigint", BigInt],
  ["float", Number],
  ["bytes", fromBase64],
  ["json", readJson],
  ["map", (pairs) => new Map(decodeValue(pairs))],
  ["struct", (fields) => Object.fromEntries(decodeValue(Object.entries(fields)))],
]);

export function decodeValue(value) {
  if (Array.isArray(value)) return value.map(decodeValue);
  if (!isRecord(value)) return value;
  const [[type, inner]] = Object.entries(value);
  return READERS.has(type) ? READERS.get(type)(inner) : inner;
}

export function encodeValue(value, depth = 0) {
  if (typeof value === "bigint") return { bigint: `${value}` };
  if (typeof value === "number") {
    const isPlain = Math.abs(value) <= Number.MAX_SAFE_INTEGER;
    return isPlain ? value : { float: `${value}` };
  }
  if (value === null || typeof value === "string" || typeof value === "boolean") return value;
  if (asBytes(value)) return { bytes: toBase64(asBytes(value)) };
  if (value instanceof Date && value.toJSON()) return { timestamp: value.toJSON() };
  if (isRecord(value)) return { json: stringify(value) };
  if (Array.isArray(value) && depth < MAX_DEPTH) {
    return Array.from(value, (item) => encodeValue(item, depth + 1));
  }
  throw invalid(`A database cannot be sent ${show(value)}.`, "Use null for a missing value.");
}
