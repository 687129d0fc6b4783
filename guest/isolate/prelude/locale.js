// What the methods that take a locale have in common. An isolate carries no ICU, so they know a
// part of en-US and throw for the rest: an answer is the one that Node gives, or there is none.
const LANGUAGE_TAG = /^([a-z]{2})(-[a-z]{4})?(-[a-z]{2}|-\d{3})?$/i;
const WITH_OWN_CASE_RULES = ["az", "el", "hy", "lt", "tr"];

const refuse = (exports.refuse = (what) => {
  throw new RangeError(`An isolate has no locale data for ${what}. Use a host function for it.`);
});

// The later locales of a list matter only where the first is unknown.
function firstOf(locales) {
  const tags = locales === undefined ? [] : Array.isArray(locales) ? locales : [locales];
  for (const tag of tags) {
    if (typeof tag !== "string" || !LANGUAGE_TAG.test(tag)) refuse(`the locale ${String(tag)}`);
  }
  return tags[0] ?? "en-US";
}

// Gives the options that are set. `known` lists the values of each that the caller can honour.
exports.readOptions = (locales, options, known) => {
  const read = { __proto__: null };
  if (locales !== undefined && !/^en(-US)?$/i.test(firstOf(locales))) {
    refuse(`the locale ${firstOf(locales)}, only for en-US`);
  }
  if (options === null) throw new TypeError("The options cannot be null");
  if (typeof options !== "object") return read;
  for (const name of new Set([...Object.keys(known), ...namesIn(options)])) {
    const value = options[name];
    if (value === undefined) continue;
    if (!Object.hasOwn(known, name) || !known[name].includes(value)) {
      refuse(`the option ${name}: ${String(value)}`);
    }
    read[name] = value;
  }
  return read;
};

// An option counts even if it is inherited, or is the getter of a class.
function namesIn(options) {
  if (options === null || options === Object.prototype) return [];
  const own = Object.getOwnPropertyNames(options).filter((name) => name !== "constructor");
  return [...own, ...namesIn(Object.getPrototypeOf(options))];
}

const changeCase = (change) => (text, locales) => {
  const tag = firstOf(locales);
  if (WITH_OWN_CASE_RULES.includes(tag.slice(0, 2).toLowerCase())) refuse(`the locale ${tag}`);
  return change.call(text);
};
exports.upperCase = changeCase(String.prototype.toUpperCase);
exports.lowerCase = changeCase(String.prototype.toLowerCase);

exports.list = (items, locales, options) =>
  Array.from({ length: items.length }, (_, at) => items[at]?.toLocaleString(locales, options)).join();
