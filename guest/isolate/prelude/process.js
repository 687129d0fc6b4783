// A small `process`. It has no `versions`, so libraries do not take the isolate for Node.
const { ask, cell, write } = require("core");

const exitCode = (code) => (Number(code) | 0) & 255;

const stream = (number) => ({
  write(data) {
    const { TextDecoder } = typeof data === "string" ? {} : require("encoding");
    write(number, TextDecoder ? new TextDecoder().decode(data) : data);
    return true;
  },
});

let granted = ask("env");

exports.process = {
  env: { ...granted },
  argv: ["sandroom"],
  platform: "wasi",
  stdout: stream(1),
  stderr: stream(2),
  cwd: () => "/workspace",
  nextTick: (callback, ...values) => queueMicrotask(() => callback(...values)),
  exit: (code = cell.exitCode) => ask("exit", exitCode(code)),
  get exitCode() {
    return cell.exitCode;
  },
  set exitCode(code) {
    cell.exitCode = exitCode(code);
  },
};

exports.restored = () => {
  for (const name of Object.keys(granted)) delete exports.process.env[name];
  granted = ask("env");
  Object.assign(exports.process.env, granted);
};
