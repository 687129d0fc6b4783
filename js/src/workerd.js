// The entry point for workerd, which compiles only what is imported and never shows its bytes.
import guest from "../guest/isolate.wasm";
import { platform } from "./isolate/platform.js";

Object.assign(platform, { guestModule: () => guest, compiles: false, clockStalls: true });

export * from "./api.js";
