// The data of FormatJS's formatters. Each function here gives [file name, contents] pairs.
import { LOCALES, pluralLocale } from "../locales.js";
import { filtered, pick, readText, supplemental } from "./files.js";

// A locale's file is a script that hands its data to the class.
function dataOf(name, locale) {
  let data;
  const Intl = { [name]: { __addLocaleData: (added) => (data = added.data) } };
  new Function("Intl", readText(`@formatjs/intl-${name.toLowerCase()}/locale-data/${locale}.js`))(
    Intl,
  );
  return data;
}

// Those that a country uses, or gave up in this century.
const uses = Object.values(supplemental("currencyData").region).flat().flatMap(Object.entries);
const CURRENCIES = new Set(uses.filter(([, use]) => !(use._to < "2000")).map(([code]) => code));

function numberData(locale) {
  const data = dataOf("NumberFormat", locale);
  for (const [key, systems] of Object.entries(data.numbers)) {
    if (systems.latn) data.numbers[key] = pick(systems, ["latn"]);
  }
  data.nu = data.numbers.nu = ["latn"];
  return { ...data, currencies: filtered(data.currencies, (code) => CURRENCIES.has(code)) };
}

// As in CLDR, a plural form that is missing is the "other" one. FormatJS would fail on it.
function relativeTimeData(locale) {
  const data = dataOf("RelativeTimeFormat", locale);
  const { cardinal } = dataOf("PluralRules", pluralLocale(locale)).categories;
  for (const forms of Object.values(data).flatMap(({ future, past }) =>
    future ? [future, past] : [],
  )) {
    for (const category of cardinal) forms[category] ??= forms.other;
  }
  return { ...data, nu: ["latn"] };
}

export function* numberFiles() {
  for (const locale in LOCALES) {
    yield [`number.${locale}.json`, numberData(locale)];
    yield [`relative.${locale}.json`, relativeTimeData(locale)];
    yield [`list.${locale}.json`, dataOf("ListFormat", locale)];
    const { categories, fn } = dataOf("PluralRules", pluralLocale(locale));
    const source = `module.exports = { categories: ${JSON.stringify(categories)}, fn: ${fn} };`;
    yield [`plural.${pluralLocale(locale)}.js`, source];
  }
}
