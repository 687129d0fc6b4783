// Writes the data of Intl: a small file for each locale, zone and block of characters.
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { collationFiles } from "./collation.js";
import { dateFiles } from "./dates.js";
import { numberFiles } from "./numbers.js";
import { zoneFiles } from "./zones.js";

// The folders whose licences cover the data.
export const DATA_PACKAGES = ["cldr-core", "moment-timezone"].map((name) => `node_modules/${name}`);

// For the bundles of FormatJS, which must not see or change the Intl of cells.
const OPTIONS = {
  define: { Intl: "formatjsIntl", "globalThis.Intl": "formatjsIntl" },
  inject: ["intl/formatjs_intl.js"],
  keepNames: false, // which costs a call for each closure that is made
};
export const FORMATJS_BUNDLES = {
  "intl_list.js": OPTIONS,
  "intl_number.js": OPTIONS,
  "intl_relative_time.js": OPTIONS,
};

export function writeIntlData(target) {
  for (const files of [numberFiles, dateFiles, zoneFiles, collationFiles]) {
    for (const [name, data] of files()) {
      writeFileSync(
        join(target, `intl.${name}`),
        typeof data === "string" ? data : JSON.stringify(data),
      );
    }
  }
}
