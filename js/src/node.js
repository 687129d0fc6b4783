// The entry point for Node.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { platform } from "./isolate/platform.js";

const GUEST = new URL("../guest/isolate.wasm", import.meta.url);

Object.assign(platform, {
  guestModule: () => WebAssembly.compile(readFileSync(GUEST)),
  guestCode: () => readFileSync(GUEST),
  bundle: (name) => readFileSync(new URL(`../guest/bundles/${name}`, import.meta.url)),
  readModules: async (...given) => (await import("./isolate/module_files.js")).read(...given),
  spentCalls: () => import("./isolate/spent_files.js"),
  crypto: () => globalThis.crypto ?? createRequire(import.meta.url)("node:crypto").webcrypto,
});

export * from "./api.js";
