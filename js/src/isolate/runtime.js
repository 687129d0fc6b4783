// One isolate: a guest that may be lost and replaced, its files, and its limits.
import { byCodePoint, fromUtf8 } from "../bytes.js";
import { formatSize } from "../checks.js";
import { fileError, invalid, SandroomError } from "../errors.js";
import { StoppedCell } from "./approvals.js";
import { Capture } from "./capture.js";
import { CoarseClock, virtualStart } from "./clock.js";
import { FileStore, initialFolders } from "./files.js";
import { ownProgram } from "./guest.js";
import { Crashed, Machine, Meter, now, PAGE } from "./machine.js";
import { UnknownCalls } from "./retries.js";
import { Run } from "./run.js";
import { applyState, captureState } from "./state.js";
import { fits } from "./values.js";

const MAX_CODE = 64 << 20;
const LARGEST_RESULT = 64 << 20;
const SMALLEST_RESULT = 4096;
const FILE_CALL_TIMEOUT = 120;
const FILE_CALL_PAGES = 4096;
const KILLED_EXIT_CODE = 137;
const WAITING_EXIT_CODE = 75; // EX_TEMPFAIL
const HOST_STACK_RAN_OUT = /call stack size|too much recursion/;

const failure = (name, message, exitCode) => ({
  exitCode,
  error: { name, message, traceback: `${name}: ${message}` },
});

// Validates what the guest reports at the end of a cell.
function parseOutcome(done) {
  const { exit_code: exitCode = 0, value_omitted: valueOmitted = null } = done;
  const { value, text = null, error, truncated = false } = done;
  const { name, message, traceback } = error ?? {};
  const isValid =
    fits([exitCode, text, valueOmitted, truncated], "iSSb") &&
    exitCode === (exitCode & 255) &&
    (!error || fits([name, message, traceback], "sss"));
  if (!isValid) throw new Crashed("it sent a malformed result");
  const failed = error ? { name, message, traceback } : null;
  return { exitCode, value, valueOmitted, text, truncated, error: failed };
}

export class Runtime {
  running = null;
  stopped = null; // the cell that waits for approval
  #clock = new CoarseClock();
  #machine;
  #pages;
  #restored;
  #files;
  #usage;

  constructor(program, quota, grants, state) {
    this.quota = quota;
    this.grants = grants;
    this.#pages = program.pages + Math.floor(quota.memory / PAGE);
    this.#restored = Boolean(state);
    if (state) {
      this.#files = new FileStore(quota.disk, state.files);
      this.#checkFits({ memory: state.size - program.pages * PAGE, disk: this.#files.used });
    }
    this.#machine = new Machine(program);
    if (state) applyState(this.#machine, state);
  }

  #checkFits(needs) {
    for (const [limit, need] of Object.entries(needs)) {
      if (need > this.quota[limit]) {
        const message = `The snapshot needs ${formatSize(need)} of ${limit}.`;
        throw new SandroomError("snapshot_unusable", message, `Raise limits.${limit}.`);
      }
    }
  }

