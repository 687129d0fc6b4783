// Headers, Request and Response, with whole bodies rather than streams.
const TOKEN = /^[-!#$%&'*+.^_`|~0-9A-Za-z]+$/;
const CUSTOM = Symbol.for("nodejs.util.inspect.custom");

function headerName(name) {
  if (!TOKEN.test(name)) throw new TypeError(`${JSON.stringify(name)} cannot name a header`);
  return String(name).toLowerCase();
}

function headerValue(value) {
  value = String(value).replace(/^[\t\n\r ]+|[\t\n\r ]+$/g, "");
  if (/[^\t\x20-\x7e\x80-\xff]/.test(value)) throw new TypeError("A header's value is not valid");
  return value;
}

class Headers {
  #values = new Map();

  constructor(initial = {}) {
    for (const [name, value] of Symbol.iterator in initial ? initial : Object.entries(initial)) {
      this.append(name, value);
    }
  }

  append(name, value) {
    const earlier = this.#values.get(headerName(name)) ?? [];
    this.#values.set(headerName(name), [...earlier, headerValue(value)]);
  }

  set(name, value) {
    this.#values.set(headerName(name), [headerValue(value)]);
  }

  delete(name) {
    this.#values.delete(headerName(name));
  }

  get(name) {
    return this.#values.get(headerName(name))?.join(", ") ?? null;
  }

  has(name) {
    return this.#values.has(headerName(name));
  }

  getSetCookie() {
    return [...(this.#values.get("set-cookie") ?? [])];
  }

  *entries() {
    for (const name of [...this.#values.keys()].sort()) {
      const values = name === "set-cookie" ? this.getSetCookie() : [this.get(name)];
      for (const value of values) yield [name, value];
    }
  }

  keys() {
    return this.entries().map(([name]) => name);
  }

  values() {
    return this.entries().map(([, value]) => value);
  }

  forEach(callback, self) {
    for (const [name, value] of this) callback.call(self, value, name, this);
  }

  [Symbol.iterator]() {
    return this.entries();
  }

  [CUSTOM]() {
    return `Headers ${require("inspect").inspect(Object.fromEntries(this))}`;
  }
}

// [bytes, the type that they imply]
function asBytes(body) {
  if (body === null || body === undefined) return [null];
  if (body instanceof ArrayBuffer) return [new Uint8Array(body.slice(0))];
  if (ArrayBuffer.isView(body)) {
    return [new Uint8Array(body.buffer, body.byteOffset, body.byteLength).slice()];
  }
  const isForm = body instanceof require("url").URLSearchParams;
  const type = isForm ? "application/x-www-form-urlencoded" : "text/plain";
  return [native.encode(String(body).toWellFormed()), `${type};charset=UTF-8`];
}

class Message {
  #bytes;
  #used = false;

  constructor(body, headers) {
    const [bytes, type] = asBytes(body);
    this.#bytes = bytes;
    this.headers = new Headers(headers ?? {});
    if (type && !this.headers.has("content-type")) this.headers.set("content-type", type);
  }

  static {
    exports.bodyOf = (message) => message.#bytes;
  }

  get bodyUsed() {
    return this.#used;
  }

  async bytes() {
    if (this.#used) throw new TypeError("The body has been read already");
    this.#used = this.#bytes !== null;
    return this.#bytes ?? new Uint8Array();
  }

  async arrayBuffer() {
    return (await this.bytes()).buffer;
  }

  async text() {
    return new (require("encoding").TextDecoder)().decode(await this.bytes());
  }

  async json() {
    return JSON.parse(await this.text());
  }
}

class Request extends Message {
  constructor(input, options = {}) {
    const earlier = input instanceof Request ? input : undefined;
    const body = options.body ?? (earlier && exports.bodyOf(earlier));
    super(body, options.headers ?? earlier?.headers);
    this.url = new (require("url").URL)(earlier?.url ?? input).href;
    this.method = String(options.method ?? earlier?.method ?? "GET").toUpperCase();
    this.redirect = options.redirect ?? earlier?.redirect ?? "follow";
    this.signal = options.signal ?? earlier?.signal;
    if (!TOKEN.test(this.method)) throw new TypeError("The method is not valid");
    if (exports.bodyOf(this) && ["GET", "HEAD"].includes(this.method)) {
      throw new TypeError(`A ${this.method} request cannot have a body`);
    }
  }

  clone() {
    return new Request(this);
  }
}

class Response extends Message {
  url = "";
  redirected = false;

  constructor(body, { status = 200, statusText = "", headers } = {}) {
    super(body, headers);
    Object.assign(this, { status, statusText, ok: status >= 200 && status < 300 });
  }

  static json(data, options = {}) {
    const headers = new Headers(options.headers ?? {});
    if (!headers.has("content-type")) headers.set("content-type", "application/json");
    return new Response(JSON.stringify(data), { ...options, headers });
  }

  clone() {
    const { url, redirected } = this;
    return Object.assign(new Response(exports.bodyOf(this), this), { url, redirected });
  }
}

Object.assign(exports, { Headers, Request, Response });
