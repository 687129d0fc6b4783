// One call into the guest, such as a cell, and the host's answers to its messages meanwhile.
import { EMPTY, toBase64, toUtf8 } from "../bytes.js";
import { readBundle } from "./bundles.js";
import { Calls, namesOf } from "./calls.js";
import { virtualStart } from "./clock.js";
import { Crashed, malformed } from "./machine.js";
import { platform } from "./platform.js";
import { isTypeScript, stripTypes } from "./typescript.js";
import { dumps, encode, fits, loads } from "./values.js";

// Word for word as in Python, since the length of a reply costs gas.
const NO_FETCH =
  'fetch has no network. Use Room(wall="isolate", network=Network(allow=[...])), or grant a ' +
  "host function.";
// What follows the name of each message, as `fits` reads it.
const SHAPES = {
  __proto__: null,
  done: "o",
  wait: "I",
  write: "is",
  call: "sa",
  fetch: "ssaS",
  cancel: "i",
  exit: "i",
  now: "",
  entropy: "i",
  module: "s",
  bundle: "s",
  functions: "",
  env: "",
  seed: "",
  clock: "",
  "store.stat": "s",
  "store.read": "sii",
  "store.list": "s",
  "store.write": "sSbi",
  "store.move": "a",
  "store.remove": "s",
};

function read(data) {
  try {
    const [kind, ...values] = loads(data);
    if (typeof kind === "string" && fits(values, SHAPES[kind])) return [kind, values];
  } catch {}
  throw malformed();
}

export class Run {
  exitCode = 0; // from process.exit
  needsApproval = false; // the guest waits only for that, and for timers
  resumes = null; // the stopped cell that it goes on with, and the answers to its calls
  fileContents; // of a write by the host
  #runtime;
  #streams;
  #clock;
  #calls;
  #stripped; // by module, since stripping costs the guest no gas
  #finalMessage; // ["done", result] or ["wait", milliseconds]

  // `streams` holds a Capture for stdout and one for stderr.
  constructor(runtime, meter, streams, clock) {
    this.meter = meter;
    this.#runtime = runtime;
    this.#streams = streams;
    this.#clock = clock;
  }

  get calls() {
    return (this.#calls ??= new Calls(this.#runtime.grants, this.#runtime.usage, this.meter));
  }

  stop(reason) {
    this.meter.stop ??= reason;
    this.#calls?.wake();
  }

  #write(stream, text) {
    if (!this.#streams[stream - 1]) throw malformed();
    try {
      this.#streams[stream - 1].write(toUtf8(text));
    } catch (error) {
      this.meter.raised ??= [error];
      this.stop("raised");
    }
  }

  stripTypes(code, isModule) {
    return stripTypes(code, this.meter, this.#runtime.quota.memory, isModule);
  }

  #module(name) {
    const source = this.#runtime.grants.modules.get(name);
    if (source === undefined || !isTypeScript(name)) return source;
    this.#stripped ??= new Map();
    if (!this.#stripped.has(name)) this.#stripped.set(name, this.stripTypes(source, true));
    return this.#stripped.get(name);
  }

  // A file of this package that cannot be loaded is the caller's error, and not the guest's.
  #loading(load) {
    try {
      return load();
    } catch (error) {
      this.meter.raised ??= [error];
      this.stop("raised");
    }
  }

  #reply(kind, values, request) {
    const { grants } = this.#runtime;
    const [first, second] = values;
    switch (kind) {
      case "done":
      case "wait":
        this.#finalMessage = [kind, first];
        return null;
      case "write":
        return this.#write(first, second);
      case "call":
        return this.calls.call(first, second, request);
      case "fetch":
        return ["error", NO_FETCH];
      case "cancel":
        return this.calls.cancel(first);
      case "exit":
        this.exitCode = first & 255;
        return this.stop("exit");
      case "now":
        if (virtualStart(grants) !== null) throw malformed();
        return grants.clock === "real" ? Date.now() : this.#clock.read();
      case "entropy":
        if (first > 65536) throw malformed();
        return toBase64(platform.crypto().getRandomValues(new Uint8Array(first)));
      case "module":
        return this.#loading(() => this.#module(first));
      case "functions":
        return namesOf(grants.functions);
      case "env":
        return encode(grants.env);
      case "seed":
        return grants.seed;
      case "clock":
        return virtualStart(grants);
      case "store.write":
        return this.#runtime.files.write(...values, this.fileContents);
      default:
        return this.#runtime.files[kind.slice("store.".length)](...values);
    }
  }

  // Ends the run. The calls that were still under way may be retried.
  close() {
    this.#calls?.abandon();
  }

  // Like `execute`, for a cell that stopped. `errors` is as `StoppedCell.accept` gives it.
  async resume(machine, cell, errors, restored, pages) {
    await this.calls.takeUp(cell, errors);
    if (this.meter.check()) return {};
    const message = await this.calls.nextEvent(null);
    this.needsApproval = !message;
    return message ? this.execute(machine, [...message, restored], pages) : {};
  }

  // Sends `message` and returns the guest's result, which is empty if the run was stopped.
  async execute(machine, message, pages) {
    const answer = (data) => {
      const [kind, values] = read(data);
      if (kind === "bundle") return this.#loading(() => readBundle(values[0])) ?? EMPTY;
      return dumps(this.#reply(kind, values, data));
    };
    this.#clock.startCell();
    for (;;) {
      this.#finalMessage = null;
      await machine.enter(dumps(message), this.meter, pages, answer);
      if (this.meter.stop) return {};
      if (!this.#finalMessage) throw new Crashed("it gave no answer");
      const [kind, value] = this.#finalMessage;
      if (kind === "done") return value;
      message = await this.calls.nextEvent(value);
      if (this.meter.check()) return {};
      this.needsApproval = !message;
      if (!message) return {};
      this.#clock.advance(message[0] === "wake" ? value : message[3]);
    }
  }
}
