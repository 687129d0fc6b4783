// The host's clock if that was granted. Otherwise time passes only while the code waits, and by a
// microsecond for each reading, so that a loop that watches the clock ends.
const { ask } = require("core");

let origin = ask("clock"); // milliseconds since 1970, or null for the host's clock
let passed = 0; // microseconds
let started = origin ?? ask("now");

exports.isReal = () => origin === null;
exports.now = () => (origin === null ? ask("now") : origin + passed++ / 1000);

exports.pass = (milliseconds) => {
  if (origin !== null && milliseconds > 0) passed += Math.ceil(milliseconds * 1000);
};

exports.performance = {
  now: () => (origin === null ? ask("now") - started : passed++ / 1000),
  get timeOrigin() {
    return started;
  },
};

exports.restored = () => {
  const granted = ask("clock");
  if (granted === origin) return;
  origin = granted;
  passed = 0;
  started = origin ?? ask("now");
};
