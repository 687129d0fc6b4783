// localeCompare in en-US, for ASCII and for Latin letters with accents. As in the Unicode Collation
// Algorithm, letters are compared first, then their accents, and then their case.
const { readOptions, refuse } = require("locale");

const ORDER = "\t\n\v\f\r _-–—,;:!¡?¿.'\"()[]{}§@*/\\&#%`^°©®+<=>|~$£¥€0123456789abcdefghijklmnopqrstuvwxyz";
const ACCENTS = "\u0301\u0300\u0306\u0302\u030c\u030a\u0308\u030b\u0303\u0307\u0338\u0327\u0328\u0304\u0335\u0309\u031b\u0323\u0326";
// Letters that sort as others with an accent, though Unicode does not decompose them.
const STROKED = { ø: "o\u0338", Ø: "O\u0338", ł: "l\u0335", Ł: "L\u0335", đ: "d\u0335", Đ: "D\u0335" };
const OPTIONS = {
  usage: ["sort"],
  numeric: [true, false],
  sensitivity: ["base", "accent", "case", "variant"],
};
const ranks = { __proto__: null };
for (let at = 0; at < ORDER.length; at++) ranks[ORDER[at]] = ranks[ORDER[at].toUpperCase()] = at + 1;

// A list for each level. They end at a character that is unknown, which may then not matter.
function weightsOf(text, isNumeric) {
  const weights = { letters: [], accents: [], cases: [], unknown: undefined };
  const decomposed = text.replace(/[øØłŁđĐ]/g, (letter) => STROKED[letter]).normalize("NFD");
  for (const part of decomposed.match(isNumeric ? /\p{Nd}+|[^]/gu : /[^]/gu) ?? []) {
    if (ACCENTS.includes(part) && weights.letters.length) {
      weights.accents.push(ACCENTS.indexOf(part) + 1);
      continue;
    }
    if (isNumeric && /^\d+$/.test(part)) {
      const digits = part.replace(/^0+(?=.)/, "");
      if (digits.length > 254) return { ...weights, unknown: part };
      weights.letters.push(ranks[0], digits.length, ...Array.from(digits, Number));
    } else if (part in ranks) {
      weights.letters.push(ranks[part]);
    } else {
      return { ...weights, unknown: part };
    }
    weights.accents.push(0);
    weights.cases.push(part === part.toLowerCase() ? 0 : 1);
  }
  return weights;
}

// Zero if one list is the start of the other.
function firstDifference(left, right) {
  for (let at = 0; at < left.length && at < right.length; at++) {
    if (left[at] !== right[at]) return left[at] < right[at] ? -1 : 1;
  }
  return 0;
}

const compareLists = (left, right) => firstDifference(left, right) || Math.sign(left.length - right.length);

function compareInFull(first, second, { numeric, sensitivity = "variant" }) {
  const [left, right] = [weightsOf(first, numeric), weightsOf(second, numeric)];
  const difference = firstDifference(left.letters, right.letters);
  if (difference) return difference;
  for (const [one, other] of [[left, right], [right, left]]) {
    if (one.unknown && one.letters.length <= other.letters.length) {
      refuse(`the place of ${JSON.stringify(one.unknown.slice(0, 20))} in the alphabet`);
    }
  }
  const heeds = (level) => sensitivity === "variant" || sensitivity === level;
  return (
    compareLists(left.letters, right.letters) ||
    (heeds("accent") ? compareLists(left.accents, right.accents) : 0) ||
    (heeds("case") ? compareLists(left.cases, right.cases) : 0)
  );
}

exports.compare = (text, other, locales, given) => {
  const first = String.prototype.concat.call(text); // which refuses null, as localeCompare must
  const second = `${other}`;
  const options = readOptions(locales, given, OPTIONS);
  if (first === second) return 0;
  // A sort calls this often, and most pairs differ in a plain letter.
  for (let at = 0; !options.numeric && ranks[first[at]] && ranks[second[at]]; at++) {
    if (ranks[first[at]] !== ranks[second[at]]) return ranks[first[at]] < ranks[second[at]] ? -1 : 1;
  }
  return compareInFull(first, second, options);
};
