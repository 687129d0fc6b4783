// Makes one run's calls to host functions, and waits for those and for timers.
// A reply is ["value", data], ["error", message] or ["later", id].
import { byCodePoint } from "../bytes.js";
import { FunctionError } from "../errors.js";
import { malformed, now } from "./machine.js";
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

function replyTo({ name, outcome }) {
  if (!outcome) return ["error", `${name} did not return in time.`];
  if ("error" in outcome) return ["error", explain(name, outcome.error)];
  try {
    return ["value", encode(outcome.value)];
  } catch {
    return ["error", `${name} returned something that is not plain data.`];
  }
}

export class Calls {
  #grants;
  #usage;
  #meter;
  #lastId = 0;
  #pending = new Map();
  #busy = { events: 0, since: now() };
  #resume;

  // `usage` counts the calls of each function, and outlasts the run.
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
    if (this.#usage.get(name) >= maxCalls) return `${name} has used its max_calls of ${maxCalls}.`;
    for (const call of this.#pending.values()) size += call.size;
    if (this.#pending.size >= MAX_PENDING || size > MAX_PENDING_BYTES) {
      return "Too many host calls are waiting, or their arguments are too large.";
    }
  }

  call(name, values, size) {
    const reason = this.#refusal(name, size);
    if (reason) return ["error", reason];
    this.#usage.set(name, (this.#usage.get(name) ?? 0) + 1);
    const { call: hostFunction, timeout } = this.#grants.functions.get(name);
    const id = ++this.#lastId;
    const call = { name, size, expiry: now() + timeout, outcome: null };
    const settle = (outcome) => {
      if (now() < call.expiry) call.outcome = outcome;
      this.wake();
    };
    try {
      const value = hostFunction(...values);
      if (typeof value?.then === "function") {
        Promise.resolve(value).then(
          (value) => settle({ value }),
          (error) => settle({ error }),
        );
        this.#pending.set(id, call);
        return ["later", id];
      }
      settle({ value });
    } catch (error) {
      settle({ error });
    }
    return replyTo(call);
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
  async nextEvent(delay) {
    const started = now();
    const inOrder = this.#grants.seed !== null;
    const awaited = [...this.#pending].slice(0, inOrder ? 1 : undefined);
    if (delay === null && !awaited.length) throw malformed();
    const timed = delay !== null && !(inOrder && awaited.length);
    const expiry = Math.min(...awaited.map(([, call]) => call.expiry));
    const finished = (moment = now()) =>
      awaited.find(([, call]) => call.outcome || call.expiry <= moment);
    await this.#waitFor(finished, Math.min(timed ? started + delay / 1000 : Infinity, expiry));
    const [id, call] = finished() ?? [];
    if (!call) return ["wake"];
    this.#pending.delete(id);
    const waited = timed ? Math.min(Math.floor((now() - started) * 1000), delay) : 0;
    return ["settle", id, replyTo(call), waited];
  }
}
