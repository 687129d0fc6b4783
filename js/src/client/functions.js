// The host functions that this program has granted to rooms.
import { callWithKey } from "../call_key.js";
import { entriesOf, isRecord, show } from "../checks.js";
import { FunctionError, invalid } from "../errors.js";
import { untagFields } from "../tagged.js";
import { writeFrame } from "./wire.js";

export class Functions {
  #granted = new Map();
  #lastKey = 0;

  // Registers each function under a new key, which is also pushed onto `keys`. Returns the grants
  // with those keys in place of the functions, for the server to call them by.
  grant(functions, keys) {
    const named = entriesOf("functions", functions).map(([name, given]) => {
      const { function: call, ...options } = isRecord(given) ? given : { function: given };
      if (typeof call !== "function") throw invalid(`${name} takes a function, not ${show(call)}.`);
      const key = `${++this.#lastKey}`;
      keys.push(key);
      this.#granted.set(key, { name, call });
      return [name, { ...options, function: key, wants_key: true }];
    });
    return Object.fromEntries(named);
  }

  release(keys) {
    for (const key of keys) this.#granted.delete(key);
  }

  releaseAll() {
    this.#granted.clear();
  }

  // Calls a function for the server, and returns the reply's frame. The room sees only the type of
  // an exception, since its message may hold secrets.
  async answer({ id, params }) {
    const { function: key, key: callKey, args, kwargs } = untagFields(params);
    const failure = (text) =>
      writeFrame({ id, error: { code: -32000, message: text.slice(0, 1e4) } });
    if (!this.#granted.has(key)) return failure("The function is no longer granted.");
    const { name, call } = this.#granted.get(key);
    let result;
    try {
      const values = Object.keys(kwargs).length ? [...args, kwargs] : args;
      result = await callWithKey(() => callKey, call, values);
    } catch (error) {
      if (error instanceof FunctionError) return failure(error.message);
      const kind = error instanceof Error ? error.constructor.name : "Error";
      return failure(`${name} raised ${kind} on the host.`);
    }
    try {
      return writeFrame({ id, result: result ?? null }, { allowBytes: false });
    } catch (error) {
      const what = error?.code === "too_large" ? "too much" : "something that is not plain data";
      return failure(`${name} returned ${what}.`);
    }
  }
}
