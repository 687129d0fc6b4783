// Reads `modules` from the host's files, under Node.
import { readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { fileError, invalid } from "../errors.js";

const MAX_SIZE = 256 << 20;
const SOURCE = /.\.(js|mjs|cjs|json)$/;

// A link inside a folder is left out, so that it brings nothing along.
function* filesBelow(name, folder) {
  for (const entry of readdirSync(folder, { withFileTypes: true })) {
    const found = [`${name}/${entry.name}`, join(folder, entry.name)];
    if (entry.isDirectory()) yield* filesBelow(...found);
    else if (entry.isFile() && SOURCE.test(entry.name)) yield found;
  }
}

export function read(name, url) {
  const path = fileURLToPath(url);
  const sources = [];
  const decoder = new TextDecoder("utf-8", { fatal: true });
  let key;
  let file = path; // for the error
  let size = 0;
  const ending = path.endsWith(".json") && !name.endsWith(".json") ? ".json" : ""; // for the guest
  try {
    const files = statSync(path).isDirectory() ? filesBelow(name, path) : [[name + ending, path]];
    for ([key, file] of files) {
      size += statSync(file).size;
      if (size > MAX_SIZE) throw invalid("The modules are larger than 256 MiB.");
      const text = decoder.decode(readFileSync(file)).replace(/\r\n?/g, "\n"); // as Python does
      sources.push([key.replace(/^\.\//, ""), text]);
    }
  } catch (error) {
    if (error.syscall) throw fileError(error.code, error.path, "This is a path on the host.");
    throw error instanceof TypeError
      ? invalid(`${file} is not UTF-8.`, "Save it as UTF-8.")
      : error;
  }
  return sources;
}
