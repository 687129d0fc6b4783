// Keeps the retry of a host call whose outcome is unknown from running its function again.
// sandroom/api/retries.py does the same, in the same words.
import { now } from "./machine.js";

const RETRY_SECONDS = 600; // after this, the same arguments make a new call
const REMEMBERED = 256;
const REMEMBERED_BYTES = 32 << 20;

export const overdue = (name) =>
  `${name} did not return in time. Its outcome is unknown: it may still take effect.`;
export const notRepeated = (name) =>
  `${name} was not run again: the outcome of the same call is still unknown.`;

// Whether a retry runs under the same key, gets the earlier call's result, or fails. A late
// failure settles nothing, since it is usually the function's own timeout.
export function onRetry({ outcome, runsOnce }, granted) {
  if (granted.idempotent || (outcome && !runsOnce)) return "run";
  return outcome && "error" in outcome ? "refuse" : "wait";
}

const isSame = (a, b) => a.length === b.length && a.every((byte, index) => byte === b[index]);

// The calls that were started, and whose result the code did not get.
export class UnknownCalls {
  #entries = []; // oldest first

  add(request, attempt) {
    this.remove(request);
    this.#entries.push({ request, attempt, expiry: now() + RETRY_SECONDS });
    const size = () => this.#entries.reduce((sum, entry) => sum + entry.request.length, 0);
    while (this.#entries.length > REMEMBERED || size() > REMEMBERED_BYTES) this.#entries.shift();
  }

  find(request) {
    while (this.#entries.length && this.#entries[0].expiry < now()) this.#entries.shift();
    return this.#entries.find((entry) => isSame(entry.request, request))?.attempt;
  }

  remove(request) {
    this.#entries = this.#entries.filter((entry) => !isSame(entry.request, request));
  }
}
