// Checks of what callers pass, with sizes and durations as sandroom/api/units.py reads them.
import { invalid } from "./errors.js";

const QUANTITY = /^\s*([0-9]{1,19})(?:\.([0-9]{1,9}))?\s*([a-z]*)\s*$/;
const MILLISECONDS = { "": 1e3, s: 1e3, ms: 1, m: 6e4, min: 6e4, h: 36e5, d: 864e5 };
const BYTES = { "": 1, b: 1 };
for (const [index, letter] of [..."kmgt"].entries()) {
  for (const suffix of ["", "i", "ib"]) BYTES[letter + suffix] = 1024 ** (index + 1);
  BYTES[`${letter}b`] = 1000 ** (index + 1);
}

export const isRecord = (value) =>
  typeof value === "object" &&
  value !== null &&
  // Not a comparison with Object.prototype, since each frame and `vm` context has its own.
  Object.getPrototypeOf(Object.getPrototypeOf(value) ?? Object.prototype) === null;

export function show(value) {
  if (typeof value === "string") return JSON.stringify(value.slice(0, 80));
  if (Object(value) !== value) return String(value);
  return `an instance of ${value.constructor?.name ?? "Object"}`;
}

export function checkType(name, value, type) {
  if (typeof value !== type) throw invalid(`${name} takes a ${type}, not ${show(value)}.`);
  return value;
}

export function entriesOf(name, value) {
  if (value === undefined || value === null) return [];
  if (!isRecord(value)) throw invalid(`${name} takes a plain object, not ${show(value)}.`);
  return Object.entries(value);
}

// Returns the options that are set. A misspelt one is refused, since it may have been a protection.
export function known(name, options, names) {
  const entries = entriesOf(name, options);
  for (const [key] of entries) {
    if (!names.includes(key)) {
      throw invalid(`${name} has no ${show(key)}.`, `Choose from: ${names.join(", ")}.`);
    }
  }
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined && value !== null));
}

// Parses a positive amount, or "unlimited" as Infinity.
function parse(name, value, units, example) {
  let amount = typeof value === "number" ? value : 0;
  if (typeof value === "string") {
    if (value.trim().toLowerCase() === "unlimited") return Infinity;
    const [, whole, fraction = "", unit] = QUANTITY.exec(value.toLowerCase()) ?? [];
    if (whole && Object.hasOwn(units, unit)) {
      amount = (Number(whole + fraction) * units[unit]) / (10 ** fraction.length * units[""]);
    }
  }
  if ((amount > 0 && amount < 2 ** 62) || amount === Infinity) return amount;
  throw invalid(`${name} cannot be ${show(value)}.`, `Use ${example}, or "unlimited".`);
}

export const parseSize = (name, value) =>
  Math.ceil(parse(name, value, BYTES, 'a positive size such as "512MiB" or 1048576'));

export const parseSeconds = (name, value) =>
  parse(name, value, MILLISECONDS, 'a positive time such as 30 (seconds) or "5m"');

export const parseNumber = (name, value) => parse(name, value, { "": 1 }, "a positive number");

export function parseCount(name, value) {
  const amount = parseNumber(name, value);
  if (amount === Math.floor(amount)) return amount;
  throw invalid(`${name} cannot be ${show(value)}.`, "Use a whole number.");
}

export function formatSize(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
  return `${Number((size / 1024 ** power).toPrecision(4))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
