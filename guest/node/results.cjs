// Describes a cell's value or error for the host.
"use strict";
const { inspect, types } = require("node:util");
const values = require("./values.cjs");

const FRAME = /^ +at .*:\d+:\d+\)?$/;
const PLACE = /(<cell \d+>):(\d+):(\d+)/;
const ENTRY = /^( +at )(?:async )?(?:\S+ \()?(<cell \d+>:\d+:\d+)\)?$/;
const LONE_SURROGATE = /\p{Surrogate}/gu;

const columnMaps = (exports.columnMaps = new Map()); // by the name of a cell
const isError = (value) => value instanceof Error || types.isNativeError(value);
const isUsers = (line) => FRAME.test(line) && !line.includes(__dirname) && !/[ (]node:/.test(line);

// The host refuses a lone surrogate, which no UTF-8 can hold.
exports.toJson = (message) =>
  JSON.stringify(message, (_, value) => (typeof value === "string" ? value.replace(LONE_SURROGATE, "\ufffd") : value));

function withOriginalColumn(frame) {
  const move = (_, name, line, column) => `${name}:${line}:${columnMaps.get(name)?.(+line, +column) ?? column}`;
  return frame.replace(PLACE, move);
}

function trace(error) {
  const [name, message] = [String(error.name ?? "Error"), String(error.message ?? "")];
  const stack = typeof error.stack === "string" ? error.stack : "";
  const frames = stack.slice(stack.indexOf(message) + message.length).split("\n").filter(isUsers);
  const shown = frames.map((frame) => (/<anonymous> \(/.test(frame) ? frame.replace(ENTRY, "$1$2") : frame));
  // For a syntax error in a file, Node puts the place before the message.
  const place = /^(?:file:\/\/)?(\/.*:\d+)\n/.exec(stack)?.[1];
  const heading = name && message ? `${name}: ${message}` : name || message;
  return [heading, ...(place ? [`    at ${place}`] : []), ...shown.map(withOriginalColumn)].join("\n");
}

function describeError(thrown) {
  try {
    if (!isError(thrown)) {
      const message = typeof thrown === "string" ? thrown : inspect(thrown);
      return { name: "Uncaught", message, traceback: `Uncaught ${message}` };
    }
    let traceback = trace(thrown);
    for (let depth = 0, { cause } = thrown; depth < 5 && isError(cause); depth++, { cause } = cause) {
      traceback += `\nCaused by: ${trace(cause)}`;
    }
    return { name: String(thrown.name ?? "Error"), message: String(thrown.message ?? ""), traceback };
  } catch {
    const message = "a value that throws when it is read";
    return { name: "Uncaught", message, traceback: `Uncaught ${message}` };
  }
}

// Cuts each of the texts, so that its JSON takes at most `limit` bytes. Returns whether any was cut.
function cut(holder, keys, limit) {
  const before = keys.map((key) => holder[key].length);
  for (const key of keys) {
    holder[key] = holder[key].slice(0, limit);
    while (Buffer.byteLength(JSON.stringify(holder[key])) > limit) {
      holder[key] = holder[key].slice(0, (holder[key].length * 7) >>> 3);
    }
  }
  return keys.some((key, index) => holder[key].length < before[index]);
}

exports.failure = (thrown, limit) => {
  const error = describeError(thrown);
  error.name = error.name.slice(0, 200);
  return { exit_code: 1, error, truncated: cut(error, ["message", "traceback"], limit) };
};

exports.success = (value, limit) => {
  if (value === undefined) return {};
  const reply = {};
  try {
    reply.text = inspect(value);
  } catch (error) {
    reply.text = `[a value that cannot be shown: ${describeError(error).message}]`;
  }
  reply.truncated = cut(reply, ["text"], limit);
  try {
    const encoded = values.encode(value, limit, true);
    const json = JSON.stringify(encoded);
    if (Buffer.byteLength(json) > limit) throw values.TOO_LARGE;
    Object.assign(reply, { value: encoded, is_tagged: json.includes('"$sandroom"') });
  } catch (error) {
    reply.truncated ||= error === values.TOO_LARGE;
    reply.value_omitted = describeError(error).message.slice(0, 200);
  }
  return reply;
};
