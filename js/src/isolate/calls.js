// Makes one run's calls to host functions, and waits for those and for timers.
// A reply is ["value", data], ["error", message] or ["later", id].
import { byCodePoint, toHex } from "../bytes.js";
import { callWithKey } from "../call_key.js";
import { FunctionError } from "../errors.js";
import { hasSpace, HeldCall, randomBytes, TOO_DEEP, TOO_MANY } from "./approvals.js";
import { malformed, now } from "./machine.js";
import { notRepeated, onRetry, overdue, TOO_MANY_UNKNOWN } from "./retries.js";
import { encode } from "./values.js";

const MAX_PENDING = 1024;
const MAX_PENDING_BYTES = 32 << 20;
const LONGEST_SLEEP = 3600; // seconds; setTimeout takes no more than 24 days
// Even a guest that never has to wait lets the event loop turn after so many events or seconds.
const BUSY_EVENTS = 1000;
const BUSY_SECONDS = 0.02;

export const namesOf = (functions) => [...functions.keys()].sort(byCodePoint);

// The guest sees nothing of an exception but its type.
function explain(name, error) {
  if (error instanceof FunctionError) return error.message;
  return `${name} raised ${error instanceof Error ? error.constructor.name : "Error"} on the host.`;
}

function replyTo(name, outcome) {
  if ("error" in outcome) return ["error", explain(name, outcome.error)];
  try {
    return ["value", encode(outcome.value)];
  } catch {
    return ["error", `${name} returned something that is not plain data.`];
  }
}

export class Calls {
  lastNumber = 0;
  held = new Map(); // for approval
  #answered = []; // of those, as a cell is resumed
  #grants;
  #usage;
  #meter;
  #pending = new Map();
  #busy = { events: 0, since: now() };
  #resume;

  // `usage` outlasts the run. It has each function's count of `calls`, and the `unknown` ones.
  constructor(grants, usage, meter) {
    this.#grants = grants;
    this.#usage = usage;
    this.#meter = meter;
  }

  wake() {
    this.#resume?.();
  }

  #refusal(name, size) {
    const { functions } = this.#grants;
    if (!functions.has(name)) {
      return `'${name.slice(0, 100)}' was not granted. Granted: ${namesOf(functions).join(", ") || "none"}.`;
    }
    const { maxCalls } = functions.get(name);
    if (this.#usage.calls.get(name) >= maxCalls) {
      return `${name} has used its max_calls of ${maxCalls}.`;
    }
    for (const call of this.#pending.values()) size += call.request.length;
    if (this.#pending.size >= MAX_PENDING || size > MAX_PENDING_BYTES) {
      return "Too many host calls are waiting, or their arguments are too large.";
    }
  }

  // `request` is the guest's message, in the guest's own memory. What is kept of it is a copy.
  call(name, values, request) {
    const reason = this.#refusal(name, request.length);
    if (reason) return ["error", reason];
    const granted = this.#grants.functions.get(name);
    const id = ++this.lastNumber;
    const earlier = this.#usage.unknown.find(request);
    const retry = earlier && onRetry(earlier, granted);
    if (retry === "refuse") return ["error", notRepeated(name)];
    if (retry === "wait") {
      const call = { name, request, expiry: now() + granted.timeout, attempt: earlier };
      return this.#reply(id, call, granted.approval);
    }
    if (this.#usage.unknown.isFull(earlier)) return ["error", TOO_MANY_UNKNOWN];
    if (granted.approval) return this.#hold(id, name, request);
    return this.#run(id, name, values, request, earlier?.key);
  }

  #run(id, name, values, request, key) {
    const { call: hostFunction, timeout, approval } = this.#grants.functions.get(name);
    const { calls } = this.#usage;
    calls.set(name, (calls.get(name) ?? 0) + 1);
    const attempt = { key, runsOnce: approval, outcome: null, ended: Infinity, promise: null };
    const call = { name, request, expiry: now() + timeout, attempt };
    const settle = (outcome) => Object.assign(attempt, { outcome, ended: now() });
    try {
      const getKey = () => (attempt.key ??= toHex(randomBytes()));
      const value = callWithKey(getKey, hostFunction, values);
      if (typeof value?.then === "function") {
        attempt.promise = Promise.resolve(value).then(
          (value) => settle({ value }),
          (error) => settle({ error }),
        );
      } else settle({ value });
    } catch (error) {
      settle({ error });
    }
    return this.#reply(id, call, false);
  }

