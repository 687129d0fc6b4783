// A cell that has stopped for approval. sandroom/walls/isolate/approvals.py does the same.
// The guest has only a promise for each call. The host holds the request, and runs exactly that.
import { concat, fromBase64, toBase64, toHex, toUtf8 } from "../bytes.js";
import { isRecord, show } from "../checks.js";
import { invalid, SandroomError } from "../errors.js";
import { platform, sha256 } from "./platform.js";
import { fits, loads } from "./values.js";

const MAX_HELD = 256;
const MAX_HELD_BYTES = 1 << 20;
const APPROVABLE_SECONDS = 365 * 86400; // of a saved call, so that the record that it ran can go
const MAX_DEPTH = 24;
const MAX_REASON = 1000;
const RAN_ELSEWHERE = " Another copy of this isolate had it approved, so it may have run.";
export const TOO_MANY = "Too many calls are waiting for approval, or their arguments exceed 1 MiB.";
export const TOO_DEEP = "the arguments are nested too deeply to be shown for approval.";

export const randomBytes = () => platform.crypto().getRandomValues(new Uint8Array(16));

// A host with no files remembers spent calls only while this module stays loaded.
const spentIds = new Set();
const spentInMemory = {
  spend: (id) => !spentIds.has(id) && Boolean(spentIds.add(id)),
  isSpent: (id) => spentIds.has(id),
};

// Turns an argument into JSON data. What JSON has no form for becomes text.
function asJson(value, depth = 0) {
  if (depth > MAX_DEPTH) throw new RangeError(TOO_DEEP);
  const inner = (item) => asJson(item, depth + 1);
  if (value instanceof Uint8Array) return toBase64(value);
  if (value instanceof Date) return value.toJSON();
  if (typeof value === "bigint") return `${value}`;
  if (typeof value === "number" && !Number.isFinite(value)) return `${value}`;
  if (typeof value !== "object" || value === null) return value;
  if (!isRecord(value)) return Array.from(value, inner);
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, inner(item)]));
}

// A function's parameters have no names here, so they go by position. A lone object is itself.
function showArguments(values) {
  const shown = asJson(values);
  const [first] = shown;
  const isLone = shown.length === 1 && isRecord(first) && Object.keys(first).length;
  return isLone && !Object.hasOwn(first, "0") ? first : { ...shown };
}

export class HeldCall {
  id = null; // covers the request and the time, so that an answer fits no altered snapshot
  isCopied = false; // a snapshot or a fork has it too

  // Throws if the request is no call, or cannot be shown.
  constructor(number, request, nonce = randomBytes(), time = Date.now() / 1000) {
    const [kind, name, values] = loads(request);
    if (kind !== "call" || !fits([name, values], "sa")) throw new TypeError("it is not a call");
    showArguments(values);
    Object.assign(this, { number, request, nonce, time, name });
  }

  // New objects each time, so that nobody who saw them can change what runs.
  get values() {
    return loads(this.request)[2];
  }
}

export function hasSpace(held, size) {
  for (const call of held.values()) size += call.request.length;
  return held.size < MAX_HELD && size <= MAX_HELD_BYTES;
}

// Validates the options of `resume`. Gives true for each approved id, and a reason for each other.
export function readAnswers(approve = [], deny = []) {
  const isText = (value) => typeof value === "string";
  const denials = Array.isArray(deny) ? deny.map((id) => [id, ""]) : isRecord(deny) && Object.entries(deny);
  if (!Array.isArray(approve) || !approve.every(isText)) throw invalid("approve takes an array of ids.");
  if (!denials || !denials.every((pair) => pair.every(isText))) {
    throw invalid("deny takes an array of ids, or an object with the reason for each.");
  }
  for (const [id, reason] of denials) {
    if (approve.includes(id)) throw invalid(`Call ${show(id)} is both approved and denied.`, "Choose one.");
    if (reason.length > MAX_REASON) throw invalid("A reason takes at most 1,000 characters.");
  }
  return new Map([...approve.map((id) => [id, true]), ...denials]);
}

