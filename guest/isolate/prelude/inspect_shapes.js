// What inspect shows of each kind of object, apart from its ordinary properties.
//
// A shape has some of: `base` (text that stands alone if there are no entries), `open` (text up to
// the opening bracket), `items` (a function giving the entries; not called beyond the depth
// limit), `keys`, `isList`, `isEmpty`, and `kind` (the name to use if there is no constructor).

// Listing the keys of a list makes a string of every index, so longer lists go without.
const LONGEST_KEYED_LIST = 10_000;
const LONGEST_HOLE_WALK = 10_000;
const FUNCTION_KIND = /^(Async)?(Generator)?Function$/;
const { hasOwn, getPrototypeOf, getOwnPropertyDescriptor } = Object;
const { propertyIsEnumerable } = Object.prototype;
const TypedArray = getPrototypeOf(Uint8Array);
const BOXES = { __proto__: null, Number, String, Boolean, Symbol, BigInt };

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const more = (count, noun) => `... ${counted(count, `more ${noun}`)}`;
const isIndex = (key) => typeof key === "string" && `${key >>> 0}` === key && key < 2 ** 32 - 1;
// Reads through the built-in getter, which a subclass or a missing prototype cannot hide.
const builtIn = (type, key, value) => Reflect.get(type.prototype, key, value);

function keysOf(value, { showHidden }) {
  if (showHidden) return Reflect.ownKeys(value);
  const symbols = Object.getOwnPropertySymbols(value);
  return Object.keys(value).concat(symbols.filter((key) => propertyIsEnumerable.call(value, key)));
}

function keysBesideIndices(value, length, options) {
  if (length > LONGEST_KEYED_LIST) return [];
  const keys = keysOf(value, options);
  return keys.slice(keys.findLastIndex(isIndex) + 1);
}

// The class name and toStringTag of an object, and the ways they are written.
class Names {
  constructor(value) {
    this.owner = Names.#ownerOf(value);
    const tag = value[Symbol.toStringTag];
    const shownAsKey = propertyIsEnumerable.call(value, Symbol.toStringTag);
    this.tag = typeof tag === "string" && tag !== this.owner && !shownAsKey ? tag : "";
    this.tagSuffix = this.tag && ` [${this.tag}]`;
  }

  static #ownerOf(value) {
    for (let link = value; link !== null; link = getPrototypeOf(link)) {
      const maker = getOwnPropertyDescriptor(link, "constructor")?.value;
      if (typeof maker !== "function" || maker.name === "") continue;
      if (Object.prototype.isPrototypeOf.call(maker.prototype, value)) return String(maker.name);
    }
    const parent = getPrototypeOf(value);
    if (parent === null) return null;
    return `Object <${require("inspect").inspect(parent, { depth: -1, customInspect: false })}>`;
  }

  title(kind, size = "") {
    if (this.owner !== null) return this.owner + size + this.tagSuffix;
    return `[${kind}${size}: null prototype]${this.tag === kind ? "" : this.tagSuffix}`;
  }

  isJust(kind) {
    return this.owner === kind && this.tag === "";
  }
}

function endOfHole(array, start) {
  const limit = Math.min(array.length, start + LONGEST_HOLE_WALK);
  for (let at = start; at < limit; at++) if (hasOwn(array, at)) return at;
  if (limit === array.length) return limit;
  return Number(Object.keys(array).find((key) => isIndex(key) && key > start) ?? array.length);
}

function arrayItems(array, printer) {
  const items = [];
  let at = 0;
  while (at < array.length && items.length < printer.options.maxArrayLength) {
    if (hasOwn(array, at)) {
      items.push(printer.slot(getOwnPropertyDescriptor(array, at++)));
    } else {
      const end = endOfHole(array, at);
      items.push(`<${counted(end - at, "empty item")}>`);
      at = end;
    }
  }
  if (at < array.length) items.push(more(array.length - at, "item"));
  return items;
}

function firstItems(iterator, size, printer, show) {
  const items = [];
  const count = Math.min(size, printer.options.maxArrayLength);
  for (const item of iterator) {
    if (items.length >= count) break;
    items.push(show(item));
  }
  if (count < size) items.push(more(size - count, "item"));
  return items;
}

function array(value, names, printer) {
  const title = names.isJust("Array") ? "" : `${names.title("Array", `(${value.length})`)} `;
  return {
    open: `${title}[`,
    isList: true,
    isEmpty: value.length === 0,
    keys: keysBesideIndices(value, value.length, printer.options),
    items: () => arrayItems(value, printer),
  };
}

function typedArray(value, names, printer, kind) {
  const length = builtIn(TypedArray, "length", value);
  const values = () => (length ? TypedArray.prototype.values.call(value) : []);
  return {
    open: `${names.title(kind, `(${length})`)} [`,
    isList: true,
    isEmpty: length === 0,
    keys: keysBesideIndices(value, length, printer.options),
    items: () => firstItems(values(), length, printer, (item) => printer.child(item)),
  };
}

function collection(value, names, printer, kind) {
  const type = kind === "Map" ? Map : Set;
  const size = builtIn(type, "size", value);
  const show = ([key, item]) =>
    type === Map ? `${printer.child(key)} => ${printer.child(item)}` : printer.child(item);
  return {
    open: `${names.title(kind, `(${size})`)} {`,
    isEmpty: size === 0,
    items: () => firstItems(type.prototype.entries.call(value), size, printer, show),
  };
}

