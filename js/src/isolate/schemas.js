// Reads the JSON Schemas of host functions, as sandroom/api/declarations/schemas.py does.
import { isRecord } from "../checks.js";

const own = (schema, key) => (isRecord(schema) && Object.hasOwn(schema, key) ? schema[key] : null);

// Each gives a keyword's value if it is of that type, and otherwise the type's empty value.
export const text = (schema, key) => (typeof own(schema, key) === "string" ? schema[key] : "");
export const list = (schema, key) => (Array.isArray(own(schema, key)) ? schema[key] : []);
export const record = (schema, key) => (isRecord(own(schema, key)) ? schema[key] : {});

const filled = (value) => (Object.keys(value ?? {}).length ? value : null);

// Gives what the schema's `$ref` points to, or null. Nothing outside `root` is ever fetched.
export function target(schema, root) {
  const [start, ...steps] = text(schema, "$ref").split("/");
  let found = start === "#" ? root : null;
  for (const step of steps) {
    const key = new URLSearchParams(`k=${step.replace(/[+&]/g, encodeURIComponent)}`).get("k");
    found = own({ ...found }, key.replaceAll("~1", "/").replaceAll("~0", "~"));
  }
  return isRecord(found) ? filled(found) : null;
}

export const members = (schema) => filled(list(schema, "anyOf")) ?? list(schema, "oneOf");
export const positions = (schema) => filled(list(schema, "prefixItems")) ?? list(schema, "items");

export function choices(schema) {
  const found = "const" in schema ? [schema.const] : list(schema, "enum");
  return found.some((value) => Object(value) === value) ? [] : found;
}

export function properties(schema) {
  const required = new Set(list(schema, "required"));
  const found = Object.entries(record(schema, "properties"));
  return found.map(([name, each]) => ({ name, schema: each, isRequired: required.has(name) }));
}

export function kinds(schema) {
  const stated = [...list(schema, "type"), text(schema, "type")];
  const found = stated.filter((kind) => kind && typeof kind === "string");
  if (!found.length && properties(schema).length) found.push("object");
  return found.length && schema.nullable === true ? [...found, "null"] : found;
}

// Gives the schema of the keys that `properties` does not list, or null if none is stated.
export function otherValues(schema) {
  const found = own(schema, "additionalProperties");
  return found === true ? {} : isRecord(found) ? found : null;
}

// An object's schema stands for one argument, and an array's for all of them, in order.
export function parameters(root) {
  const schema = target(root, root) ?? root;
  const kind = kinds(schema).join();
  const found = { positional: [], rest: null, keywords: [], more: null };
  if (!filled(schema)) return { ...found, rest: {} };
  if (kind === "array") {
    const items = positions(schema);
    const required = Number.isInteger(schema.minItems) ? schema.minItems : items.length;
    const positional = items.map((item, index) => {
      return { name: text(item, "title"), schema: item, isRequired: index < required };
    });
    const rest = filled(record(schema, "items")) ?? (items.length ? null : {});
    return { ...found, positional, rest };
  }
  if (kind === "object" && !members(schema).length) {
    const isOpen = !("properties" in schema || "additionalProperties" in schema);
    return { ...found, keywords: properties(schema), more: isOpen ? {} : otherValues(schema) };
  }
  if (kind === "object" || !kind) return { ...found, more: {} };
  return { ...found, positional: [{ name: "value", schema, isRequired: true }] };
}