  get files() {
    this.#files ??= new FileStore(
      this.quota.disk,
      initialFolders(virtualStart(this.grants) ?? Date.now()),
    );
    return this.#files;
  }

  get usage() {
    return (this.#usage ??= { calls: new Map(), unknown: new UnknownCalls() });
  }

  get isInGuest() {
    return this.#machine.isRunning;
  }

  #liveMachine() {
    if (!this.#machine.usable) this.#machine = new Machine(this.#machine.program);
    return this.#machine;
  }

  async #goOn(machine, run) {
    const { cell, answers } = run.resumes;
    run.meter.gas = Math.max(run.meter.gas - cell.gas, 0);
    if (!run.meter.gas) run.stop("gas");
    const errors = run.meter.stop ? new Map() : await cell.accept(answers, this.grants.functions);
    this.stopped = null;
    return run.resume(machine, cell, errors, this.#restored, this.#pages);
  }

  async #evaluate(code, run, setup, isTypeScript) {
    const limit = Math.min(Math.max(this.quota.output, SMALLEST_RESULT), LARGEST_RESULT);
    try {
      this.running = run;
      if (isTypeScript) code = run.stripTypes(code);
      const machine = this.#liveMachine();
      if (run.resumes) return parseOutcome(await this.#goOn(machine, run));
      const execute = (text, restored) =>
        run.execute(machine, ["run", text, limit, restored], this.#pages);
      if (setup) {
        const done = await execute(setup, this.#restored);
        if (done.error || run.meter.stop) return parseOutcome(done);
      }
      return parseOutcome(await execute(code, this.#restored && !setup));
    } catch (error) {
      if (!(error instanceof Crashed)) throw error;
      this.#machine.close();
      return HOST_STACK_RAN_OUT.test(error.message)
        ? failure("RangeError", "Maximum call stack size exceeded", 1)
        : failure("InterpreterDied", `The isolate crashed: ${error.message}.`, 134);
    } finally {
      run.close();
      this.running = null;
    }
  }

  // `setup` declares the cell's inputs, and runs first on the same budget.
  async run(code, timeout, callbacks, setup = "", isTypeScript = false) {
    if (code.length + setup.length > MAX_CODE) {
      throw invalid("The code is longer than 64 Mi characters.");
    }
    if (this.stopped) {
      const hint = "Answer its pending calls with resume(), or drop it with interrupt().";
      throw new SandroomError("conflict", "The last cell is waiting for approval.", hint);
    }
    return this.#cell(timeout, callbacks, (run) => this.#evaluate(code, run, setup, isTypeScript));
  }

  pending() {
    return this.stopped?.pending() ?? [];
  }

  // Goes on with the cell that stopped for approval, on the gas that it had left.
  async resume(answers, timeout, callbacks) {
    const cell = this.stopped;
    if (!cell) throw new SandroomError("conflict", "No cell is waiting for approval.", "Use run().");
    return this.#cell(timeout, callbacks, (run) => {
      run.resumes = { cell, answers };
      return this.#evaluate("", run);
    });
  }

  async #cell(timeout, callbacks, evaluate) {
    const started = now();
    const meter = new Meter(this.quota.gas, started + timeout);
    const [stdout, stderr] = callbacks.map((onText) => new Capture(this.quota.output, onText));
    const run = new Run(this, meter, [stdout, stderr], this.#clock);
    let done = await evaluate(run);
    if (meter.raised) throw meter.raised[0];
    // An older guest reads its grants only as a cell starts.
    if (!meter.stop) this.#restored &&= Boolean(run.resumes);
    else if (meter.stop === "exit") done = { exitCode: run.exitCode };
    else if (meter.stop === "interrupt")
      done = failure("Interrupted", "The host interrupted the cell.", 130);
    else done = { exitCode: KILLED_EXIT_CODE };
    let stoppedBy = ["timeout", "memory", "gas"].includes(meter.stop) ? meter.stop : null;
    if (run.needsApproval && !meter.stop) {
      const gas = meter.used + (run.resumes?.cell.gas ?? 0);
      this.stopped = await StoppedCell.of([...run.calls.held.values()], run.calls.lastNumber, gas);
      [stoppedBy, done] = ["approval", { exitCode: WAITING_EXIT_CODE }];
    }
    return {
      ok: done.exitCode === 0,
      exitCode: done.exitCode,
      stdout: fromUtf8(stdout.kept),
      stderr: fromUtf8(stderr.kept),
      stdoutBytes: stdout.kept.slice(),
      stderrBytes: stderr.kept.slice(),
      truncated: stdout.truncated || stderr.truncated || Boolean(done.truncated),
      stoppedBy,
      seconds: now() - started,
      denials: [],
      value: done.value ?? null,
      valueOmitted: done.valueOmitted ?? null,
      text: done.text ?? null,
      outputs: [],
      error: done.error ?? null,
      stateLost: !this.#machine.usable,
      gasUsed: Math.min(meter.used, meter.gas),
      pending: this.pending(),
    };
  }

  // Runs one of the `calls` in the guest's files.js, on a new guest that no cell has tampered with.
  async #fileCall(name, [path, ...values], contents) {
    const machine = new Machine(await ownProgram());
    const meter = new Meter(Infinity, now() + FILE_CALL_TIMEOUT);
    const run = new Run(this, meter, [], new CoarseClock());
    run.fileContents = contents;
    const result = await run
      .execute(machine, ["file", name, [path, ...values]], FILE_CALL_PAGES)
      .catch(() => {
        throw fileError("E2BIG", path);
      });
    if (result.code || run.meter.stop)
      throw fileError(result.code ?? "ETIMEDOUT", result.path ?? path);
    return result.value;
  }

  async readFile(path) {
    const found = await this.#fileCall("stat", [path]);
    const contents = this.files.contents(found.path);
    if (!contents) throw fileError(found.type === "directory" ? "EISDIR" : "ENOENT", found.path);
    return contents.slice();
  }

  // The guest applies the rules to an empty write, and the store takes `data` in one step.
  async writeFile(path, data) {
    await this.#fileCall("write", [path, "", false], data);
  }

  async listFiles(path, recursive) {
    const listed = (await this.#fileCall("list", [path, recursive])).map(fileInfo);
    const key = (info) => info.name.replaceAll("/", "\0"); // a folder's files come right after it
    return listed.sort((a, b) => byCodePoint(key(a), key(b)));
  }

  state() {
    return { ...captureState(this.#liveMachine(), this.files.copy()), cell: this.stopped?.save() };
  }

  close() {
    this.#machine.close();
    this.#files = null;
  }
}

function fileInfo(entry) {
  const mode = entry.type === "file" ? 0o644 : 0o755;
  return { ...entry, modified: entry.modified / 1000, mode, uid: 1000, gid: 1000, target: null };
}
