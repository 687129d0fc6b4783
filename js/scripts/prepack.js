// Brings in the guest that the Python build made, so that both packages ship the same bytes.
import { cpSync, existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

const here = (path) => new URL(`../${path}`, import.meta.url);
const built = (name) => here(`../src/sandroom/_guest/${name}`);

const COPIED = ["isolate.wasm", "bundles", "LICENSE.quickjs", "LICENSE.packages"];

function fail(message) {
  console.error(message);
  process.exit(1);
}

for (const name of [...COPIED, "released.txt"]) {
  if (!existsSync(built(name))) fail(`${name} is not built. Run scripts/setup in the checkout.`);
}
const lines = readFileSync(built("released.txt"), "utf8").split("\n");
const digests = lines.map((line) => line.replace(/#.*/, "").trim()).filter(Boolean);
for (const digest of digests) {
  if (!/^[0-9a-f]{64}$/.test(digest)) fail(`released.txt holds "${digest}", which is no SHA-256.`);
}

const writeModule = (name, value) =>
  writeFileSync(here(`guest/${name}`), `export default ${JSON.stringify(value, null, 2)};\n`);

rmSync(here("guest"), { recursive: true, force: true });
for (const name of COPIED) cpSync(built(name), here(`guest/${name}`), { recursive: true });
for (const name of ["LICENSE", "NOTICE"]) cpSync(here(`../${name}`), here(name));
writeModule("released.js", digests);

// workerd can read no file, so it imports the bundles.
const bundles = readdirSync(built("bundles")).sort();
const contents = bundles.map((name) => [name, readFileSync(built(`bundles/${name}`), "base64")]);
writeModule("bundle_names.js", bundles);
writeModule("bundle_contents.js", Object.fromEntries(contents));
