// The URL class. It also hands on URLSearchParams.

const { URLSearchParams, attach, reload } = require("url_search_params");
const { encode } = require("url_percent");
const { cutPort, parse, withoutBreaks } = require("url_record");

const SHOWN = [
  "href", "origin", "protocol", "username", "password", "host", "hostname", "port", "pathname",
  "search", "searchParams", "hash",
];

const asText = (value) => `${value}`.toWellFormed();
const asLine = (value) => withoutBreaks(asText(value));

function resolve(input, base) {
  if (base === undefined) return parse(asText(input));
  const record = parse(asText(base));
  return record && parse(asText(input), record);
}

function resolveOrThrow(input, base) {
  const record = resolve(input, base);
  if (record !== null) return record;
  const details = { code: "ERR_INVALID_URL", input: `${input}` };
  if (base !== undefined) details.base = `${base}`;
  throw Object.assign(new TypeError("Invalid URL"), details);
}

function originOf(url) {
  if (url.isSpecial && url.scheme !== "file") return `${url.scheme}://${url.hostAndPort}`;
  const inner = url.scheme === "blob" ? parse(url.pathname) : null;
  return inner?.scheme === "http" || inner?.scheme === "https" ? originOf(inner) : "null";
}

// As the standard has it, setters other than href ignore a value that they cannot use.
class URL {
  #url;
  #searchParams = null;

  constructor(input, base = undefined) {
    this.#url = resolveOrThrow(input, base);
  }

  static canParse(input, base = undefined) {
    return resolve(input, base) !== null;
  }

  static parse(input, base = undefined) {
    return URL.canParse(input, base) ? new URL(input, base) : null;
  }

  get href() {
    return this.#url.href;
  }

  set href(value) {
    this.#url = resolveOrThrow(value);
    if (this.#searchParams) reload(this.#searchParams, this.#url.query ?? "");
  }

  get origin() {
    return originOf(this.#url);
  }

  get protocol() {
    return `${this.#url.scheme}:`;
  }

  set protocol(value) {
    const scheme = /^[a-z][a-z\d+.-]*(?=:|$)/i.exec(asLine(value));
    if (scheme) this.#url.changeScheme(scheme[0].toLowerCase());
  }

  get username() {
    return this.#url.username;
  }

  set username(value) {
    if (this.#url.takesLoginAndPort) this.#url.username = encode.userinfo(asText(value));
  }

  get password() {
    return this.#url.password;
  }

  set password(value) {
    if (this.#url.takesLoginAndPort) this.#url.password = encode.userinfo(asText(value));
  }

  get host() {
    return this.#url.hostAndPort;
  }

  set host(value) {
    this.#changeHost(value, true);
  }

  get hostname() {
    return this.#url.host ?? "";
  }

  set hostname(value) {
    this.#changeHost(value, false);
  }

  #changeHost(value, mayHavePort) {
    const url = this.#url;
    const [text] = url.withSlashes(asLine(value)).split(/[/?#]/, 1);
    const [host, port] = url.scheme === "file" ? [text, null] : cutPort(text);
    if (url.isOpaque || (port !== null && !mayHavePort)) return;
    if (host === "" && (port !== null || url.hasLoginOrPort)) return;
    if (url.setHost(host) && port) this.port = port;
  }

  get port() {
    return this.#url.port;
  }

  set port(value) {
    const text = asText(value);
    const digits = /^\d*/.exec(withoutBreaks(text))[0];
    if (this.#url.takesLoginAndPort && (digits || text === "")) this.#url.setPort(digits);
  }

  get pathname() {
    return this.#url.pathname;
  }

  set pathname(value) {
    const url = this.#url;
    if (url.isOpaque) return;
    const text = url.withSlashes(asLine(value));
    url.path = [];
    if (text !== "" || url.isSpecial || url.host === null) url.walk(text.replace(/^\//, ""));
  }

  get search() {
    return this.#url.query ? `?${this.#url.query}` : "";
  }

  set search(value) {
    const text = asText(value);
    this.#url.setQuery(text === "" ? null : withoutBreaks(text.replace(/^\?/, "")));
    this.#dropTrailingSpaces();
    if (this.#searchParams) reload(this.#searchParams, this.#url.query ?? "");
  }

  get searchParams() {
    this.#searchParams ??= attach(this.#url.query ?? "", (query) => {
      this.#url.query = query || null;
      this.#dropTrailingSpaces();
    });
    return this.#searchParams;
  }

  get hash() {
    return this.#url.fragment ? `#${this.#url.fragment}` : "";
  }

  set hash(value) {
    const text = asText(value);
    this.#url.setFragment(text === "" ? null : withoutBreaks(text.replace(/^#/, "")));
    this.#dropTrailingSpaces();
  }

  // Spaces at the very end would not survive parsing the URL again.
  #dropTrailingSpaces() {
    const url = this.#url;
    if (url.isOpaque && url.query === null && url.fragment === null) url.path = url.path.trimEnd();
  }

  toString() {
    return this.#url.href;
  }

  toJSON() {
    return this.#url.href;
  }

  get [Symbol.toStringTag]() {
    return "URL";
  }

  [Symbol.for("nodejs.util.inspect.custom")](depth, options, inspect) {
    if (depth < 0) return this;
    const parts = Object.fromEntries(SHOWN.map((name) => [name, this[name]]));
    return `${this.constructor.name} ${inspect(parts, options)}`;
  }
}

// So that for-in finds the parts, as it does on the web.
for (const name of SHOWN) Object.defineProperty(URL.prototype, name, { enumerable: true });

Object.assign(exports, { URL, URLSearchParams });
