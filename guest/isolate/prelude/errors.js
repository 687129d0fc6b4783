// Describes what was thrown, with only the user's frames.

const isError = (value) => value instanceof Error || native.className(value) === "Error";
const isUsers = (line) => /^ +at .*:\d+(:\d+)?\)?$/.test(line) && !/<null>|<input>/.test(line);

function heading(error) {
  const [name, message] = [String(error.name ?? "Error"), String(error.message ?? "")];
  return name && message ? `${name}: ${message}` : name || message;
}

// As Node's `stack`. QuickJS's has no heading.
exports.trace = (error) => {
  const frames = typeof error.stack === "string" ? error.stack.split("\n").filter(isUsers) : [];
  return [heading(error), ...frames].join("\n");
};

exports.describe = (thrown) => {
  try {
    if (!isError(thrown)) {
      const message = typeof thrown === "string" ? thrown : require("inspect").inspect(thrown);
      return { name: "Uncaught", message, traceback: `Uncaught ${message}` };
    }
    let traceback = exports.trace(thrown);
    for (let depth = 0, { cause } = thrown; depth < 5 && isError(cause); depth++, { cause } = cause) {
      traceback += `\nCaused by: ${exports.trace(cause)}`;
    }
    return { name: String(thrown.name ?? "Error"), message: String(thrown.message ?? ""), traceback };
  } catch {
    const message = "a value that throws when it is read";
    return { name: "Uncaught", message, traceback: `Uncaught ${message}` };
  }
};
