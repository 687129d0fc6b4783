// Turns the option `modules` into pairs of a name and a source.
import { entriesOf, show } from "../checks.js";
import { invalid } from "../errors.js";

// `readUrls` is `read` of module_files.js, where there are files.
export async function readModules(modules, readUrls) {
  const [sources, urls] = [new Map(), []];
  for (const [given, source] of entriesOf("modules", modules)) {
    const name = given.replace(/^\.\//, "");
    if (typeof source === "string") {
      sources.set(name, source.replace(/^\ufeff/, ""));
    } else if (readUrls && source instanceof URL && source.protocol === "file:") {
      urls.push([name, source]);
    } else {
      throw invalid(
        `The module ${show(name)} is not source.`,
        "Pass a string, or under Node a file: URL.",
      );
    }
  }
  return [...(urls.length ? await readUrls(urls, sources.keys()) : []), ...sources];
}
