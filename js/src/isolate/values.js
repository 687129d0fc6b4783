// Plain data to and from the guest. guest/isolate/prelude/plain.js is the other end.
import { fromUtf8, toUtf8 } from "../bytes.js";
import { isRecord } from "../checks.js";
import { untag } from "../tagged.js";

export { encode } from "../tagged.js";

const MAX_ITEMS = 4_000_000; // with the tags, four times what the prelude sends
const [QUOTE, BACKSLASH, COMMA, BRACKET, BRACE] = toUtf8('"\\,[{');

export const dumps = (message) => toUtf8(JSON.stringify(message ?? null));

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
