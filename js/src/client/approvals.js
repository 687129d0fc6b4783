// Lets a caller who waits for a command answer the calls that need approval meanwhile.
import { fromUtf8 } from "../bytes.js";
import { show } from "../checks.js";
import { invalid } from "../errors.js";
import { parseExactly } from "./json.js";

async function answer(room, onApproval, call) {
  const verdict = await onApproval(call);
  if (verdict === undefined || verdict === null) return;
  if (typeof verdict !== "boolean" && typeof verdict !== "string") {
    const hint = "Return true, false, a reason to deny, or nothing to leave the call to others.";
    throw invalid(`onApproval returned ${show(verdict)}.`, hint);
  }
  try {
    await (verdict === true ? room.approve(call.id) : room.deny(call.id, verdict || ""));
  } catch (error) {
    // Its code has ended, or another caller was quicker.
    if (error.code !== "not_found" && error.code !== "conflict") throw error;
  }
}

// Gives the listener for the "approval" stream, and a signal that aborts if an answer fails.
export function answering(room, onApproval, signal) {
  const failure = new AbortController();
  const onCall = (bytes) =>
    answer(room, onApproval, parseExactly(fromUtf8(bytes))).catch((error) => failure.abort(error));
  return { onCall, signal: signal ? AbortSignal.any([signal, failure.signal]) : failure.signal };
}
