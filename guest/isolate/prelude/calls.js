// Host functions. A sync one gives its value, and an async one a promise.
const { ask, cell } = require("core");
const { decode, encode } = require("plain");
const MAX_ARGUMENTS = 4 << 20;

class HostError extends Error {}
HostError.prototype.name = "HostError";

function outcome([kind, content], Failure) {
  if (kind === "error") throw new Failure(content);
  return decode(content);
}

// The host answers ["value", data], ["error", message] or ["later", id].
exports.begin = (reply, Failure) => {
  if (reply[0] !== "later") return outcome(reply, Failure);
  const { stack } = new Error(); // so that a failure points at the call
  return new Promise((resolve) => (cell.calls ??= new Map()).set(reply[1], resolve)).then((late) => {
    try {
      return outcome(late, Failure);
    } catch (error) {
      throw Object.defineProperty(error, "stack", { value: stack, configurable: true });
    }
  });
};

exports.settle = (id, reply, waited) => {
  if (waited) require("clock").pass(waited);
  cell.calls.get(id)(reply);
  cell.calls.delete(id);
};

function call(name, values) {
  let encoded;
  try {
    encoded = encode(values, MAX_ARGUMENTS);
  } catch (error) {
    throw new TypeError(`host.${name} takes up to 4 MiB of plain data, but ${error.message}`);
  }
  return exports.begin(ask("call", name, encoded), HostError);
}

// A name that was not granted is there too, so that the host can refuse it and record that.
function branch(path, granted) {
  const prefix = path && `${path}.`;
  const names = granted.filter((name) => name.startsWith(prefix));
  const target = path ? (...values) => call(path, values) : {};
  for (const key of new Set(names.map((name) => name.slice(prefix.length).split(".")[0]))) {
    Object.defineProperty(target, key, { value: branch(prefix + key, names), enumerable: true });
  }
  const isProtocol = (key) => typeof key !== "string" || key === "then" || key === "toJSON";
  return new Proxy(target, {
    get: (_, key) => (isProtocol(key) || key in target ? target[key] : branch(prefix + key, [])),
  });
}

exports.host = branch("", ask("functions"));

exports.restored = () => {
  const before = exports.host;
  exports.host = branch("", ask("functions"));
  if (globalThis.host === before) globalThis.host = exports.host;
};
