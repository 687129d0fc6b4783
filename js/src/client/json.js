// JSON in which an integer keeps every digit, within the bounds of sandroom/api/wire.py.
import { isRecord, show } from "../checks.js";
import { invalid, SandroomError } from "../errors.js";

const MAX_DEPTH = 64;
const MAX_ITEMS = 500_000;
const MAX_DIGITS = 4300;
const LONG_NUMBER = /(?:^|[:,[])\s*-?\d{16}/;
const TOKEN = /\\.|"|-?\d[\d.eE+-]*/g;

export const tooLarge = (message) => new SandroomError("too_large", message, "Send it as a file.");

// Parses JSON. An integer that a number cannot hold becomes a bigint: it is first wrapped in an
// object under a random key, which the text cannot imitate.
export function parseExactly(text) {
  if (!LONG_NUMBER.test(text)) return JSON.parse(text);
  const tag = crypto.getRandomValues(new Uint32Array(4)).join();
  let inString = false;
  const tagged = text.replace(TOKEN, (token) => {
    if (token === '"') inString = !inString;
    const isBig = !inString && /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token));
    return isBig ? `{"${tag}":"${token}"}` : token;
  });
  return JSON.parse(tagged, (_, value) => (value?.[tag] ? BigInt(value[tag]) : value));
}

// Writes JSON, and throws for a value that JSON.stringify would drop or change in silence.
// `convert` may replace an object with plain data.
export function stringify(whole, convert = (value) => value) {
  let items = 0;

  function write(given, depth) {
    let value = Object(given) === given ? convert(given) : (given ?? null);
    if (typeof value?.toJSON === "function") value = value.toJSON();
    if (value instanceof Map) value = Object.fromEntries(value);
    if (++items >= MAX_ITEMS) throw tooLarge("The request has over 500,000 items.");
    if (typeof value === "bigint" && `${value}`.length <= MAX_DIGITS) return `${value}`;
    if (value === null || ["string", "boolean"].includes(typeof value) || Number.isFinite(value)) {
      return JSON.stringify(value);
    }
    if (!Array.isArray(value) && !isRecord(value)) {
      throw invalid(`A server cannot be sent ${show(value).slice(0, 80)}.`, "Pass plain data.");
    }
    if (depth >= MAX_DEPTH) throw invalid(`The request is nested over ${MAX_DEPTH} deep.`);
    items += 2;
    if (Array.isArray(value)) return `[${Array.from(value, (item) => write(item, depth + 1))}]`;
    const entries = Object.entries(value).filter(([, item]) => item !== undefined);
    return `{${entries.map(([key, item]) => `${write(key)}:${write(item, depth + 1)}`)}}`;
  }

  return write(whole, 0);
}
