// What `inspect` would give, for the small plain values that most cells end with or log.
// Loading `inspect` for them would double an isolate's memory.
const WIDTH = 64;

function hasOnly(text, isAllowed) {
  for (let at = 0; at < text.length; at++) if (!isAllowed(text[at])) return false;
  return true;
}

const needsNoEscape = (c) => c >= " " && c <= "~" && c !== "'" && c !== "\\";
const isLetter = (c) => (c >= "a" && c <= "z") || (c >= "A" && c <= "Z") || c === "_";
const isName = (key) =>
  typeof key === "string" &&
  key !== "__proto__" &&
  isLetter(key[0]) &&
  hasOnly(key, (c) => isLetter(c) || (c >= "0" && c <= "9"));

function container(value, depth) {
  const isArray = native.className(value) === "Array";
  if (depth > 1 || native.proxyTarget(value) !== undefined) return undefined;
  if (isArray && value.length > 6) return undefined;
  if (!isArray && native.className(value) !== "Object") return undefined;
  if (Object.getPrototypeOf(value) !== (isArray ? Array : Object).prototype) return undefined;
  const keys = Reflect.ownKeys(value);
  if (isArray ? keys.pop() !== "length" || keys.length !== value.length : keys.length > 12) return;
  let text = "";
  for (let at = 0; at < keys.length; at++) {
    const property = Object.getOwnPropertyDescriptor(value, keys[at]);
    const item = property.enumerable && "value" in property && brief(property.value, depth + 1);
    if (!item || !(isArray || isName(keys[at]))) return undefined;
    text += (at ? ", " : " ") + (isArray ? item : `${keys[at]}: ${item}`);
  }
  if (text.length > WIDTH) return undefined;
  return isArray ? `[${text}${text && " "}]` : `{${text}${text && " "}}`;
}

function brief(value, depth) {
  if (typeof value === "string") {
    return value.length <= WIDTH && hasOnly(value, needsNoEscape) ? `'${value}'` : undefined;
  }
  if (typeof value === "number") return Object.is(value, -0) ? "-0" : `${value}`;
  if (value === null || value === undefined || typeof value === "boolean") return `${value}`;
  return typeof value === "object" ? container(value, depth) : undefined;
}

exports.show = (value) => brief(value, 0) ?? require("inspect").inspect(value);
