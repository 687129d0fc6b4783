// Declares host functions in TypeScript, for a model's prompt.
// sandroom/api/declarations/typescript.py writes the same text for the same schemas.
import { isRecord } from "../checks.js";
import { WORDS } from "./inputs.js";
import * as schemas from "./schemas.js";

const HEADER = `\
// \`host\` is a global. Await each call that gives a Promise. A call that fails throws a HostError.
// An integer past 2**53 is a bigint.`;
const MAX_DEPTH = 32;
const IDENTIFIER = /^[A-Za-z_$][A-Za-z0-9_$]*$/;
const UNPRINTABLE = /(?! )[\p{C}\p{Z}]/gu;
const LINE_END = /\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]/;
const PLAIN = { __proto__: null, boolean: "boolean", integer: "number", number: "number", null: "null" };
const FACTS = `minimum exclusiveMinimum maximum exclusiveMaximum multipleOf minLength maxLength
  pattern minItems maxItems default`.split(/\s+/);

const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
const literal = (value) =>
  JSON.stringify(value).replace(UNPRINTABLE, (found) => found.split("").map(escaped).join(""));
const key = (name) => (IDENTIFIER.test(name) && name !== "new" ? name : literal(name));
const block = (lines) => `{\n${lines.join("\n").replace(/^(?=.)/gm, "  ")}\n}`;
const grouped = (type) => (/ [|&] /.test(type) ? `(${type})` : type);
const union = (types) =>
  !types.length || types.includes("any") ? "any" : [...new Set(types)].join(" | ");

function cleanLines(text) {
  const lines = text.trim() ? text.trim().split(LINE_END) : [];
  return lines.map((line) => line.replace(UNPRINTABLE, " ").trimEnd());
}

// Gives a documentation comment and a line end, or nothing if there is no text.
function comment(text) {
  const lines = cleanLines(text).map((line) => line.replaceAll("*/", "*\\/"));
  if (lines.length < 2) return lines.map((line) => `/** ${line} */\n`).join("");
  return `/**\n${lines.map((line) => `${` * ${line}`.trimEnd()}\n`).join("")} */\n`;
}

// Gives, on one line, what the schema says that a type cannot.
function notes(schema) {
  if (!isRecord(schema)) return "";
  const stated = FACTS.filter((name) => schema[name] !== undefined);
  const facts = stated.map((name) => `${name}: ${literal(schema[name])}`).join(", ");
  const text = cleanLines(schemas.text(schema, "description")).filter(Boolean).join(" ");
  return text && facts ? `${text} (${facts})` : text || facts;
}

function typeName(text) {
  const words = text.match(/[A-Za-z0-9]+/g) ?? [];
  const name = words.map((word) => word[0].toUpperCase() + word.slice(1)).join("");
  return /^[A-Za-z]/.test(name) ? name.slice(0, 80) : `Type${name.slice(0, 80)}`;
}

// A scope has the `root` in which a `$ref` is looked up, and `nameOf`, which names a type.
function typeOf(schema, scope, depth = 0) {
  if (!isRecord(schema) || depth > MAX_DEPTH) return "any";
  const inner = (part) => typeOf(part, scope, depth + 1);
  const found = schemas.target(schema, scope.root);
  if (found) {
    const wanted = schemas.text(found, "title") || schema.$ref.split(/[/.]/).pop();
    return `host.${scope.nameOf(found, typeName(wanted))}`;
  }
  if (schemas.choices(schema).length) return union(schemas.choices(schema).map(literal));
  const properties = schemas.properties(schema);
  if (!properties.length) {
    const [members, parts] = [schemas.members(schema), schemas.list(schema, "allOf")];
    if (members.length) return union(members.map(inner));
    if (parts.length) return parts.map(inner).map(grouped).join(" & ");
  }
  const ofKind = (kind) => {
    if (kind === "string") {
      const format = schemas.text(schema, "format");
      if (schema["x-type"] === "bytes") return "Uint8Array";
      return /^[A-Za-z0-9-]+$/.test(format) ? `string /* ${format} */` : "string";
    }
    if (kind === "array") {
      const items = schemas.positions(schema);
      return items.length ? `[${items.map(inner).join(", ")}]` : `${grouped(inner(schema.items))}[]`;
    }
    if (kind !== "object") return PLAIN[kind] ?? "any";
    return fields(properties, schemas.otherValues(schema) ?? (properties.length ? null : {}), scope, depth + 1);
  };
  return union(schemas.kinds(schema).map(ofKind));
}

function fields(properties, others, scope, depth) {
  const lines = properties.map(({ name, schema, isRequired }) => {
    const type = typeOf(schema, scope, depth);
    return `${comment(notes(schema))}${key(name)}${isRequired ? "" : "?"}: ${type};`;
  });
  if (others) {
    lines.push(`[key: string]: ${properties.length ? "any" : typeOf(others, scope, depth)};`);
  }
  const line = lines.join(" ");
  return line.includes("\n") || line.length > 80 ? block(lines) : `{ ${line.slice(0, -1)} }`;
}

