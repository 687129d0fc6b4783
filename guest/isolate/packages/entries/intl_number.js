// Intl.NumberFormat and Intl.PluralRules, from FormatJS. What it gets wrong is refused.
import { NumberFormat as Numbers } from "@formatjs/intl-numberformat";
import { PluralRules as Plurals } from "@formatjs/intl-pluralrules";
import { formatterMaker } from "../intl/formatjs.js";
import {
  asConstructor,
  chooseLocale,
  MATCHERS,
  pluralLocale,
  readOptions,
  refuse,
  WIDTHS,
} from "../intl/locales.js";

Object.assign(require("bundle:intl").formatjs, { NumberFormat: Numbers, PluralRules: Plurals });

// NaN would be null in a cache's key.
const count = (value) => (Number.isFinite(+value) ? +value : refuse(`${value} digits`));
const DIGIT_OPTIONS = {
  localeMatcher: MATCHERS,
  minimumIntegerDigits: count,
  minimumFractionDigits: count,
  maximumFractionDigits: count,
  minimumSignificantDigits: count,
  maximumSignificantDigits: count,
  roundingIncrement: count,
  roundingMode: String,
  roundingPriority: String,
  trailingZeroDisplay: String,
};
const NUMBER_OPTIONS = {
  ...DIGIT_OPTIONS,
  numberingSystem: ["latn"],
  style: String,
  currency: (code) => `${code}`.toUpperCase(),
  currencyDisplay: String,
  currencySign: String,
  unit: String,
  unitDisplay: WIDTHS,
  notation: String,
  compactDisplay: String,
  useGrouping: (value) => (typeof value === "string" ? value : Boolean(value)),
  signDisplay: String,
};
const PLURAL_OPTIONS = { ...DIGIT_OPTIONS, type: String, notation: ["standard"] };

const makePlurals = formatterMaker(Plurals, "plural", (locale) =>
  require("prelude:bundles").load(`intl.plural.${pluralLocale(locale)}`),
);
const makeNumbers = formatterMaker(Numbers, "number");

// Also for the other bundles, since FormatJS uses both classes by itself.
export function numberFormatter(locale, options) {
  makePlurals(locale, {});
  return makeNumbers(locale, options);
}

// In these, FormatJS gives some compact numbers the wrong word, or the wrong form of it.
const WRONG_COMPACT_WORDS = ["cs", "en-IN", "fr", "fr-CA", "it", "pl", "ro", "ru", "uk"];

function isNotationRight(locale, options) {
  const { notation = "standard", style } = options;
  const hasName = style === "unit" || (style === "currency" && options.currencyDisplay === "name");
  if (notation !== "compact") return notation === "standard" || !hasName;
  if (options.minimumIntegerDigits > 1 || style === "percent" || locale === "ar") return false;
  return !((hasName || options.compactDisplay === "long") && WRONG_COMPACT_WORDS.includes(locale));
}

function checkOptions(locale, options) {
  const { currencies, units } = Numbers.localeData[locale];
  const { style, currency, currencyDisplay, unit } = options;
  if (style === "unit" && (unit === "percent" || !units.simple[unit])) refuse(`the unit ${unit}`);
  if (!isNotationRight(locale, options))
    refuse(`${options.notation} notation in ${locale} with these options`);
  if (style !== "currency") return;
  if (!currencies[currency] || (locale === "en-AU" && currency === "UYU"))
    refuse(`the currency ${currency}`);
  if (["ar", "en-IN"].includes(locale) && options.currencySign === "accounting")
    refuse(`accounting in ${locale}`);
  if (currencyDisplay === "name" && (locale === "ro" || options.trailingZeroDisplay)) {
    refuse(`the name of a currency in ${locale} with these options`);
  }
}

// Refuses a number for which FormatJS may choose the wrong plural form.
export function checkPlural(locale, value) {
  const number = Number(value);
  if (!Number.isFinite(number)) return;
  if (Math.abs(number) >= 1e15 || (locale === "ar" && number % 1))
    refuse(`the plural of ${value} in ${locale}`);
}

export const NumberFormat = asConstructor(
  "NumberFormat",
  class {
    #tag;
    #locale;
    #options;
    #formatter;
    #format;

    constructor(locales, options) {
      const { tag, locale } = chooseLocale(locales);
      this.#tag = tag;
      this.#locale = locale;
      this.#options = readOptions(options, NUMBER_OPTIONS);
      this.#formatter = numberFormatter(locale, this.#options);
      checkOptions(locale, this.#options);
    }

    #checked(value) {
      const { style, notation, currencyDisplay } = this.#options;
      if (style === "unit" || notation === "compact" || currencyDisplay === "name")
        checkPlural(this.#locale, value);
      if (notation === "compact" && Number(value) && Math.abs(Number(value)) < 1e-6)
        refuse(`${value} in compact notation`);
      if (style === "currency" && !Number.isFinite(Number(value))) {
        const symbol = this.#formatter
          .formatToParts(value)
          .find((part) => part.type === "currency").value;
        if (/[^\p{S}]$/u.test(symbol)) refuse(`${value} with the currency ${symbol}`);
      }
      return value;
    }

    get format() {
      return (this.#format ??= (value) => this.#formatter.format(this.#checked(value)));
    }

    formatToParts(value) {
      if (["ar", "he"].includes(this.#locale)) refuse(`the parts of a number in ${this.#locale}`);
      return this.#formatter.formatToParts(this.#checked(value));
    }

    formatRange() {
      refuse("ranges of numbers");
    }

    formatRangeToParts() {
      refuse("ranges of numbers");
    }

    resolvedOptions() {
      return { ...this.#formatter.resolvedOptions(), locale: this.#tag };
    }
  },
);

export const PluralRules = asConstructor(
  "PluralRules",
  class {
    #locale;
    #rules;

    constructor(locales, options) {
      const { locale } = chooseLocale(locales);
      this.#locale = pluralLocale(locale);
      this.#rules = makePlurals(locale, readOptions(options, PLURAL_OPTIONS));
    }

    select(value) {
      checkPlural(this.#locale, value);
      return this.#rules.select(value);
    }

    selectRange() {
      refuse("ranges of numbers");
    }

    resolvedOptions() {
      return { ...this.#rules.resolvedOptions(), locale: this.#locale };
    }
  },
);
