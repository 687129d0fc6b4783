// Holds the isolate, so that a busy cell never freezes the page.
import { Isolate } from "../src/browser.js";

const functions = {
  async sha256(text) {
    const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(text));
    const pairs = Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, "0"));
    return pairs.join("");
  },
};
let isolate, settingsInForce;

const optionsFor = ({ gas, memory, seed }) => ({
  limits: { gas, memory, output: "64KiB" },
  seed: seed || null,
  functions,
});

function adopt(next, settings) {
  isolate?.close();
  [isolate, settingsInForce] = [next, JSON.stringify(settings)];
}

// A fork keeps the variables when a setting changes.
async function current(settings) {
  if (JSON.stringify(settings) !== settingsInForce) {
    const options = optionsFor(settings);
    adopt(await (isolate ? isolate.fork(options) : Isolate.create(options)), settings);
  }
  return isolate;
}

const actions = {
  async run(settings, code) {
    const ready = await current(settings);
    const { value, ...cell } = await ready.run(code, {
      onStdout: (text) => postMessage(["output", text, "stdout"]),
      onStderr: (text) => postMessage(["output", text, "error"]),
    });
    return cell;
  },
  save: async (settings) => (await current(settings)).snapshot(),
  async open(settings, file) {
    adopt(await Isolate.restore(await file.arrayBuffer(), optionsFor(settings)), settings);
    return file.name;
  },
};

onmessage = ({ data: [action, ...values] }) =>
  actions[action](...values).then(
    (result) => postMessage([action, result]),
    (error) => postMessage(["failed", `${error.message} ${error.hint ?? ""}`]),
  );
