// Host functions. As in an isolate, a sync one gives its value, and an async one a promise.
"use strict";
const values = require("./values.cjs");

const MAX_ARGUMENTS = (4 << 20) - 4096;

class HostError extends Error {}
HostError.prototype.name = "HostError";

const listed = (variable) => process.env[variable]?.split(" ").filter(Boolean) ?? [];
let connection, worker;
let calls = 0;

function startWorker() {
  const { MessageChannel, Worker } = require("node:worker_threads");
  const { port1, port2 } = new MessageChannel();
  const answered = new Int32Array(new SharedArrayBuffer(4));
  const options = { workerData: { channel: port2, answered }, transferList: [port2], env: {}, execArgv: [] };
  new Worker(`${__dirname}/connection.cjs`, options).unref();
  return { channel: port1, answered };
}

function exchangeBlocking(port, request) {
  const { channel, answered } = (worker ??= startWorker());
  const id = ++calls;
  channel.postMessage({ id, port, request });
  for (;;) {
    const seen = Atomics.load(answered, 0);
    const received = require("node:worker_threads").receiveMessageOnPort(channel);
    if (!received) Atomics.wait(answered, 0, seen);
    else if (received.message.id === id) return received.message.reply; // others were interrupted
  }
}

function outcome(line) {
  const reply = JSON.parse(line);
  if ("error" in reply) throw new HostError(reply.error);
  return values.decode(reply.value);
}

function encode(name, given) {
  try {
    const args = values.encode(given, MAX_ARGUMENTS);
    const request = JSON.stringify({ name, args, kwargs: {}, is_tagged: true, language: "javascript" });
    if (Buffer.byteLength(request) > MAX_ARGUMENTS) throw values.TOO_LARGE;
    return request;
  } catch (error) {
    throw new TypeError(`host.${name} takes up to 4 MiB of plain data, but ${error.message}`);
  }
}

function call(name, given) {
  const port = Number(process.env.SANDROOM_FUNCTIONS_PORT);
  if (!port) throw new HostError("This room was granted no host functions. Pass functions= to the room.");
  const request = encode(name, given);
  if (!listed("SANDROOM_ASYNC_FUNCTIONS").includes(name)) return outcome(exchangeBlocking(port, request));
  const { stack } = new Error(); // so that a failure points at the call
  connection ??= require("./connection.cjs");
  return connection.exchange(port, request).then(outcome).catch((error) => {
    error.stack = `${error.name}: ${error.message}${stack.slice(stack.indexOf("\n"))}`;
    throw error;
  });
}

// A name that was not granted is there too, so that the host can refuse it and record that.
function branch(path) {
  const prefix = path && `${path}.`;
  const children = () => {
    const names = listed("SANDROOM_FUNCTIONS").filter((name) => name.startsWith(prefix));
    return [...new Set(names.map((name) => name.slice(prefix.length).split(".")[0]))];
  };
  const isProtocol = (key) => typeof key !== "string" || key === "then" || key === "toJSON";
  const isOwn = (target, key) => !children().includes(key) && (isProtocol(key) || key in target);
  return new Proxy(path ? (...given) => call(path, given) : {}, {
    get: (target, key) => (isOwn(target, key) ? target[key] : branch(prefix + key)),
    ownKeys: children,
    getOwnPropertyDescriptor: (_, key) =>
      children().includes(key) ? { value: branch(prefix + key), enumerable: true, configurable: true } : undefined,
  });
}

exports.host = branch("");

// For the calls of a cell that has failed, and for a restored room, whose host is another.
exports.disconnect = () => {
  connection?.disconnect();
  worker?.channel.postMessage({});
};
