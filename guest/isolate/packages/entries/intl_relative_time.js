// Intl.RelativeTimeFormat, from FormatJS.
import RelativeTimes from "@formatjs/intl-relativetimeformat";
import { formatterMaker } from "../intl/formatjs.js";
import {
  asConstructor,
  chooseLocale,
  MATCHERS,
  readOptions,
  refuse,
  WIDTHS,
} from "../intl/locales.js";

const { checkPlural, numberFormatter } = require("bundle:intl_number");
const OPTIONS = {
  localeMatcher: MATCHERS,
  numberingSystem: ["latn"],
  style: WIDTHS,
  numeric: String,
};
const make = formatterMaker(RelativeTimes, "relative");

export const RelativeTimeFormat = asConstructor(
  "RelativeTimeFormat",
  class {
    #tag;
    #formatter;

    constructor(locales, options) {
      const { tag, locale } = chooseLocale(locales);
      numberFormatter(locale, {});
      this.#tag = tag;
      this.#formatter = make(locale, readOptions(options, OPTIONS));
    }

    #checked(value) {
      checkPlural(this.#tag, value);
      if (/\.\d{3}5$/.test(value)) refuse(`the rounding of ${value} in a relative time`);
      // ICU takes such a number for the whole one, and says "today".
      const isNearlyWhole =
        value % 1 && Math.abs(value) < 3 && Math.round(Math.abs(value) * 100) % 100 === 0;
      if (isNearlyWhole && this.#formatter.resolvedOptions().numeric === "auto")
        refuse(`${value} with numeric: auto`);
      return value;
    }

    format(value, unit) {
      return this.#formatter.format(this.#checked(value), unit);
    }

    formatToParts(value, unit) {
      if (/^(ar|he)/.test(this.#tag)) refuse(`the parts of a number in ${this.#tag}`);
      return this.#formatter.formatToParts(this.#checked(value), unit);
    }

    resolvedOptions() {
      return { ...this.#formatter.resolvedOptions(), locale: this.#tag };
    }
  },
);
