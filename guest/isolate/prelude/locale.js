// Intl, and the methods that take a locale. The work is done by the bundles of packages/intl, which
// give the answer that Node gives, or throw a RangeError.
const { load } = require("bundles");

const LANGUAGE_TAG = /^([a-z]{2})(-[a-z]{4})?(-[a-z]{2}|-\d{3})?$/i;
const WITH_OWN_CASE_RULES = ["az", "el", "hy", "lt", "tr"];
const { getTime } = Date.prototype;

Object.defineProperty(exports, "Intl", { get: () => load("intl").Intl });

const formatNumber = (valueOf) => (given, locales, options) => {
  const value = valueOf.call(given);
  return (
    require("locale_number").format(value, locales, options) ??
    new (load("intl_number").NumberFormat)(locales, options).format(value)
  );
};
exports.number = formatNumber(Number.prototype.valueOf);
exports.bigint = formatNumber(BigInt.prototype.valueOf);

for (const method of ["date", "time", "both"]) {
  exports[method] = (date, locales, options) =>
    load("intl_date").formatDate(method, getTime.call(date), locales, options);
}

const { concat } = String.prototype; // which refuses null, as localeCompare must
exports.compare = (text, other, locales, options) =>
  load("intl_collator").compareText(concat.call(text), `${other}`, locales, options);

// Only the first locale of a list counts.
const changeCase = (change) => (text, locales = []) => {
  const [tag = "en"] = Array.isArray(locales) ? locales : [locales];
  const isKnown = tag === "default" || LANGUAGE_TAG.test(tag);
  if (!isKnown || WITH_OWN_CASE_RULES.includes(tag.slice(0, 2).toLowerCase())) {
    throw new RangeError(`An isolate has no case rules for the locale ${tag}. Use a host function for it.`);
  }
  return change.call(text);
};
exports.upperCase = changeCase(String.prototype.toUpperCase);
exports.lowerCase = changeCase(String.prototype.toLowerCase);

exports.list = (items, locales, options) =>
  Array.from({ length: items.length }, (_, at) => items[at]?.toLocaleString(locales, options)).join();
