// Brings in the guest that the Python build made, so that both packages ship the same bytes.
import { copyFileSync, existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";

const here = (path) => new URL(`../${path}`, import.meta.url);
const built = (name) => here(`../src/sandroom/_guest/${name}`);

function fail(message) {
  console.error(message);
  process.exit(1);
}

for (const name of ["isolate.wasm", "LICENSE.quickjs", "released.txt"]) {
  if (!existsSync(built(name))) fail(`${name} is not built. Run scripts/setup in the checkout.`);
}
const lines = readFileSync(built("released.txt"), "utf8").split("\n");
const digests = lines.map((line) => line.replace(/#.*/, "").trim()).filter(Boolean);
for (const digest of digests) {
  if (!/^[0-9a-f]{64}$/.test(digest)) fail(`released.txt holds "${digest}", which is no SHA-256.`);
}

mkdirSync(here("guest"), { recursive: true });
for (const name of ["isolate.wasm", "LICENSE.quickjs"])
  copyFileSync(built(name), here(`guest/${name}`));
for (const name of ["LICENSE", "NOTICE"]) copyFileSync(here(`../${name}`), here(name));
writeFileSync(here("guest/released.js"), `export default ${JSON.stringify(digests, null, 2)};\n`);
