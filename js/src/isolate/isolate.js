// The bare JavaScript sandbox, in the caller's own thread. index.d.ts documents it.
import { asBytes, toUtf8 } from "../bytes.js";
import { checkType, known, parseSeconds } from "../checks.js";
import { invalid, SandroomError } from "../errors.js";
import { describe } from "./declarations.js";
import { readAnswers, StoppedCell } from "./approvals.js";
import { ownProgram } from "./guest.js";
import { declaration } from "./inputs.js";
import { now } from "./machine.js";
import { checkEnforceable, OPTIONS, readGrants, readQuota } from "./options.js";
import { Runtime } from "./runtime.js";
import * as snapshots from "./snapshots.js";

const ignore = () => {};
const closed = (message) => new SandroomError("room_closed", message, "Create a new one.");
const isModule = (guest) => guest instanceof WebAssembly.Module;

async function fromState(state, quota, grants) {
  const runtime = new Runtime(state.program, quota, grants, state);
  if (state.cell) runtime.stopped = await StoppedCell.restored(state.cell);
  return new Isolate(runtime);
}

export class Isolate {
  #runtime;
  #expiry;
  #closed = false;
  #queue = null; // settles once all the work that was enqueued so far is done

  constructor(runtime) {
    if (!(runtime instanceof Runtime)) {
      throw invalid("An isolate is not made with `new`.", "Use `await Isolate.create(options)`.");
    }
    this.#runtime = runtime;
    this.#expiry = now() + runtime.quota.lifetime;
  }

  static async create(options) {
    options = known("Isolate.create", options, OPTIONS);
    const quota = readQuota(options.limits);
    const grants = await readGrants(options);
    return new Isolate(new Runtime(await ownProgram(), quota, grants));
  }

  static async restore(snapshot, options) {
    options = known("Isolate.restore", options, [...OPTIONS, "trustGuest", "guests"]);
    const data = asBytes(snapshot)?.slice(); // a copy, so that it cannot change once it is checked
    if (!data) throw invalid("Isolate.restore takes the bytes that snapshot() gave.");
    const { trustGuest = false, guests = [] } = options;
    checkType("trustGuest", trustGuest, "boolean");
    if (!Array.isArray(guests) || !guests.every(isModule)) {
      throw invalid("guests takes an array of WebAssembly modules.");
    }
    const quota = readQuota(options.limits);
    const grants = await readGrants(options);
    const state = await snapshots.decode(data, quota, { trustGuest, guests });
    return fromState(state, quota, grants);
  }

  #checkOpen() {
    if (this.#closed) throw closed("The isolate is closed.");
    if (now() >= this.#expiry) throw closed("The isolate has reached its lifetime.");
  }

  // Runs `work` after all earlier work, since the guest serves one call at a time.
  #enqueue(work) {
    if (this.#runtime.isInGuest) {
      const message = "A host function cannot use the isolate that is calling it.";
      throw new SandroomError("conflict", message, "Use another isolate.");
    }
    const result = Promise.resolve(this.#queue).then(() => {
      this.#checkOpen();
      return work();
    });
    this.#queue = result.then(ignore, ignore);
    return result;
  }

  async run(code, options) {
    checkType("code", code, "string");
    const given = known("run", options, ["language", "inputs", "timeout", "onStdout", "onStderr"]);
    const language = checkType("language", given.language ?? "js", "string");
    const isTypeScript = /^(typescript|ts)$/i.test(language);
    if (!isTypeScript && !/^(javascript|js)$/i.test(language)) {
      const hint = "It runs JavaScript and TypeScript.";
      throw invalid(`An isolate cannot run '${language}' cells.`, hint);
    }
    const setup = declaration(given.inputs);
    return this.#execute(given, (...rest) => this.#runtime.run(code, ...rest, setup, isTypeScript));
  }

  async pending() {
    return this.#enqueue(() => this.#runtime.pending());
  }

  async resume(options) {
    const given = known("resume", options, ["approve", "deny", "timeout", "onStdout", "onStderr"]);
    const answers = readAnswers(given.approve, given.deny);
    return this.#execute(given, (...rest) => this.#runtime.resume(answers, ...rest));
  }

  #execute(given, work) {
    const callbacks = ["onStdout", "onStderr"].map((name) =>
      name in given ? checkType(name, given[name], "function") : null,
    );
    const runtime = this.#runtime;
    const seconds = parseSeconds("timeout", given.timeout ?? runtime.quota.timeout);
    if ("timeout" in given) checkEnforceable(runtime.quota, seconds);
    return this.#enqueue(async () => {
      const timeout = Math.min(seconds, this.#expiry - now());
      const cell = await work(timeout, callbacks);
      if (this.#closed) this.#checkOpen();
      return cell;
    });
  }

  describe() {
    return describe(this.#runtime.grants.functions);
  }

  interrupt() {
    this.#runtime.running?.stop("interrupt");
    this.#runtime.stopped = null;
  }

  async snapshot(options) {
    const { withGuest } = known("snapshot", options, ["withGuest"]);
    checkType("withGuest", withGuest ?? true, "boolean");
    return snapshots.encode(await this.#enqueue(() => this.#runtime.state()), withGuest);
  }

  async fork(changes) {
    known("fork", changes, OPTIONS);
    const quota = changes?.limits === undefined ? this.#runtime.quota : readQuota(changes.limits);
    const [state, grants] = await Promise.all([
      this.#enqueue(() => this.#runtime.state()),
      readGrants(changes ?? {}, this.#runtime.grants),
    ]);
    return fromState(state, quota, grants);
  }

  async readFile(path) {
    this.#checkOpen();
    return this.#runtime.readFile(checkType("path", path, "string"));
  }

  async writeFile(path, data) {
    this.#checkOpen();
    const bytes = typeof data === "string" ? toUtf8(data) : asBytes(data)?.slice();
    if (!bytes) throw invalid("data takes a string or bytes.");
    return this.#runtime.writeFile(checkType("path", path, "string"), bytes);
  }

  async listFiles(path = ".", options = {}) {
    this.#checkOpen();
    const { recursive = false } = known("listFiles", options, ["recursive"]);
    checkType("recursive", recursive, "boolean");
    return this.#runtime.listFiles(checkType("path", path, "string"), recursive);
  }

  async close() {
    this.#closed = true;
    this.interrupt();
    await this.#queue;
    this.#runtime.close();
  }

  [Symbol.asyncDispose ?? Symbol.for("Symbol.asyncDispose")]() {
    return this.close();
  }
}
