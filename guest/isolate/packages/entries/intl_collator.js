// Intl.Collator, on CLDR's data. No package that we can pin has one.
import { CollationTable } from "../intl/collation_elements.js";
import { PLAIN } from "../intl/collation_weights.js";
import {
  asConstructor,
  cached,
  chooseLocale,
  MATCHERS,
  readOptions,
  refuse,
} from "../intl/locales.js";

const OPTIONS = {
  localeMatcher: MATCHERS,
  usage: ["sort"],
  collation: ["default"],
  sensitivity: ["base", "accent", "case", "variant"],
  ignorePunctuation: Boolean,
  numeric: Boolean,
  caseFirst: ["upper", "lower", "false"],
};
const tableFor = cached((locale) => new CollationTable(locale));

// Punctuation is dropped with its accents.
function withoutPunctuation(elements, { lastPunctuation }) {
  let isDropping = false;
  return elements.filter(([primary]) => {
    if (primary) isDropping = primary <= lastPunctuation;
    return !isDropping;
  });
}

// A run of digits becomes its length and then its digits, so that 10 comes after 9.
function withNumbers(elements, { zero }) {
  const result = [];
  for (let at = 0; at < elements.length;) {
    let end = at;
    while (elements[end]?.[4]) end++;
    if (end === at) {
      result.push(elements[at++]);
      continue;
    }
    while (at < end - 1 && elements[at][0] === zero) at++;
    if (end - at > 254) refuse("a number of more than 254 digits");
    result.push([zero - 0.5, ...PLAIN], [zero + end - at, 0, 0]);
    while (at < end) result.push([elements[at++][0], 0, 0]);
  }
  return result;
}

// The weights of each level that counts, with a 0 after each level.
function sortKey(text, table, { sensitivity, caseFirst, numeric, ignorePunctuation }) {
  let elements = table.elementsOf(text);
  if (numeric) elements = withNumbers(elements, table.tailoring);
  if (ignorePunctuation) elements = withoutPunctuation(elements, table.tailoring);
  const level = (weigh) => [...elements.map(weigh).filter(Boolean), 0];
  const byCase = (element) => (caseFirst === "upper" ? 3 - element[3] : 1 + element[3]);
  const key = level((element) => element[0]);
  if (sensitivity === "base") return key;
  if (sensitivity === "case") return key.concat(level((element) => element[0] && byCase(element)));
  const accents = level((element) => element[1]);
  if (table.tailoring.backwards) accents.push(accents.reverse().shift());
  if (sensitivity === "accent") return key.concat(accents);
  const variant = (element) =>
    element[2] && element[2] + (caseFirst === "false" ? 0 : 64 * byCase(element));
  return key.concat(accents, level(variant));
}

// The primary weight of an ASCII character, or 0 if an ASCII neighbour could change it.
function asciiWeights(table, { numeric, ignorePunctuation }) {
  return Array.from({ length: 128 }, (_, code) => {
    const char = String.fromCharCode(code);
    const [first] = table.entriesOf(char).filter(([rest]) => !(rest.charCodeAt(0) > 127));
    if (first[0] || first[1]?.length !== 1 || (numeric && /\d/.test(char))) return 0;
    return ignorePunctuation && !/[a-z\d]/i.test(char) ? 0 : first[1][0][0];
  });
}

const collatorFor = cached((locale, given) => {
  const table = tableFor(locale);
  const { sensitivity = "variant", ignorePunctuation = false, numeric = false } = given;
  const { caseFirst = table.tailoring.caseFirst } = given;
  const options = {
    usage: "sort",
    sensitivity,
    ignorePunctuation,
    collation: "default",
    numeric,
    caseFirst,
  };
  const weights = asciiWeights(table, options);
  const keys = new Map(); // a sort compares each text many times

  function keyOf(text) {
    if (text.length > 64) return sortKey(text, table, options);
    if (keys.size >= 1024) keys.clear();
    return keys.get(text) ?? keys.set(text, sortKey(text, table, options)).get(text);
  }

  function compare(first, second) {
    if (first === second) return 0;
    // Most pairs differ in an ASCII letter, after only ASCII.
    for (let at = 0; ; at++) {
      const left = weights[first.charCodeAt(at)];
      const right = weights[second.charCodeAt(at)];
      if (!left || !right) break;
      if (left === right) continue;
      if (first.charCodeAt(at + 1) > 127 || second.charCodeAt(at + 1) > 127) break;
      return left < right ? -1 : 1;
    }
    const [left, right] = [keyOf(first), keyOf(second)];
    for (let at = 0; at < left.length; at++) {
      if (left[at] !== right[at]) return left[at] < right[at] ? -1 : 1;
    }
    return 0;
  }
  return { compare, options };
});

export const Collator = asConstructor(
  "Collator",
  class {
    #tag;
    #collator;
    #compare;

    constructor(locales, options) {
      const { tag, locale } = chooseLocale(locales);
      this.#tag = /^(en-US|de-AT|fr-CA|zh)/.test(tag) ? tag : tag.split("-")[0]; // as ICU has them
      this.#collator = collatorFor(locale, readOptions(options, OPTIONS));
    }

    get compare() {
      return (this.#compare ??= (first, second) => this.#collator.compare(`${first}`, `${second}`));
    }

    resolvedOptions() {
      return { locale: this.#tag, ...this.#collator.options };
    }
  },
);

let usualCollator;

// For localeCompare, which a sort calls often.
export function compareText(first, second, locales, options) {
  const choose = () => collatorFor(chooseLocale(locales).locale, readOptions(options, OPTIONS));
  const isUsual = locales === undefined && options === undefined;
  return (isUsual ? (usualCollator ??= choose()) : choose()).compare(first, second);
}
