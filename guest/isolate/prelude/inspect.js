// Shows any value as text, the way Node's util.inspect does.

const { enclose, escape, inColumns, quote } = require("inspect_layout");
const { more, shapeOf } = require("inspect_shapes");

const CUSTOM = Symbol.for("nodejs.util.inspect.custom");
const MOST_KEYS = 1000;
const MOST_LEVELS_ON_A_LINE = 3;
const LONGEST_TRACE = 100_000;
const DEFAULTS = {
  depth: 2,
  breakLength: 80,
  maxArrayLength: 100,
  maxStringLength: 10_000,
  showHidden: false,
  customInspect: true,
};

const isObject = (value) => Object(value) === value;

// Looking at the target runs no traps. Gives null for a revoked proxy.
function behindProxies(value) {
  for (let target; (target = native.proxyTarget(value)) !== undefined; ) value = target;
  return value;
}

function keyLabel(key, enumerable) {
  if (typeof key === "symbol" || !enumerable) return `[${escape(String(key))}]`;
  if (key === "__proto__") return "['__proto__']";
  return /^[A-Za-z_]\w*$/.test(key) ? key : quote(key);
}

// The state of one call of inspect.
class Printer {
  #ancestors = [];
  #cycleNumbers = new Map();
  #lastOpenedLevel = 0;

  constructor(options) {
    this.options = options;
  }

  get #margin() {
    return 2 * this.#ancestors.length;
  }

  indented(text) {
    return text.replaceAll("\n", `\n${" ".repeat(this.#margin)}`);
  }

  clipped(trace) {
    const excess = trace.length - LONGEST_TRACE;
    return excess > 0 ? trace.slice(0, LONGEST_TRACE) + more(excess, "character") : trace;
  }

  primitive(value) {
    if (typeof value === "string") return this.#string(value);
    if (typeof value === "bigint") return `${value}n`;
    return Object.is(value, -0) ? "-0" : String(value);
  }

  // A value inside whichever objects are open.
  child(value) {
    if (!isObject(value)) return this.primitive(value);
    const target = behindProxies(value);
    if (target === null) return "<Revoked Proxy>";
    const custom = this.#custom(target, value);
    if (custom !== value) {
      return typeof custom === "string" ? this.indented(custom) : this.child(custom);
    }
    if (!this.#ancestors.includes(target)) return this.#object(target);
    const number = this.#cycleNumbers.get(target) ?? this.#cycleNumbers.size + 1;
    this.#cycleNumbers.set(target, number);
    return `[Circular *${number}]`;
  }

  // What a property descriptor holds. Getters are never called.
  slot({ value, get, set } = {}) {
    if (get) return set ? "[Getter/Setter]" : "[Getter]";
    return set ? "[Setter]" : this.child(value);
  }

  #string(whole) {
    const { maxStringLength, breakLength } = this.options;
    const text = whole.slice(0, maxStringLength);
    const rest = text.length < whole.length ? more(whole.length - text.length, "character") : "";
    if (text.length <= Math.max(16, breakLength - this.#margin - 4)) return quote(text) + rest;
    const lines = text.match(/[^\n]*\n|[^\n]+/g).map(quote);
    return lines.join(this.indented(" +\n  ")) + rest;
  }

  // What the object's own hook makes of it; the receiver itself if there is none.
  #custom(target, receiver) {
    const hook = this.options.customInspect && target[CUSTOM];
    if (typeof hook !== "function" || hook === inspect) return receiver;
    if (Object.getOwnPropertyDescriptor(target, "constructor")?.value?.prototype === target) {
      return receiver; // a prototype's hook is meant for its instances
    }
    const options = { ...this.options, stylize: (text) => text };
    return hook.call(receiver, options.depth - this.#ancestors.length, options, inspect);
  }

  #object(value) {
    const shape = shapeOf(value, this);
    const close = shape.isList ? "]" : "}";
    const level = this.#ancestors.length;
    if (shape.keys.length === 0 && (!shape.items || shape.isEmpty)) {
      return shape.base || shape.open + close;
    }
    if (level > this.options.depth) {
      const title = shape.names.title(shape.kind);
      return shape.names.owner === null ? title : `[${title}]`;
    }
    this.#lastOpenedLevel = level;
    this.#ancestors.push(value);
    const entries = this.#entries(value, shape);
    this.#ancestors.pop();

    const number = this.#cycleNumbers.get(value);
    const base = number ? `<ref *${number}> ${shape.base}`.trimEnd() : shape.base;
    const page = { margin: this.#margin, lineWidth: this.options.breakLength };
    const rows = shape.isList && entries.length > 6 ? this.#rows(value, entries, page) : entries;
    const shallow = this.#lastOpenedLevel - level < MOST_LEVELS_ON_A_LINE;
    const mayJoin = shallow && rows.length === entries.length;
    return enclose(rows, { ...page, base, open: shape.open, close, mayJoin });
  }

  #entries(value, { items, keys }) {
    const entries = items?.() ?? [];
    for (const key of keys.slice(0, MOST_KEYS)) {
      const descriptor = Object.getOwnPropertyDescriptor(value, key);
      entries.push(`${keyLabel(key, descriptor?.enumerable)}: ${this.slot(descriptor)}`);
    }
    if (keys.length > MOST_KEYS) entries.push(more(keys.length - MOST_KEYS, "key"));
    return entries;
  }

  #rows(list, entries, page) {
    if (page.lineWidth === Infinity) return entries;
    const alignRight = entries.every((entry, at) => {
      const type = typeof Object.getOwnPropertyDescriptor(list, at)?.value;
      return type === "number" || type === "bigint";
    });
    const loose = entries.length > this.options.maxArrayLength ? 1 : 0;
    return inColumns(entries, { ...page, loose, alignRight });
  }
}

function inspect(value, given) {
  const options = { ...DEFAULTS };
  for (const [name, setting] of Object.entries(given ?? {})) {
    if (!Object.hasOwn(DEFAULTS, name) || setting === undefined) continue;
    options[name] = setting === null && typeof DEFAULTS[name] === "number" ? Infinity : setting;
  }
  return new Printer(options).child(value);
}

inspect.custom = CUSTOM;
exports.inspect = inspect;
