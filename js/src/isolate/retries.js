// Keeps the retry of a host call whose outcome is unknown from running its function again.
// sandroom/api/retries.py does the same, in the same words.
import { now } from "./machine.js";

const RETRY_SECONDS = 600; // after this, the same arguments make a new call
const MAX_UNKNOWN = 10_000;
const MAX_AWAITED = 256; // of those, the ones that may hold a result, which can be large
const MAX_REQUEST_BYTES = 32 << 20;
const NO_RESULT = { error: null };

export const TOO_MANY_UNKNOWN =
  "Too many host calls have an unknown outcome, so no other is started. Each counts for ten " +
  "minutes, or until a retry gets its result.";
export const overdue = (name) =>
  `${name} did not return in time. Its outcome is unknown: it may still take effect.`;
export const notRepeated = (name) =>
  `${name} was not run again: the outcome of the same call is still unknown.`;

// Whether a call is still running, or has a result that a retry would get. A late failure settles
// nothing, since it is usually the function's own timeout.
const isAwaited = ({ outcome, runsOnce }) => !outcome || (runsOnce && !("error" in outcome));

// Whether a retry runs under the same key, gets the earlier call's result, or fails.
export function onRetry(attempt, granted) {
  if (granted.idempotent) return "run";
  if (isAwaited(attempt)) return "wait";
  return attempt.runsOnce ? "refuse" : "run";
}

const isSame = (a, b) => a.length === b.length && a.every((byte, index) => byte === b[index]);

// The calls that were started, and whose result the code did not get. None is forgotten early.
// The caller bounds them by starting no call while `isFull`.
export class UnknownCalls {
  #entries = []; // oldest first

  add(request, attempt) {
    this.remove(request);
    this.#entries.push({ request, attempt, expiry: now() + RETRY_SECONDS });
  }

  #expire() {
    while (this.#entries.length && this.#entries[0].expiry < now()) this.#entries.shift();
  }

  // First makes space, by dropping the results and errors that no retry would get. The retry of an
  // `earlier` call that is still awaited takes that one's place.
  isFull(earlier) {
    if (earlier && isAwaited(earlier)) return false;
    this.#expire();
    let [awaited, bytes] = [0, 0];
    for (const entry of this.#entries) {
      const { attempt, request } = entry;
      bytes += request.length;
      if (isAwaited(attempt)) awaited++;
      else if (attempt.outcome !== NO_RESULT) {
        entry.attempt = { key: attempt.key, runsOnce: attempt.runsOnce, outcome: NO_RESULT };
      }
    }
    return (
      awaited >= MAX_AWAITED || this.#entries.length >= MAX_UNKNOWN || bytes > MAX_REQUEST_BYTES
    );
  }

  find(request) {
    this.#expire();
    return this.#entries.find((entry) => isSame(entry.request, request))?.attempt;
  }

  remove(request) {
    this.#entries = this.#entries.filter((entry) => !isSame(entry.request, request));
  }
}
