// For each line on stdin, runs `true` through sandbox-runtime's library and prints the seconds.
import { exec } from "node:child_process";
import { createInterface } from "node:readline";
import { promisify } from "node:util";

const { SandboxManager } = await import(process.argv[2]);
await SandboxManager.initialize({
  network: { allowedDomains: [], deniedDomains: [] },
  filesystem: { denyRead: [], allowWrite: ["."], denyWrite: [] },
});
for await (const _ of createInterface({ input: process.stdin })) {
  const started = performance.now();
  await promisify(exec)(await SandboxManager.wrapWithSandbox("true"));
  console.log((performance.now() - started) / 1000);
}
await SandboxManager.reset();
