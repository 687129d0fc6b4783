// The last message of a cell.
const { cell } = require("core");
const FULFILLED = 1;
const REJECTED = 2;

const cut = (text) => text.slice(0, cell.limit).toWellFormed();

function show(value) {
  try {
    return cut(require("brief").show(value));
  } catch (error) {
    return `[a value that cannot be shown: ${require("errors").describe(error).message}]`;
  }
}

exports.done = (value) => {
  const [state, outcome] = native.peek(value);
  if (state === REJECTED) throw outcome;
  if (state === FULFILLED) value = outcome;
  const result = { exit_code: cell.exitCode };
  if (value !== undefined) {
    result.text = show(value);
    try {
      result.value = require("plain").encode(value, cell.limit, true);
    } catch (error) {
      result.truncated = error === require("plain").TOO_LARGE;
      result.value_omitted = require("errors").describe(error).message.slice(0, 200).toWellFormed();
    }
  }
  return JSON.stringify(["done", result]);
};

exports.failed = (thrown) => {
  const { name, message, traceback } = require("errors").describe(thrown);
  const error = { name: cut(name), message: cut(message), traceback: cut(traceback) };
  cell.promise = cell.timers = cell.calls = cell.rejected = undefined;
  return JSON.stringify(["done", { exit_code: 1, error }]);
};