// Validates the `cell` of a snapshot's index.
export function isSavedCell({ calls, last_number: last, gas }) {
  const isCall = ({ number, nonce, request, time }) =>
    fits([number, nonce, request], "iss") && fromBase64(nonce).length === 16 && time >= 0 && time <= 1e12;
  if (!fits([calls, last, gas], "aii") || gas < 0 || !calls.length || !calls.every(isCall)) return false;
  const held = new Map();
  for (const { number, request } of calls) {
    const call = new HeldCall(number, fromBase64(request));
    if (held.has(number) || number < 0 || number > last || !hasSpace(held, call.request.length)) return false;
    held.set(number, call);
  }
  return new Set(calls.map((call) => toHex(fromBase64(call.nonce)))).size === calls.length;
}

// What the host needs to go on with a cell. `gas` is what it has used so far.
export class StoppedCell {
  static async of(calls, lastNumber, gas) {
    for (const call of calls) {
      call.id ??= toHex(await sha256(concat([call.nonce, toUtf8(`${Math.floor(call.time)} `), call.request]))).slice(0, 32);
    }
    return Object.assign(new StoppedCell(), { calls, lastNumber, gas });
  }

  static restored({ calls, last_number: lastNumber, gas }) {
    const held = calls.map(({ number, nonce, request, time }) =>
      Object.assign(new HeldCall(number, fromBase64(request), fromBase64(nonce), time), { isCopied: true }),
    );
    return StoppedCell.of(held, lastNumber, gas);
  }

  save() {
    const calls = this.calls.map((call) => {
      call.isCopied = true;
      const { number, nonce, request, time } = call;
      return { number, nonce: toBase64(nonce), request: toBase64(request), time };
    });
    return { calls, last_number: this.lastNumber, gas: this.gas };
  }

  pending() {
    return this.calls.map(({ id, name, values, time }) => ({
      id,
      name,
      arguments: showArguments(values),
      created: time,
      room: "",
    }));
  }

  // Gives null for each call that may run, and the code's error for each that was denied.
  // If this throws, nothing has run and the cell still waits.
  async accept(answers, functions) {
    for (const id of answers.keys()) {
      if (this.calls.some((call) => call.id === id)) continue;
      const hint = "It was answered, or its code has ended. pending() lists those that wait.";
      throw new SandroomError("not_found", `No call '${id.slice(0, 78)}' is waiting for approval.`, hint);
    }
    const answered = this.calls.filter((call) => answers.has(call.id));
    const approved = answered.filter((call) => answers.get(call.id) === true);
    for (const { name } of approved) {
      if (functions.has(name)) continue;
      const message = `'${name.slice(0, 98)}' was approved, but is not granted.`;
      throw new SandroomError("not_found", message, "Pass it in functions.");
    }
    for (const { id, name, isCopied, time } of approved) {
      if (!isCopied || Date.now() / 1000 - time <= APPROVABLE_SECONDS) continue;
      const message = `Call ${id} to ${name} was saved, and is now over a year old.`;
      throw new SandroomError("conflict", message, "A copy of this cell may have run it. Deny it, and run the code again.");
    }
    const spent = (await platform.spentCalls?.()) ?? spentInMemory;
    for (const call of approved) {
      if (call.isCopied && !(await spent.spend(call.id))) {
        throw new SandroomError(
          "conflict",
          `Call ${call.id} to ${call.name} was already approved in a copy of this cell.`,
          "It may have run. Go on with that copy, or deny the call in this one.",
        );
      }
      call.isCopied = false;
    }
    const errors = new Map();
    for (const { id, name, isCopied } of answered) {
      const reason = answers.get(id);
      const note = isCopied && (await spent.isSpent(id)) ? RAN_ELSEWHERE : "";
      errors.set(id, reason === true ? null : `${name} was denied${reason ? `: ${reason}` : "."}${note}`);
    }
    return errors;
  }
}
