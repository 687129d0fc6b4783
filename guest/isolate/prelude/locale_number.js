// The usual calls of toLocaleString on a number, in en-US. Intl.NumberFormat gives the same answers,
// for many times the gas.

const range = (first, last) => Array.from({ length: last - first + 1 }, (_, at) => first + at);
const SYMBOLS = { USD: "$", EUR: "€", GBP: "£", JPY: "¥", INR: "₹", CAD: "CA$", AUD: "A$" };
const OPTIONS = {
  style: ["decimal", "percent", "currency"],
  currency: Object.keys(SYMBOLS),
  useGrouping: [true, false],
  minimumIntegerDigits: range(1, 21),
  minimumFractionDigits: range(0, 20),
  maximumFractionDigits: range(0, 20),
};

function fractionDigits(options) {
  const cents = options.currency === "JPY" ? 0 : 2;
  const usual = { decimal: [0, 3], percent: [0, 0], currency: [cents, cents] };
  const [usualLeast, usualMost] = usual[options.style ?? "decimal"];
  const least = options.minimumFractionDigits ?? Math.min(usualLeast, options.maximumFractionDigits ?? 20);
  const most = options.maximumFractionDigits ?? Math.max(usualMost, least);
  if (least > most) throw new RangeError("maximumFractionDigits value is out of range.");
  return [least, most];
}

// The digits of size * 10 ** places. As in ICU, it is the shortest decimal form that is rounded,
// so 1.005 gives 1.01 where toFixed gives 1.00.
function scaled(size, places) {
  const [, whole, fraction = "", exponent = 0] = /^(\d+)(?:\.(\d+))?(?:e(.+))?$/.exec(`${size}`);
  const shift = Number(exponent) + places - fraction.length;
  const digits = BigInt(whole + fraction);
  const unit = 10n ** BigInt(Math.abs(shift));
  return `${shift >= 0 ? digits * unit : (digits + unit / 2n) / unit}`;
}

function grouped(digits) {
  const first = digits.length % 3 || 3;
  return digits.slice(0, first) + digits.slice(first).replace(/.../g, ",$&");
}

function unsigned(size, options) {
  const [least, most] = fractionDigits(options);
  if (size !== size) return "NaN";
  if (size === Infinity) return "∞";
  const width = most + (options.minimumIntegerDigits ?? 1);
  const digits = scaled(size, most + (options.style === "percent" ? 2 : 0)).padStart(width, "0");
  const whole = digits.slice(0, digits.length - most);
  const fraction = digits.slice(whole.length).replace(/0+$/, "").padEnd(least, "0");
  return (options.useGrouping === false ? whole : grouped(whole)) + (fraction && `.${fraction}`);
}

function isUsual(locales, options) {
  const isKnown = (name) => Object.hasOwn(OPTIONS, name) && OPTIONS[name].includes(options[name]);
  return (
    (locales === undefined || locales === "en-US" || locales === "en") &&
    options?.__proto__ === Object.prototype &&
    Object.getOwnPropertyNames(options).every(isKnown) &&
    (options.style !== "currency" || options.currency)
  );
}

// Gives undefined for any other call.
exports.format = (value, locales, options = {}) => {
  if (!isUsual(locales, options)) return undefined;
  const symbol = options.style === "currency" ? SYMBOLS[options.currency] : "";
  const isNegative = value < 0 || Object.is(value, -0);
  const text = unsigned(isNegative ? -value : value, options);
  return (isNegative ? "-" : "") + symbol + text + (options.style === "percent" ? "%" : "");
};