  #reply(id, call, asPromise) {
    if (!call.attempt.promise && !asPromise) return this.#finish(call);
    call.attempt.promise?.then(() => this.wake());
    this.#pending.set(id, { ...call, request: call.request.slice() });
    return ["later", id];
  }

  // Gives the guest's reply. A late call is given up, and kept for its retry.
  #finish({ name, request, expiry, attempt }) {
    if (attempt.ended < expiry) {
      this.#usage.unknown.remove(request);
      return replyTo(name, attempt.outcome);
    }
    attempt.runsOnce ||= expiry <= now();
    this.#usage.unknown.add(request.slice(), attempt);
    return ["error", overdue(name)];
  }

  #hold(id, name, request) {
    if (!hasSpace(this.held, request.length)) return ["error", TOO_MANY];
    try {
      this.held.set(id, new HeldCall(id, request.slice()));
    } catch {
      return ["error", `${name}: ${TOO_DEEP}`];
    }
    return ["later", id];
  }

  // Runs a stopped cell's approved calls to their end, before the guest hears of any.
  async takeUp(cell, errors) {
    this.lastNumber = cell.lastNumber;
    const replies = new Map();
    for (const call of cell.calls) {
      const { id, number, name, request } = call;
      const error = errors.has(id) && (errors.get(id) ?? this.#refusal(name, 0));
      if (!errors.has(id)) this.held.set(number, call);
      else if (error) replies.set(number, ["error", error]);
      else if (!this.#meter.check()) {
        replies.set(number, this.#run(number, name, call.values, request, id));
      }
    }
    for (const [number, reply] of replies) {
      const running = this.#pending.get(number);
      if (running) await this.#waitFor(() => running.attempt.outcome, running.expiry);
      this.#pending.delete(number);
      this.#answered.push([number, running ? this.#finish(running) : reply]);
    }
  }

  // Keeps the calls of a cell that ended without them, for their retry.
  abandon() {
    for (const call of this.#pending.values()) this.#finish(call);
    this.#pending.clear();
  }

  cancel(id) {
    this.#pending.delete(id);
  }

  // Resolves to true if the time ran out, and to false if `wake` was called.
  async #sleep(seconds) {
    let timer;
    const ranOut = await new Promise((resolve) => {
      this.#resume = () => resolve(false);
      timer = setTimeout(resolve, Math.ceil(seconds * 1000), true);
    });
    clearTimeout(timer);
    return ranOut;
  }

  async #waitFor(condition, until) {
    until = Math.min(until, this.#meter.deadline);
    if (++this.#busy.events > BUSY_EVENTS || now() - this.#busy.since > BUSY_SECONDS) {
      await new Promise((resolve) => setTimeout(resolve));
      this.#busy = { events: 0, since: now() };
    }
    while (!condition() && !this.#meter.check() && now() < until) {
      if (await this.#sleep(Math.min(until - now(), LONGEST_SLEEP))) {
        this.#busy = { events: 0, since: now() };
      }
    }
  }

  // Waits for a call or a timer. With a seed, calls come in order, and before any timer.
  // Null means that the cell stops for approval, without waiting for its timers.
  async nextEvent(delay) {
    if (this.#answered.length) return ["settle", ...this.#answered.shift(), 0];
    if (this.held.size && !this.#pending.size) return null;
    const started = now();
    const inOrder = this.#grants.seed !== null;
    const awaited = [...this.#pending].slice(0, inOrder ? 1 : undefined);
    if (delay === null && !awaited.length) throw malformed();
    const timed = delay !== null && !(inOrder && awaited.length);
    const expiry = Math.min(...awaited.map(([, call]) => call.expiry));
    const finished = (moment = now()) =>
      awaited.find(([, call]) => call.attempt.outcome || call.expiry <= moment);
    await this.#waitFor(finished, Math.min(timed ? started + delay / 1000 : Infinity, expiry));
    const [id, call] = finished() ?? [];
    if (!call) return ["wake"];
    this.#pending.delete(id);
    const waited = timed ? Math.min(Math.floor((now() - started) * 1000), delay) : 0;
    return ["settle", id, this.#finish(call), waited];
  }
}
