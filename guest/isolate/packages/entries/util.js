// node:util. It shows values as the isolate's console does, which is closer to today's Node.
const util = require("util");

function isDeepStrictEqual(left, right) {
  const { AssertionError, deepStrictEqual } = require("node:assert");
  try {
    deepStrictEqual(left, right);
    return true;
  } catch (error) {
    if (error instanceof AssertionError) return false;
    throw error;
  }
}

const { TextDecoder, TextEncoder } = require("prelude:encoding");
const { inspect } = require("prelude:inspect");
const { format } = require("prelude:console");
const promisify = util.promisify;
promisify.custom = Symbol.for("nodejs.util.promisify.custom");

module.exports = {
  ...util,
  ...{ format, inspect, isDeepStrictEqual, TextDecoder, TextEncoder },
  promisify: Object.assign((call) => call?.[promisify.custom] ?? promisify(call), promisify),
};
