// Intl.ListFormat, from FormatJS.
import Lists from "@formatjs/intl-listformat";
import { formatterMaker } from "../intl/formatjs.js";
import { asConstructor, chooseLocale, MATCHERS, readOptions, WIDTHS } from "../intl/locales.js";

const OPTIONS = { localeMatcher: MATCHERS, type: String, style: WIDTHS };
const make = formatterMaker(Lists, "list");
// Spanish and Hebrew change their "and" or "or" before some items, which FormatJS does not do.
const CHANGES = [
  { language: "es", word: " y ", before: /^(i|hi(?![ae]))/i, becomes: " e " },
  { language: "es", word: " o ", before: /^(h?o|8|11( |$))/i, becomes: " u " },
  { language: "he", word: " ו", before: /^\P{Script=Hebrew}/u, becomes: " ו-" },
];

export const ListFormat = asConstructor(
  "ListFormat",
  class {
    #tag;
    #formatter;

    constructor(locales, options) {
      const { tag, locale } = chooseLocale(locales);
      this.#tag = tag;
      this.#formatter = make(locale, readOptions(options, OPTIONS));
    }

    format(list) {
      return this.formatToParts(list)
        .map((part) => part.value)
        .join("");
    }

    formatToParts(list) {
      const parts = this.#formatter.formatToParts(list);
      const [joint, last] = parts.slice(-2);
      for (const { language, word, before, becomes } of last ? CHANGES : []) {
        if (this.#tag.startsWith(language) && joint.value === word && before.test(last.value))
          joint.value = becomes;
      }
      return parts;
    }

    resolvedOptions() {
      return { ...this.#formatter.resolvedOptions(), locale: this.#tag };
    }
  },
);
