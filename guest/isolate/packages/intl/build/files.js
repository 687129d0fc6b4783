// Reads the pinned packages' data.
import { readFileSync } from "node:fs";

export const readText = (path) => readFileSync(`node_modules/${path}`, "utf8");
export const readJson = (path) => JSON.parse(readText(`${path}.json`));
export const supplemental = (name) => readJson(`cldr-core/supplemental/${name}`).supplemental[name];
export const pick = (object, keys) => Object.fromEntries(keys.map((key) => [key, object[key]]));
export const filtered = (object, keeps) => pick(object, Object.keys(object).filter(keeps));
