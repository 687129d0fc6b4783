// Messages as sandroom/api/wire.py has them: JSON, or a length, the JSON and attached data.
import { asBytes, concat, EMPTY, fromBase64, fromUtf8, toBase64, toUtf8 } from "../bytes.js";
import { SandroomError } from "../errors.js";
import { stringify, tooLarge } from "./json.js";

const MAX_JSON = 16 << 20;
const MAX_MESSAGE = 64 << 20;
const WORTH_ATTACHING = 4096; // fewer bytes than this go into the JSON, in base64

// The bounds are checked here, since the server could not say which request it refused.
export function writeFrame(message, { allowBytes = true } = {}) {
  const parts = [];
  let size = 0;
  const text = stringify({ jsonrpc: "2.0", ...message }, (value) => {
    const bytes = allowBytes && asBytes(value);
    if (!bytes) return value;
    if (bytes.length < WORTH_ATTACHING) return { base64: toBase64(bytes) };
    parts.push(bytes);
    const start = size;
    size += bytes.length;
    return { attached: [start, size] };
  });
  const json = toUtf8(text);
  if (json.length > MAX_JSON) throw tooLarge("The request's JSON is larger than 16 MiB.");
  if (4 + json.length + size > MAX_MESSAGE) throw tooLarge("The request is larger than 64 MiB.");
  if (!parts.length) return text;
  const frame = concat([new Uint8Array(4), json, ...parts]);
  new DataView(frame.buffer).setUint32(0, json.length);
  return frame;
}

export function readFrame(frame) {
  if (typeof frame === "string")
    return { message: JSON.parse(frame), text: frame, attached: EMPTY };
  const end = 4 + new DataView(frame).getUint32(0);
  const text = fromUtf8(new Uint8Array(frame, 4, end - 4));
  return { message: JSON.parse(text), text, attached: new Uint8Array(frame, end) };
}

// Turns the binary fields of a result back into Uint8Arrays.
// `shape` is "bytes", or has a shape for each key that leads to some; "*" stands for every key.
export function restoreBytes(value, shape, attached) {
  if (!shape || value === null) return value;
  if (shape === "bytes") {
    if (typeof value === "string") return toUtf8(value);
    return value.attached ? attached.slice(...value.attached) : fromBase64(value.base64);
  }
  for (const key of Object.keys(value)) {
    const inner = Object.hasOwn(shape, key) ? shape[key] : shape["*"];
    if (inner) value[key] = restoreBytes(value[key], inner, attached);
  }
  return value;
}

const renamed = (rename) => (record) =>
  Object.fromEntries(Object.entries(record).map(([key, value]) => [rename(key), value]));

// These rename only the top level of keys. Deeper ones may be a user's, as in `env`.
export const camelCase = renamed((key) => key.replace(/_(.)/g, (_, first) => first.toUpperCase()));
export const snakeCase = renamed((key) =>
  key.replace(/[A-Z]/g, (first) => `_${first.toLowerCase()}`),
);

// A file error has `path`, as an isolate's does. Its errno is left out: the number is the server's.
export function errorFrom({ code, message, hint, filename, errno, strerror, ...more }) {
  const details = { ...camelCase(more), ...(filename && { path: filename }) };
  return Object.assign(new SandroomError(code, message, hint), details);
}
