// Applies a locale's collation rules, such as "&N<ñ<<<Ñ" (Unicode's TR 35, part 5). A new weight is a
// fraction between its neighbours. Text whose rule is not understood gets no elements, and is refused.
import { PLAIN } from "../collation_weights.js";

const LEVELS = { "<": 0, "<<": 1, "<<<": 2 }; // "=" and "<<<<" make no difference that Intl can see

// Quoted ASCII waits in a private plane while a rule is split, so that it is not taken for syntax.
const QUOTED = 0xf0000;
const shifted = (by) => (char) => String.fromCodePoint(char.codePointAt(0) + by);
export const quote = (text) => text.replace(/[\0-\x7f]/g, shifted(QUOTED));
const literal = (text) =>
  text.replace(/[\u{f0000}-\u{f007f}]/gu, shifted(-QUOTED)).normalize("NFD");

export class Tailoring {
  entries = new Map(); // from text, or "prefix|text", to its elements or null
  #used = new Map(); // the new weights, by level and the weights above that level
  #rootElements;

  constructor(rootElements) {
    this.#rootElements = rootElements;
  }

  #elementsOf(text) {
    if (!text) return [];
    const chars = [...text];
    for (let length = chars.length; length > 0; length--) {
      const start = chars.slice(0, length).join("");
      const found = this.entries.has(start) ? this.entries.get(start) : this.#rootElements(start);
      if (found === undefined) continue;
      const rest = this.#elementsOf(chars.slice(length).join(""));
      return found && rest && [...found, ...rest];
    }
    return null;
  }

  // Gives elements that sort just after, or just before, the given ones at this level.
  #beside(elements, level, direction) {
    const at = elements.findLastIndex((element) => element.slice(0, level + 1).some(Boolean));
    if (at < 0) return null;
    const above = elements[at].slice(0, level);
    const weight = elements[at][level];
    const used = this.#used.get(`${above}`) ?? [];
    const whole = direction > 0 ? Math.floor(weight) + 0.5 : Math.ceil(weight) - 0.25;
    const beyond = [whole, whole + direction / 2, ...used].filter(
      (other) => (other - weight) * direction > 0,
    );
    const next = direction > 0 ? Math.min(...beyond) : Math.max(...beyond);
    // A chain of rules goes upwards, so most of the gap is left above.
    const added = Math.min(weight, next) + Math.abs(next - weight) / 16;
    this.#used.set(`${above}`, [...used, added]);
    return [...elements.slice(0, at), [...above, added, ...PLAIN.slice(level)]];
  }

  // As in ICU, an element has the case of the characters that it stands for.
  #withCases(elements, text) {
    const cases = [...text]
      .flatMap((char) => this.#rootElements(char) ?? [])
      .filter(([primary]) => primary)
      .map((element) => element[3]);
    const last = elements.findLastIndex(([primary]) => primary);
    return elements.map((element, at) => {
      const covered = element[0] ? cases.splice(0, at === last ? Infinity : 1) : [];
      return element.with(3, new Set(covered).size > 1 ? 1 : (covered[0] ?? 0));
    });
  }

  // `chain` is what follows one "&".
  apply(chain) {
    const [reset, ...steps] = chain.split(/(<+\*?|=\*?)/);
    const before = /^\[before\d\]/.exec(reset)?.[0] ?? "";
    const anchor = reset.slice(before.length);
    let elements = anchor.startsWith("[") ? null : this.#elementsOf(literal(anchor));
    let direction = before ? -1 : 1;
    for (let at = 0; at < steps.length; at += 2) {
      const level = LEVELS[steps[at].replace("*", "")];
      for (const item of steps[at].endsWith("*") ? [...steps[at + 1]] : [steps[at + 1]]) {
        const [key, extension = ""] = item.split("/").map(literal);
        if (elements && level !== undefined) elements = this.#beside(elements, level, direction);
        direction = 1;
        const added = this.#elementsOf(extension);
        this.entries.set(
          key,
          elements && added && [...this.#withCases(elements, key.replace(/^.+\|/u, "")), ...added],
        );
      }
    }
  }
}