function declaration(name, schema, scope) {
  const [about, type] = [comment(schemas.text(schema, "description")), typeOf(schema, scope)];
  const isObject = schemas.kinds(schema).join() === "object" && schemas.properties(schema).length;
  if (isObject && type.startsWith("{")) return `${about}interface ${name} ${type}`;
  return `${about}type ${name} = ${type};`;
}

// Declares a type and all that it refers to, with numbers for names, to compare it by.
function contentOf(schema, wanted, root) {
  const found = new Map([[schema, { name: wanted, number: 0 }]]);
  const nameOf = (inner, name) => {
    if (!found.has(inner)) found.set(inner, { name, number: found.size });
    return `T${found.get(inner).number}`;
  };
  let content = "";
  for (const [each, { name }] of found) content += declaration(name, each, { root, nameOf });
  return content;
}

// Equal types share a declaration, and different ones never share a name.
class NamedTypes {
  #taken = new Set(["Date", "Uint8Array"]);
  #byContent = new Map();
  #undeclared = [];

  // `suffix` is added to a type's name if another type has that name already.
  scope(root, suffix) {
    const nameOf = (schema, wanted) => {
      const content = contentOf(schema, wanted, root);
      if (!this.#byContent.has(content)) {
        let name = this.#taken.has(wanted) ? wanted + suffix : wanted;
        for (let count = 2; this.#taken.has(name); count++) name = `${wanted}${suffix}${count}`;
        this.#taken.add(name);
        this.#byContent.set(content, name);
        this.#undeclared.push([name, schema, { root, nameOf }]);
      }
      return this.#byContent.get(content);
    };
    return { root, nameOf };
  }

  declarations() {
    const declared = [];
    for (const named of this.#undeclared) declared.push(declaration(...named)); // it grows meanwhile
    this.#undeclared = [];
    return declared;
  }
}

function parameterList(root, scope) {
  const { positional, rest, keywords, more } = schemas.parameters(root);
  if (keywords.length || more) return `args: ${fields(keywords, more, scope, 0)}`;
  const taken = new Set(["rest", "options"]);
  const parts = positional.map(({ name, schema, isRequired }, index) => {
    if (!IDENTIFIER.test(name)) name = `arg_${index}`;
    else if (taken.has(name) || WORDS.has(name)) name = `${name}_${index}`;
    taken.add(name);
    const about = comment(notes(schema)).replace("\n", " ");
    return `${about}${name}${isRequired ? "" : "?"}: ${typeOf(schema, scope)}`;
  });
  if (rest) parts.push(`...rest: ${grouped(typeOf(rest, scope))}[]`);
  return parts.join(", ");
}

function resultOf({ call, outputSchema, approval }, types) {
  const type = typeOf(outputSchema, types.scope(outputSchema, ""));
  if (approval || call[Symbol.toStringTag] === "AsyncFunction") return `Promise<${type}>`;
  return union([type, `Promise<${type}>`]); // any function may return a promise
}

function descriptionOf({ description, approval, maxCalls }) {
  const lines = [description];
  if (approval) lines.push("Needs approval: a call waits for it, and fails if it is denied.");
  if (maxCalls < Infinity) lines.push(`Calls allowed in all: ${maxCalls}.`);
  return lines.filter(Boolean).join("\n");
}

export function describe(functions) {
  if (!functions.size) return "";
  const types = new NamedTypes();
  const host = { members: new Map() };
  for (const [name, granted] of functions) {
    let member = host;
    for (const part of name.split(".")) {
      if (!member.members.has(part)) member.members.set(part, { members: new Map() });
      member = member.members.get(part);
    }
    Object.assign(member, { granted, result: resultOf(granted, types) });
  }
  const method = (name, { granted, result }) => {
    const list = parameterList(granted.inputSchema, types.scope(granted.inputSchema, "Input"));
    return `${comment(descriptionOf(granted))}${name}(${list}): ${result};`;
  };
  const group = (member) => {
    const lines = member.granted ? [method("", member)] : [];
    for (const [name, inner] of member.members) {
      lines.push(inner.members.size ? `${key(name)}: ${group(inner)};` : method(key(name), inner));
    }
    return block(lines);
  };
  const declared = types.declarations(); // first, so that results get the plain names
  const members = `declare const host: ${group(host)};`;
  declared.push(...types.declarations());
  // In a namespace, a type called Event or Request does not merge with the runtime's.
  const namespace = declared.length ? [`declare namespace host ${block(declared)}`] : [];
  return [HEADER, ...namespace, members, ""].join("\n");
}
