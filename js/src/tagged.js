// Reads JSON with {"$sandroom": [kind, content]} where JSON has no form.
// sandroom/api/tagged.py and guest/isolate/prelude/plain.js write it.
import { fromBase64 } from "./bytes.js";

export const TAG = "$sandroom";

function readNumber(hex) {
  if (hex.length !== 16) throw new TypeError("a tag is malformed");
  const bits = new DataView(new ArrayBuffer(8));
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
