// Turns text into collation elements, as the Unicode Collation Algorithm (TR 10) does.
// An element is [primary, secondary, tertiary, case]: the weights of its letter, its accent and its
// variant, and 0 for lower case, 1 for mixed or 2 for upper.
import { FIRST_HAN, PLAIN } from "./collation_weights.js";
import { readData } from "./data.js";
import { cached, refuse } from "./locales.js";

// Whether normalisation would put the second mark before the first, so that they do not interact.
const commute = (first, second) =>
  first !== second && (second + first).normalize("NFD") === first + second;
const isMark = (char) => /\p{M}/u.test(char);
const readBlock = cached((number) => readData(`collation.block.${number}`) ?? {});

// An entry is [rest, elements, prefix]: it applies if `rest` follows its character, and `prefix`
// comes before it. The longest are first.
export class CollationTable {
  #locale;
  #entries = new Map();
  #han;

  constructor(locale) {
    this.#locale = locale;
    this.tailoring = readData(`collation.${locale}`);
  }

  #hanEntries(char) {
    this.#han ??= this.tailoring.han.map((order) => readData(`collation.han.${order}`)).join("");
    const index = this.#han.indexOf(char);
    return index < 0 ? [] : [["", [[FIRST_HAN + index, ...PLAIN]]]];
  }

  // Moves the scripts that the locale puts first to just before Latin.
  #reordered([primary, ...rest]) {
    const { scripts, firstLetter } = this.tailoring;
    const at = scripts.findIndex(([low, high]) => low <= primary && primary < high);
    if (at < 0) return [primary, ...rest];
    const [low, high] = scripts[at];
    return [firstLetter - 0.75 + (at + (primary - low) / (high - low)) / 32, ...rest];
  }

  entriesOf(char) {
    if (!this.#entries.has(char)) {
      const own = this.tailoring.entries[char] ?? [];
      const root = readBlock(char.codePointAt(0) >> 8)[char] ?? this.#hanEntries(char);
      const size = ([rest, , prefix = ""]) => 100 * prefix.length + rest.length;
      const entries = [...own, ...root].sort((a, b) => size(b) - size(a));
      const reorder = ([rest, elements, prefix]) => [
        rest,
        elements?.map((element) => this.#reordered(element)),
        prefix,
      ];
      this.#entries.set(char, entries.map(reorder));
    }
    return this.#entries.get(char);
  }

  // Finds the entry for the character at `at`, and blanks the following ones that it covers.
  #match(chars, text, at) {
    const entries = this.entriesOf(chars[at]);
    const follows = (rest) =>
      !rest ||
      chars
        .slice(at + 1, at + 8)
        .join("")
        .startsWith(rest);
    const precedes = (prefix) =>
      !prefix ||
      text
        .slice(Math.max(at - 4, 0), at)
        .join("")
        .endsWith(prefix);
    let entry = entries.find(([rest, , prefix]) => follows(rest) && precedes(prefix));
    if (!entry || entries.length === 1) return entry;
    let end = at + 1;
    for (let left = entry[0].length; left > 0; chars[end++] = "") left -= chars[end].length;
    // A mark can join its letter across other marks.
    for (let next = end + 1; next < chars.length && isMark(text[next - 1]); next++) {
      const longer = entries.find(([rest, , prefix]) => rest === entry[0] + chars[next] && !prefix);
      if (longer && chars[next] && commute(text[next - 1], chars[next]))
        [entry, chars[next]] = [longer, ""];
    }
    return entry;
  }

  // The elements of a decimal digit have a fifth item, which is true.
  elementsOf(string) {
    const text = [...string.normalize("NFD")];
    const [chars, elements] = [[...text], []];
    for (let at = 0; at < chars.length; at++) {
      if (!chars[at]) continue;
      const found = this.#match(chars, text, at)?.[1];
      if (!found)
        refuse(`the place of ${JSON.stringify(chars[at])} in the alphabet of ${this.#locale}`);
      for (const element of found) {
        const digit = element[0] - this.tailoring.zero;
        elements.push(
          digit >= 0 && digit <= 9 && /\p{Nd}/u.test(chars[at]) ? [...element, true] : element,
        );
      }
    }
    return elements;
  }
}
