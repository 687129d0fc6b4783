// Makes a bundle of each file in entries/, and gathers the licences of the packages in them.
// Usage: node bundle.mjs TARGET, in a copy of this folder where `npm ci` has run.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { build } from "esbuild";
import { DATA_PACKAGES, FORMATJS_BUNDLES, writeIntlData } from "./intl/build/index.js";
import sucrase from "./sucrase_plugin.mjs";

const [target] = process.argv.slice(2);
const BUILT_IN = /^(assert|buffer|events|process|stream|string_decoder|util)\/?$/;
const used = new Set(DATA_PACKAGES); // the folders of the packages that are shipped

// Packages share the isolate's built-in modules, so that there is only one Buffer.
const shareBuiltIns = {
  name: "share built-ins",
  setup(bundler) {
    bundler.onResolve({ filter: BUILT_IN }, ({ path, importer }) => {
      if (!/node_modules/.test(importer.slice(process.cwd().length))) return undefined;
      return { path: `node:${path.replace("/", "")}`, external: true };
    });
  },
};

async function bundle(name, options = {}) {
  const { metafile } = await build({
    entryPoints: [`entries/${name}.js`],
    outfile: join(target, `${name}.js`),
    bundle: true,
    format: "cjs",
    platform: "browser",
    external: ["bundle:*", "node:*", "prelude:*"], // prelude/bundles.js loads these
    define: { "process.env.NODE_DEBUG": "false" },
    plugins: [shareBuiltIns],
    minify: true,
    keepNames: true,
    legalComments: "none",
    metafile: true,
    ...options,
  });
  for (const file of Object.keys(metafile.inputs)) {
    const folder = /^node_modules\/(.*\/node_modules\/)?(@[^/]+\/)?[^/]+/.exec(file);
    if (folder) used.add(folder[0]);
  }
}

function licence(folder) {
  const { name, version, license } = JSON.parse(readFileSync(join(folder, "package.json")));
  const files = readdirSync(folder).filter((file) => /^(licen[cs]e|notice)/i.test(file));
  if (!files.length) throw new Error(`${name} has no licence file.`);
  const texts = files.sort().map((file) => readFileSync(join(folder, file), "utf8").trim());
  return [`==== ${name} ${version} (${license ?? "see below"})`, ...texts, ""].join("\n\n");
}

// Keeping names costs a call for each closure that is made.
const OPTIONS = { ...FORMATJS_BUNDLES, "typescript.js": { plugins: [sucrase], keepNames: false } };
for (const file of readdirSync("entries")) await bundle(basename(file, ".js"), OPTIONS[file]);
writeIntlData(target);

writeFileSync(join(target, "LICENSE.packages"), [...used].sort().map(licence).join(""));
