// The entry point for workerd, which compiles only what is imported and never shows its bytes.
import bundles from "../guest/bundle_contents.js";
import guest from "../guest/isolate.wasm";
import { fromBase64 } from "./bytes.js";
import { platform } from "./isolate/platform.js";

Object.assign(platform, {
  guestModule: () => guest,
  bundle: (name) => fromBase64(bundles[name]),
  compiles: false,
  clockStalls: true,
});

export * from "./api.js";
