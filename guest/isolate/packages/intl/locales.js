// The locales that an isolate knows, and the reading of a call's locales and options.
// The rule for all of Intl: an answer is the one that Node gives, or there is a RangeError.

// Each has its own data. A bare language stands for the region beside it, but for Arabic, whose
// digits differ by region.
// prettier-ignore
export const LOCALES = {
  ar: "EG", cs: "CZ", da: "DK", de: "DE", "de-AT": "AT", "de-CH": "CH", el: "GR", en: "US",
  "en-AU": "AU", "en-CA": "CA", "en-GB": "GB", "en-IE": "IE", "en-IN": "IN", "en-NZ": "NZ",
  "en-SG": "SG", "en-ZA": "ZA", es: "ES", "es-AR": "AR", "es-MX": "MX", "es-US": "US", fi: "FI",
  fr: "FR", "fr-CA": "CA", he: "IL", hi: "IN", hu: "HU", id: "ID", it: "IT", ja: "JP", ko: "KR",
  nb: "NO", nl: "NL", pl: "PL", pt: "BR", "pt-PT": "PT", ro: "RO", ru: "RU", sv: "SE", tr: "TR",
  uk: "UA", vi: "VN", zh: "CN", "zh-Hant": "TW",
};

// From a tag in lower case to the tag as it is written, and the locale that has its data.
const TAGS = new Map();
const addTag = (tag, locale) => TAGS.set(tag.toLowerCase(), { tag, locale });
for (const [locale, region] of Object.entries(LOCALES)) {
  addTag(locale, locale);
  if (!locale.endsWith(region) && locale !== "ar") addTag(`${locale}-${region}`, locale);
}
addTag("zh-Hans", "zh");
addTag("zh-Hans-CN", "zh");
addTag("zh-TW", "zh-Hant");

export function refuse(what) {
  throw new RangeError(`An isolate has no locale data for ${what}. Use a host function for it.`);
}

function listOf(locales) {
  if (locales === undefined) return [];
  if (locales === null) throw new TypeError("The locales cannot be null");
  return typeof locales === "string" ? [locales] : Array.from(locales);
}

const find = (tag) =>
  (typeof tag === "string" && TAGS.get(tag.toLowerCase())) || refuse(`the locale ${String(tag)}`);

export const knownTags = (locales) => [...new Set(listOf(locales).map((tag) => find(tag).tag))];

// Node would know the first of a list, so a later one cannot stand in for it.
// Programs write "default" for the default locale, which works since no language has that name.
export const chooseLocale = (locales) =>
  find(listOf(locales).find((tag) => tag !== "default") ?? "en-US");

// Gives the options that are set. `known` has, for each, its values or a function that converts it.
export function readOptions(given, known) {
  if (given === null) throw new TypeError("The options cannot be null");
  const options = { __proto__: null };
  if (given === undefined) return options;
  for (const name in known) {
    const value = given[name];
    if (value === undefined) continue;
    const allowed = known[name];
    options[name] = typeof allowed === "function" ? allowed(value) : `${value}`;
    if (Array.isArray(allowed) && !allowed.includes(options[name])) {
      refuse(`the option ${name}: ${options[name]}`);
    }
  }
  return options;
}

export const MATCHERS = ["lookup", "best fit"];
export const WIDTHS = ["long", "short", "narrow"];

// Remembers the latest results, since a method such as toLocaleString is called in loops.
export function cached(make) {
  const made = new Map();
  return (...values) => {
    const key = JSON.stringify(values);
    if (!made.has(key)) {
      if (made.size >= 64) made.clear();
      made.set(key, make(...values));
    }
    return made.get(key);
  };
}

// Completes a class as a constructor of Intl. The three oldest can also be called without `new`.
export function asConstructor(name, Class) {
  Object.defineProperty(Class.prototype, Symbol.toStringTag, { value: `Intl.${name}` });
  Object.defineProperty(Class, "name", { value: name });
  Object.defineProperty(Class, "supportedLocalesOf", { value: knownTags });
  if (!["Collator", "DateTimeFormat", "NumberFormat"].includes(name)) return Class;
  const callable = new Proxy(Class, { apply: (_, __, values) => new Class(...values) });
  Object.defineProperty(Class.prototype, "constructor", { value: callable });
  return callable;
}

// Plural rules belong to a language, but for Portugal's.
export const pluralLocale = (locale) => (locale === "pt-PT" ? locale : locale.split("-")[0]);
