// The Intl object. Each constructor is loaded on first use.
import { knownTags } from "../intl/locales.js";

const BUNDLES = {
  Collator: "intl_collator",
  DateTimeFormat: "intl_date",
  ListFormat: "intl_list",
  NumberFormat: "intl_number",
  PluralRules: "intl_number",
  RelativeTimeFormat: "intl_relative_time",
};

export const Intl = {};
const define = (name, value) =>
  Object.defineProperty(Intl, name, { value, writable: true, configurable: true })[name];

define(Symbol.toStringTag, "Intl");
define("getCanonicalLocales", knownTags);
for (const [name, bundle] of Object.entries(BUNDLES)) {
  const set = (value) => define(name, value);
  const get = () => set(require("prelude:bundles").load(bundle)[name]);
  Object.defineProperty(Intl, name, { get, set, configurable: true });
}

// FormatJS looks for its other parts in the global Intl. The build points it at this one instead.
export const formatjs = { getCanonicalLocales: (tags) => [tags ?? []].flat() };
