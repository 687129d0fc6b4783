// The key of the host call that is starting.
import { SandroomError } from "./errors.js";

let current = null; // gives the key, which is made only if it is asked for

export function callKey() {
  if (current) return current();
  throw new SandroomError(
    "conflict",
    "No host function is starting.",
    "Call callKey() in a host function, before its first await.",
  );
}

export function callWithKey(getKey, hostFunction, values) {
  const outer = current;
  current = getKey;
  try {
    return hostFunction(...values);
  } finally {
    current = outer;
  }
}