function opaque(value, names, printer, kind) {
  const title = kind.endsWith("Iterator") ? `[${kind}]` : names.title(kind);
  return { open: `${title} {`, items: () => ["<items unknown>"] };
}

function buffer(value, names, printer, kind) {
  const contents = () => {
    if (value.detached) return "(detached)";
    const count = Math.min(value.byteLength, printer.options.maxArrayLength);
    const bytes = [...new Uint8Array(value, 0, count)];
    const pairs = bytes.map((byte) => byte.toString(16).padStart(2, "0"));
    if (count < value.byteLength) pairs.push(more(value.byteLength - count, "byte"));
    return `[Uint8Contents]: <${pairs.join(" ")}>`;
  };
  return {
    open: `${names.title(kind)} {`,
    items: () => [contents(), `byteLength: ${value.byteLength}`],
  };
}

function dataView(value, names, printer, kind) {
  const show = (key) => `${key}: ${printer.child(builtIn(DataView, key, value))}`;
  return {
    open: `${names.title(kind)} {`,
    items: () => ["byteLength", "byteOffset", "buffer"].map(show),
  };
}

function promise(value, names, printer, kind) {
  const [state, result] = native.peek(value);
  const outcome = () => (state === 2 ? "<rejected> " : "") + printer.child(result);
  return { open: `${names.title(kind)} {`, items: () => [state === 0 ? "<pending>" : outcome()] };
}

function date(value, names) {
  const valid = !Number.isNaN(Date.prototype.getTime.call(value));
  const text = valid ? Date.prototype.toISOString.call(value) : "Invalid Date";
  return { base: names.isJust("Date") ? text : `${names.title("Date")} ${text}` };
}

function regExp(value, names) {
  const text = RegExp.prototype.toString.call(names.owner === null ? new RegExp(value) : value);
  return { base: names.isJust("RegExp") ? text : `${names.title("RegExp")} ${text}` };
}

function boxed(value, names, printer, kind) {
  const inside = BOXES[kind].prototype.valueOf.call(value);
  const subclass = names.owner === kind ? "" : ` (${names.owner ?? "null prototype"})`;
  return {
    base: `[${kind}${subclass}: ${printer.primitive(inside)}]${names.tagSuffix}`,
    keys: keysBesideIndices(value, kind === "String" ? inside.length : 0, printer.options),
  };
}

function callable(value, names) {
  const source = Function.prototype.toString.call(value);
  if (/^class[\s{/]/.test(source) && !/^class\s*\(/.test(source)) {
    const name = (hasOwn(value, "name") && value.name) || "(anonymous)";
    const parent = names.owner === null ? "[null prototype]" : getPrototypeOf(value).name;
    const heritage = parent ? ` extends ${parent}` : "";
    return { base: `[class ${String(name)}${names.tagSuffix}${heritage}]` };
  }
  const kind = [names.owner, names.tag].find((name) => FUNCTION_KIND.test(name)) ?? "Function";
  const orphan = names.owner === null ? " (null prototype)" : "";
  const name = value.name ? `: ${String(value.name)}` : " (anonymous)";
  const subclass = names.owner === null || names.owner === kind ? "" : ` ${names.owner}`;
  return { base: `[${kind}${orphan}${name}]${subclass}${names.tagSuffix}` };
}

// A subclass that sets no `name` has a trace that starts "Error"; its own name says more.
function withClassName(trace, name, names) {
  const startsWithName = trace.startsWith(name) && /^[:\n]?$/.test(trace.charAt(name.length));
  if (!name.endsWith("Error") || !startsWithName) return trace;
  const title = names.title("Error");
  return (title.includes(name) ? title : `${title} [${name}]`) + trace.slice(name.length);
}

function error(value, names, printer) {
  const trace = printer.clipped(require("errors").trace(value));
  const repeatsTrace = (key) =>
    (key === "name" || key === "message" || key === "stack") && trace.includes(String(value[key]));
  const keys = keysOf(value, printer.options).filter((key) => !repeatsTrace(key));
  if (hasOwn(value, "cause") && !keys.includes("cause")) keys.push("cause");
  const errors = getOwnPropertyDescriptor(value, "errors")?.value;
  if (Array.isArray(errors) && !keys.includes("errors")) keys.push("errors");
  const text = withClassName(trace, String(value.name ?? "Error"), names);
  return { base: printer.indented(text.includes("\n    at ") ? text : `[${text}]`), keys };
}

function plain(value, names) {
  return { open: names.isJust("Object") ? "{" : `${names.title("Object")} {`, kind: "Object" };
}

const SHAPES = {
  __proto__: null,
  Array: array, Map: collection, Set: collection,
  Arguments: () => ({ open: "[Arguments] {", kind: "Object" }),
  WeakMap: opaque, WeakSet: opaque, "Map Iterator": opaque, "Set Iterator": opaque,
  ArrayBuffer: buffer, SharedArrayBuffer: buffer, DataView: dataView,
  Promise: promise, Date: date, RegExp: regExp, Error: error,
  Number: boxed, String: boxed, Boolean: boxed, Symbol: boxed, BigInt: boxed,
};

function shapeOf(value, printer) {
  const kind = native.className(value);
  const names = new Names(value);
  let describe = SHAPES[kind];
  if (typeof value === "function") describe = callable;
  describe ??= ArrayBuffer.isView(value) ? typedArray : value instanceof Error ? error : plain;
  const shape = { kind, names, base: "", open: "{", ...describe(value, names, printer, kind) };
  shape.keys ??= keysOf(value, printer.options);
  return shape;
}

Object.assign(exports, { more, shapeOf });
