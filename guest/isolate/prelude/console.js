// The console object, which formats its arguments as Node's does.

const STDOUT = 1;
const STDERR = 2;
const counts = new Map();
const timers = new Map();
let indentation = "";

const inspect = (value, options) => require("inspect").inspect(value, options);
const number = (value) => (Object.is(value, -0) ? "-0" : String(value));

const show = (value) => (typeof value === "string" ? value : require("brief").show(value));

function hasCustomText(object) {
  const isCustom = (method) =>
    typeof method === "function" &&
    !Function.prototype.toString.call(method).includes("[native code]");
  const target = native.proxyTarget(object) ?? object;
  return isCustom(target.toString) || isCustom(target[Symbol.toPrimitive]);
}

function asString(value) {
  if (typeof value === "function") return String(value);
  if (typeof value !== "object" || value === null) return show(value);
  return hasCustomText(value) ? String(value) : inspect(value, { depth: 0 });
}

function asJson(value) {
  try {
    return String(JSON.stringify(value));
  } catch (error) {
    if (error instanceof TypeError && /circular/i.test(error.message)) return "[Circular]";
    throw error;
  }
}

const asNumber = (convert, value) => (typeof value === "symbol" ? "NaN" : number(convert(value)));

const FORMATS = {
  "%s": asString,
  "%d": (value) => (typeof value === "bigint" ? `${value}n` : asNumber(Number, value)),
  "%i": (value) => (typeof value === "bigint" ? `${value}n` : asNumber(parseInt, value)),
  "%f": (value) => asNumber(parseFloat, value),
  "%j": asJson,
  "%o": (value) => inspect(value, { showHidden: true, depth: 4 }),
  "%O": (value) => inspect(value),
  "%c": () => "",
};

function format(values) {
  if (values.length < 2 || typeof values[0] !== "string" || !values[0].includes("%")) {
    return values.map(show).join(" ");
  }
  let next = 1;
  const filled = values[0].replace(/%[sdifjoOc%]/g, (mark) => {
    if (mark === "%%") return "%";
    return next < values.length ? FORMATS[mark](values[next++]) : mark;
  });
  return [filled, ...values.slice(next).map(show)].join(" ");
}

function print(stream, text) {
  if (indentation) text = indentation + text.replaceAll("\n", `\n${indentation}`);
  require("core").write(stream, `${text}\n`);
}

const warning = (text) => print(STDERR, `Warning: ${text}`);

function duration(milliseconds) {
  if (milliseconds < 1000) return `${Number(milliseconds.toFixed(3))}ms`;
  if (milliseconds < 60_000) return `${(milliseconds / 1000).toFixed(3)}s`;
  const seconds = ((milliseconds % 60_000) / 1000).toFixed(3).padStart(6, "0");
  const minutes = Math.floor(milliseconds / 60_000);
  if (minutes < 60) return `${minutes}:${seconds} (m:ss.mmm)`;
  const clock = `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}`;
  return `${clock}:${seconds} (h:mm:ss.mmm)`;
}

function reportTimer(method, label, values) {
  if (!timers.has(label)) return warning(`No such label '${label}' for console.${method}()`);
  const elapsed = duration(require("clock").performance.now() - timers.get(label));
  print(STDOUT, format(["%s: %s", label, elapsed, ...values]));
}

function group(...values) {
  if (values.length > 0) print(STDOUT, format(values));
  indentation += "  ";
}

exports.console = {
  log: (...values) => print(STDOUT, format(values)),
  info: (...values) => print(STDOUT, format(values)),
  debug: (...values) => print(STDOUT, format(values)),
  dirxml: (...values) => print(STDOUT, format(values)),
  warn: (...values) => print(STDERR, format(values)),
  error: (...values) => print(STDERR, format(values)),
  dir: (value, options) => print(STDOUT, inspect(value, { customInspect: false, ...options })),
  clear() {}, // output is never a terminal

  trace(...values) {
    const error = new Error(format(values));
    error.name = "Trace";
    print(STDERR, require("errors").trace(error));
  },

  assert(condition, ...values) {
    if (condition) return;
    const [first, ...rest] = values;
    const opening = typeof first === "string" ? `Assertion failed: ${first}` : "Assertion failed";
    print(STDERR, format([opening, ...(typeof first === "string" ? rest : values)]));
  },

  table(data, columns) {
    if (columns !== undefined && !Array.isArray(columns)) {
      throw new TypeError('The "properties" argument must be an instance of Array');
    }
    const isTabular = typeof data === "object" && data !== null;
    print(STDOUT, isTabular ? require("console_table").table(data, columns) : show(data));
  },

  group,
  groupCollapsed: group,
  groupEnd() {
    indentation = indentation.slice(2);
  },

  count(label = "default") {
    const name = `${label}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    print(STDOUT, `${name}: ${counts.get(name)}`);
  },

  countReset(label = "default") {
    if (!counts.delete(`${label}`)) warning(`Count for '${label}' does not exist`);
  },

  time(label = "default") {
    if (timers.has(`${label}`)) warning(`Label '${label}' already exists for console.time()`);
    else timers.set(`${label}`, require("clock").performance.now());
  },

  timeLog(label = "default", ...values) {
    reportTimer("timeLog", `${label}`, values);
  },

  timeEnd(label = "default") {
    reportTimer("timeEnd", `${label}`, []);
    timers.delete(`${label}`);
  },

  [Symbol.toStringTag]: "console",
};
Object.defineProperty(exports.console, Symbol.toStringTag, { enumerable: false });
exports.format = (...values) => format(values);
