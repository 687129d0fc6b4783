// Plain data, as it crosses to and from the host: JSON, with a tag around what JSON would lose.
// sandroom/walls/isolate/values.py and js/src/isolate/values.js are the other end.
// Node in a Linux room runs this file too, through guest/node/values.cjs.
const TAG = "$sandroom";
const MAX_DEPTH = 100;
const MAX_ITEMS = 1_000_000;
const TOO_LARGE = (exports.TOO_LARGE = new RangeError("it is too large or too deep"));
const bits = new DataView(new ArrayBuffer(8));

const tagged = (kind, content) => ({ [TAG]: [kind, content] });

function number(value) {
  const size = Math.abs(value);
  if (Object.is(value, 0) || (size >= 1e-4 && size < 2 ** 53)) return value;
  bits.setFloat64(0, value);
  return tagged("number", new Uint8Array(bits.buffer).toHex());
}

// A year that Python cannot hold stays text, and an invalid date is null, as in JSON.
function date(value) {
  const text = new Date(Date.prototype.getTime.call(value)).toJSON();
  return text?.length === 24 && text >= "0001" ? tagged("datetime", text) : text;
}

// `budget` bounds the work on huge values, and on those that hold one part many times.
// A cell's value keeps its dates and sets. A host function gets them as text and lists, which its
// annotations can convert.
exports.encode = (root, budget, keepsTypes) => {
  const parents = [];
  let items = 0;

  function spend(size) {
    if ((budget -= size) < 0 || parents.length > MAX_DEPTH) throw TOO_LARGE;
  }

  const set = (members) => (keepsTypes ? tagged("set", members) : members);

  function container(value, kind) {
    if (ArrayBuffer.isView(value) && kind !== "DataView") {
      spend(value.length);
      if (kind !== "Uint8Array") return Array.from(value, convert);
      return tagged("bytes", Uint8Array.prototype.toBase64.call(value));
    }
    if (kind === "ArrayBuffer") return convert(new Uint8Array(value));
    if (Array.isArray(value)) {
      spend(value.length);
      return Array.from(value, convert);
    }
    if (kind === "Date" && keepsTypes) return spend(24), date(value);
    if (typeof value.toJSON === "function") return convert(value.toJSON());
    if (kind === "Set") return set(Array.from(value, convert));
    const entries = kind === "Map" ? [...value] : Object.entries(value);
    const isRecord = kind === "Map" || kind === "Object" || kind === "Module";
    if (!isRecord) throw new TypeError(`it holds a ${kind || "symbol"}`);
    if (kind === "Map" && entries.some(([key]) => typeof key !== "string")) {
      return tagged("map", entries.map((pair) => pair.map(convert)));
    }
    const record = { __proto__: null };
    for (const [key, item] of entries) {
      spend(key.length);
      if (item !== undefined) record[key] = convert(item);
    }
    return TAG in record ? tagged("entries", Object.entries(record)) : record;
  }

  function convert(value) {
    if (++items > MAX_ITEMS) throw TOO_LARGE;
    spend(typeof value === "string" ? value.length : 1);
    if (value === undefined || value === null) return null;
    if (typeof value === "string" || typeof value === "boolean") return value;
    if (typeof value === "number") return number(value);
    if (typeof value === "bigint") {
      const digits = value.toString(16);
      spend(digits.length);
      return tagged("bigint", digits);
    }
    if (parents.includes(value)) throw new TypeError("it holds itself");
    parents.push(value);
    const converted = container(value, native.className(native.proxyTarget(value) ?? value));
    parents.pop();
    return converted;
  }

  return convert(root);
};

const untag = {
  bigint: (digits) => (digits[0] === "-" ? -BigInt(`0x${digits.slice(1)}`) : BigInt(`0x${digits}`)),
  bytes: (text) => Uint8Array.fromBase64(text),
  entries: (entries) => Object.fromEntries(exports.decode(entries)),
  number: (hex) => new DataView(Uint8Array.fromHex(hex).buffer).getFloat64(0),
};

exports.decode = (value) => {
  if (typeof value !== "object" || value === null) return value;
  if (Object.hasOwn(value, TAG)) return untag[value[TAG][0]](value[TAG][1]);
  if (Array.isArray(value)) return value.map(exports.decode);
  for (const key of Object.keys(value)) value[key] = exports.decode(value[key]);
  return value;
};
