// structuredClone: a deep copy of data, by the rules of the HTML standard.

const ERRORS = {
  __proto__: null, EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError,
};
const BOXES = { __proto__: null, Number, String, Boolean, BigInt };
const VIEWS = {
  __proto__: null, Int8Array, Uint8Array, Uint8ClampedArray, Int16Array, Uint16Array, Int32Array,
  Uint32Array, BigInt64Array, BigUint64Array, Float32Array, Float64Array,
  Float16Array: typeof Float16Array === "function" ? Float16Array : undefined,
};

const refusal = (message) => new DOMException(message, "DataCloneError");

function uncloneable(value, kind) {
  const what = kind ? `#<${kind}>` : String(value);
  return refusal(`${what} could not be cloned.`);
}

// Defined rather than assigned, so that a key such as "__proto__" stays a key.
function define(object, key, value, enumerable) {
  Object.defineProperty(object, key, { value, enumerable, writable: true, configurable: true });
}

function copyBuffer(buffer) {
  if (buffer.detached) throw refusal("An ArrayBuffer is detached and could not be cloned.");
  const options = buffer.resizable ? { maxByteLength: buffer.maxByteLength } : undefined;
  const copy = new ArrayBuffer(buffer.byteLength, options);
  new Uint8Array(copy).set(new Uint8Array(buffer));
  return copy;
}

function copyError(error) {
  const message = Object.getOwnPropertyDescriptor(error, "message")?.value;
  const copy = new (ERRORS[error.name] ?? Error)(message);
  if (typeof error.stack === "string") define(copy, "stack", error.stack, false);
  return copy;
}

// Containers are made empty and filled from a queue, so deep data cannot overflow the stack.
class Cloner {
  #copies = new Map();
  #unfilled = [];

  clone(value) {
    const copy = this.#copyOf(value);
    for (const [source, target, kind] of this.#unfilled) this.#fill(source, target, kind);
    return copy;
  }

  #copyOf(value) {
    if (typeof value === "symbol" || typeof value === "function") throw uncloneable(value);
    if (typeof value !== "object" || value === null) return value;
    let copy = this.#copies.get(value);
    if (copy !== undefined) return copy;
    if (native.proxyTarget(value) !== undefined) throw uncloneable(value, "Object");
    const kind = native.className(value);
    copy = this.#start(value, kind);
    this.#copies.set(value, copy);
    this.#unfilled.push([value, copy, kind]);
    return copy;
  }

  #start(value, kind) {
    if (value instanceof DOMException) return new DOMException(value.message, value.name);
    switch (kind) {
      case "Object": return {};
      case "Array": return [];
      case "Map": return new Map();
      case "Set": return new Set();
      case "Date": return new Date(Date.prototype.getTime.call(value));
      case "RegExp": return new RegExp(value);
      case "Error": return copyError(value);
      case "ArrayBuffer": return copyBuffer(value);
      case "SharedArrayBuffer": return value;
      case "DataView":
        return new DataView(this.#copyOf(value.buffer), value.byteOffset, value.byteLength);
    }
    if (VIEWS[kind]) {
      return new VIEWS[kind](this.#copyOf(value.buffer), value.byteOffset, value.length);
    }
    if (BOXES[kind]) return Object(BOXES[kind].prototype.valueOf.call(value));
    throw uncloneable(value, kind);
  }

  #fill(source, copy, kind) {
    if (kind === "Object" || kind === "Array") {
      for (const key of Object.keys(source)) {
        const item = this.#copyOf(source[key]);
        if (key in copy) define(copy, key, item, true);
        else copy[key] = item;
      }
      if (kind === "Array") copy.length = source.length; // last, which keeps dense arrays dense
    } else if (kind === "Map") {
      const add = (item, key) => copy.set(this.#copyOf(key), this.#copyOf(item));
      Map.prototype.forEach.call(source, add);
    } else if (kind === "Set") {
      Set.prototype.forEach.call(source, (item) => copy.add(this.#copyOf(item)));
    } else if (kind === "Error" && Object.hasOwn(source, "cause")) {
      define(copy, "cause", this.#copyOf(source.cause), false);
    }
  }
}

function checkTransfers(buffers) {
  if (buffers.some((buffer) => native.className(buffer) !== "ArrayBuffer")) {
    throw new TypeError("Found invalid object in transferList");
  }
  if (new Set(buffers).size < buffers.length) {
    throw refusal("Transfer list contains duplicate ArrayBuffer");
  }
  if (buffers.some((buffer) => buffer.detached)) {
    throw refusal("An ArrayBuffer is detached and could not be transferred.");
  }
}

exports.structuredClone = function structuredClone(value, options = undefined) {
  if (arguments.length === 0) throw new TypeError('The "value" argument must be specified');
  const buffers = [...(options?.transfer ?? [])];
  checkTransfers(buffers);
  const copy = new Cloner().clone(value);
  for (const buffer of buffers) buffer.transfer(0); // only now: a failed clone detaches nothing
  return copy;
};
