// URLSearchParams, and the two functions by which a URL keeps one in step with its query.

const { decode, encode } = require("url_percent");

const asText = (value) => `${value}`.toWellFormed();
const isObject = (value) => Object(value) === value;

function parseField(field) {
  const at = field.indexOf("=");
  return at < 0 ? [decode(field), ""] : [decode(field.slice(0, at)), decode(field.slice(at + 1))];
}

const parseQuery = (query) => query.replaceAll("+", " ").split("&").filter(Boolean).map(parseField);

function asPair(item) {
  const pair = isObject(item) && item[Symbol.iterator] ? [...item] : [];
  if (pair.length === 2) return pair.map(asText);
  throw new TypeError("Each query pair must be an iterable [name, value] tuple");
}

function matcher(name, value) {
  const wantedName = asText(name);
  if (value === undefined) return (pair) => pair[0] === wantedName;
  const wantedValue = asText(value);
  return (pair) => pair[0] === wantedName && pair[1] === wantedValue;
}

function needArguments(given, count) {
  if (given.length >= count) return;
  const names = count === 1 ? '"name" argument' : '"name" and "value" arguments';
  throw new TypeError(`The ${names} must be specified`);
}

class URLSearchParams {
  #pairs;
  #onChange = null;

  static {
    exports.reload = (params, query) => {
      params.#pairs = parseQuery(query);
    };
    exports.attach = (query, onChange) => {
      const params = new URLSearchParams();
      params.#pairs = parseQuery(query);
      params.#onChange = onChange;
      return params;
    };
  }

  constructor(init = "") {
    if (!isObject(init)) this.#pairs = parseQuery(asText(init ?? "").replace(/^\?/, ""));
    else this.#pairs = Array.from(init[Symbol.iterator] ? init : Object.entries(init), asPair);
  }

  #changed() {
    this.#onChange?.(this.toString());
  }

  get size() {
    return this.#pairs.length;
  }

  append(name, value) {
    needArguments(arguments, 2);
    this.#pairs.push([asText(name), asText(value)]);
    this.#changed();
  }

  delete(name, value = undefined) {
    needArguments(arguments, 1);
    const matches = matcher(name, value);
    this.#pairs = this.#pairs.filter((pair) => !matches(pair));
    this.#changed();
  }

  get(name) {
    needArguments(arguments, 1);
    return this.#pairs.find(matcher(name))?.[1] ?? null;
  }

  getAll(name) {
    needArguments(arguments, 1);
    return this.#pairs.filter(matcher(name)).map((pair) => pair[1]);
  }

  has(name, value = undefined) {
    needArguments(arguments, 1);
    return this.#pairs.some(matcher(name, value));
  }

  set(name, value) {
    needArguments(arguments, 2);
    const fresh = [asText(name), asText(value)];
    const matches = matcher(fresh[0]);
    const first = this.#pairs.findIndex(matches);
    this.#pairs = this.#pairs.filter((pair) => !matches(pair));
    this.#pairs.splice(first < 0 ? this.#pairs.length : first, 0, fresh);
    this.#changed();
  }

  sort() {
    this.#pairs.sort(([a], [b]) => (a < b ? -1 : a > b ? 1 : 0));
    this.#changed();
  }

  // By index, so that a loop sees the changes that it makes.
  *entries() {
    for (let at = 0; at < this.#pairs.length; at++) yield [...this.#pairs[at]];
  }

  *keys() {
    for (const [name] of this.entries()) yield name;
  }

  *values() {
    for (const [, value] of this.entries()) yield value;
  }

  [Symbol.iterator]() {
    return this.entries();
  }

  forEach(callback, receiver = undefined) {
    if (typeof callback !== "function") throw new TypeError("The callback must be a function");
    for (const [name, value] of this.entries()) callback.call(receiver, value, name, this);
  }

  toString() {
    return this.#pairs.map((pair) => pair.map(encode.form).join("=")).join("&");
  }

  get [Symbol.toStringTag]() {
    return "URLSearchParams";
  }

  [Symbol.for("nodejs.util.inspect.custom")](depth, options, inspect) {
    if (depth < 0) return "[Object]";
    const { name } = this.constructor;
    const entries = this.#pairs.map((pair) => pair.map((text) => inspect(text)).join(" => "));
    const line = entries.join(", ");
    if (line.length > options.breakLength) return `${name} {\n  ${entries.join(",\n  ")} }`;
    return line ? `${name} { ${line} }` : `${name} {}`;
  }
}

exports.URLSearchParams = URLSearchParams;
