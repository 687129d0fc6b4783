// Makes FormatJS's formatters, and gives each class a locale's data when it is first needed.
import { readData } from "./data.js";
import { cached } from "./locales.js";

export function formatterMaker(Class, kind, read = (locale) => readData(`${kind}.${locale}`)) {
  const added = new Set();
  return cached((locale, options) => {
    if (!added.has(locale)) Class.__addLocaleData({ locale, data: read(locale) });
    added.add(locale);
    return new Class(locale, { ...options, localeMatcher: "lookup" });
  });
}
