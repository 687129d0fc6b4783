// This package's guest module, compiled once.
import { SandroomError } from "../errors.js";
import { Program } from "./machine.js";
import { platform } from "./platform.js";

let program, loading;

async function load() {
  try {
    program = new Program(await platform.guestModule(), platform.guestCode);
    return program;
  } catch (error) {
    if (error instanceof SandroomError) throw error;
    throw new SandroomError(
      "wall_unavailable",
      `isolate.wasm cannot be loaded: ${error.message}`,
      "Keep the package's guest/ folder beside src/. A page's CSP must allow 'wasm-unsafe-eval'.",
    );
  }
}

// Every isolate has waited for `ownProgram`.
export const loadedProgram = () => program;

// A failure is not cached, so the next call tries again.
export async function ownProgram() {
  if (program) return program;
  loading ??= load().finally(() => (loading = null));
  return loading;
}
