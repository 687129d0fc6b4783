// The names that cells declare.
//
// Most are properties of the global object, so an earlier cell's function sees a later cell's value.
// A name that Node or a package relies on, such as `setTimeout` or `Response`, must keep its meaning
// for them. It is a variable of each cell's own function instead, handed from one cell to the next.
"use strict";
const { Reflect, TypeError } = globalThis;

const CELLS_OWN = ["require", "module", "exports", "__dirname", "__filename"];
const SIGNS_OF_A_BROWSER = ["window", "document", "self", "navigator", "define"];
const RESERVED = new Set([...Object.getOwnPropertyNames(globalThis), ...CELLS_OWN, ...SIGNS_OF_A_BROWSER]);

const locals = new Map(); // for a reserved name, what reads its newest value
const declaredLocals = new Set(); // those of `locals` that a cell has declared
const copies = new Map(); // for a name, what sets each variable that an earlier cell has for it
const constants = new Set();
const assigned = new Set(); // the names that any cell's code assigns to

function define(name, property) {
  if (property.set !== refuseAssignment) constants.delete(name);
  return Reflect.defineProperty(globalThis, name, { configurable: true, ...property });
}

function updateCopies(name, value) {
  for (const set of copies.get(name) ?? []) set(value);
}

function refuseAssignment() {
  throw new TypeError("Assignment to constant variable.");
}

// An accessor is ten times slower to read, so a constant gets one only if some code may assign to it.
function seal(name) {
  const value = globalThis[name];
  if (constants.has(name) && assigned.has(name)) define(name, { get: () => value, set: refuseAssignment });
}

exports.guardConstants = (names) => {
  for (const name of names) {
    assigned.add(name);
    if (constants.has(name)) seal(name);
  }
};

exports.localNames = (used, declared) => {
  for (const name of declared) if (RESERVED.has(name)) declaredLocals.add(name);
  return [...used].filter((name) => locals.has(name) || declaredLocals.has(name));
};

// Gives cells a name whose value is `get()`, as an import does.
exports.provide = (name, get) => {
  if (RESERVED.has(name)) locals.set(name, get);
  else {
    const set = (value) => define(name, { value, writable: true });
    if (!define(name, { get, set })) globalThis[name] = get();
  }
  updateCopies(name, get());
};

// The rest is called by the code that rewrite.cjs writes.
exports.inherit = (names) => names.map((name) => (locals.has(name) ? locals.get(name)() : globalThis[name]));

exports.link = (variables) => {
  for (const [name, get, set, isFunction] of variables) {
    if (isFunction) updateCopies(name, get());
    if (RESERVED.has(name)) locals.set(name, get);
    else define(name, { get, set: (value) => updateCopies(name, value) });
    if (!isFunction && !declaredLocals.has(name)) continue;
    if (!copies.has(name)) copies.set(name, []);
    copies.get(name).push(set);
  }
};

exports.open = (names) => {
  for (const name of names) if (!RESERVED.has(name)) define(name, { value: globalThis[name], writable: true });
};

exports.close = (values, isConstant) => {
  for (const [name, value] of Object.entries(values)) {
    updateCopies(name, value);
    if (!isConstant || RESERVED.has(name)) continue;
    constants.add(name);
    seal(name);
  }
};
