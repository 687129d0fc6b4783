// The entry point for browsers, in a page or a worker.
import { SandroomError } from "./errors.js";
import { platform } from "./isolate/platform.js";

let code;

async function guestModule() {
  const url = new URL("../guest/isolate.wasm", import.meta.url);
  const response = await fetch(url);
  if (!response.ok) {
    throw new SandroomError(
      "wall_unavailable",
      `${url} answered with status ${response.status}.`,
      "Serve the package's guest/ folder beside its src/ folder.",
    );
  }
  code = new Uint8Array(await response.arrayBuffer());
  return WebAssembly.compile(code);
}

Object.assign(platform, { guestModule, guestCode: () => code });

export * from "./api.js";
