// What differs between hosts. The package's entry point for each fills it in.
import { SandroomError } from "../errors.js";

export const platform = {
  guestModule: undefined, // () => WebAssembly.Module, or a promise of it
  guestCode: undefined, // () => its bytes
  bundle: undefined, // (file name) => its bytes, at once
  readModules: undefined, // `read` of module_files.js, giving a promise
  spentCalls: undefined, // () => a promise of { spend, isSpent }, on a host that has files
  crypto: () => globalThis.crypto,
  compiles: true, // whether bytes can become a module
  clockStalls: false, // whether time stands still while code runs
};

export async function sha256(data) {
  const { subtle } = platform.crypto();
  if (!subtle) {
    throw new SandroomError(
      "unsupported",
      "Snapshots and approvals need crypto.subtle.",
      "Serve the page over HTTPS.",
    );
  }
  return new Uint8Array(await subtle.digest("SHA-256", data));
}
