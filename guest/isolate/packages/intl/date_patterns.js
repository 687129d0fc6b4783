// Finds a locale's pattern, such as "d. MMM y", for a skeleton, such as "yMMMd". This is the matching
// of Unicode's TR 35, part 4, with the weights of ICU's DateTimePatternGenerator.
import { refuse } from "./locales.js";

// The letters of each field, in ICU's order.
const FIELDS = "G yY Q ML w W Ec D F d abB hHkK m s S vzO".split(" ");
const [MONTH, WEEKDAY, PERIOD, HOUR, MINUTE, SECOND, FRACTION] = [..."MEahmsS"].map(fieldOf);
const APPENDED_AS = { G: "Era", yY: "Year", Ec: "Day-Of-Week", vzO: "Timezone" };
// How far a letter is from the usual one of its field.
const UNUSUAL = { Y: 1, L: 1, c: 2, b: 1, B: 3, K: 1, H: 10, k: 11, v: 2, O: 1 };
const [EXTRA, MISSING] = [0x10000, 0x1000];

function fieldOf(letter) {
  return FIELDS.findIndex((letters) => letters.includes(letter));
}

// Splits a pattern into runs of one letter, quoted text and other text.
export const tokensOf = (pattern) => pattern.match(/([a-zA-Z])\1*|(?:'[^']*')+|[^a-zA-Z']+/g) ?? [];
export const isField = (token) => /^[a-zA-Z]/.test(token);
const isText = (token) => /^([GEabBvzO]|[MLQc]{3})/.test(token);

// Forms of a field that look alike have numbers that are close. Those of text are negative.
function formOf(token) {
  const distance = 0x10 * (UNUSUAL[token[0]] ?? 0);
  if (!isText(token)) return 0x100 + distance + token.length;
  return -({ 4: 0x104, 5: 0x101, 6: 0x102 }[token.length] ?? 0x103) - distance;
}

function parseSkeleton(text) {
  const tokens = FIELDS.map(() => "");
  for (const token of tokensOf(text).filter(isField)) tokens[fieldOf(token[0])] = token;
  if (tokens[HOUR]) tokens[PERIOD] = /[hK]/.test(tokens[HOUR]) ? tokens[PERIOD] || "a" : "";
  const bases = tokens.map((token) =>
    token.length > 3 || /^[MLQc]{3}/.test(token) ? token : token.slice(0, 1),
  );
  const forms = tokens.map((token) => (token ? formOf(token) : 0));
  return { tokens, forms, key: tokens.join(""), base: bases.join("") };
}

// All the patterns that a locale offers.
export function candidatesOf({ timeStyles, dateStyles, formats }) {
  const found = new Map();
  const bases = new Set();
  for (const pattern of [
    ..."GyQMwWEDFdaHmsSv",
    ...Object.values(timeStyles),
    ...Object.values(dateStyles),
  ]) {
    const skeleton = parseSkeleton(pattern);
    if (!bases.has(skeleton.base)) found.set(skeleton.key, { ...skeleton, pattern });
    bases.add(skeleton.base);
  }
  for (const [text, pattern] of Object.entries(formats)) {
    const skeleton = parseSkeleton(text);
    found.set(skeleton.key, { ...skeleton, pattern, hasOwnSkeleton: true });
  }
  return [...found.values()];
}

// `fields`, and the `missing` of the result, have a bit for each field.
function closest(candidates, wanted, fields) {
  let best = { distance: Infinity };
  for (const candidate of candidates) {
    let distance = 0;
    let missing = 0;
    for (let field = 0; field < FIELDS.length && distance <= best.distance; field++) {
      const form = fields & (1 << field) ? wanted.forms[field] : 0;
      const offered = candidate.forms[field];
      if (form === offered) continue;
      if (!offered) missing |= 1 << field;
      distance += !form ? EXTRA : !offered ? MISSING : Math.abs(form - offered);
    }
    if (distance < best.distance || (distance === best.distance && missing > best.missing)) {
      best = { candidate, distance, missing, tied: [] };
    } else if (distance === best.distance && missing === best.missing) {
      best.tied.push(candidate);
    }
  }
  return best;
}

// Gives the pattern's fields the widths that were asked for, unless the locale chose others.
function adjusted(candidate, wanted) {
  const adjust = (token) => {
    const field = isField(token) ? fieldOf(token[0]) : -1;
    const asked = wanted.tokens[field];
    if (!asked || field === MINUTE || field === SECOND) return token;
    let length = asked[0] === "E" ? Math.max(asked.length, 3) : asked.length;
    if (candidate.hasOwnSkeleton) {
      const offered = candidate.tokens[field];
      if (offered.length === length || isText(offered) !== isText(token)) length = token.length;
    }
    const keepsLetter = field === HOUR || field === MONTH || field === WEEKDAY || asked[0] === "y";
    return (keepsLetter ? token : asked)[0].repeat(length);
  };
  return tokensOf(candidate.pattern).map(adjust).join("");
}

const refuseFields = (wanted) => refuse(`this choice of a date's fields (${wanted.key})`);

// ICU breaks a tie by which parent locale a pattern came from, which the data does not say.
function patternOf({ candidate, tied }, wanted) {
  const pattern = adjusted(candidate, wanted);
  if (tied.some((other) => adjusted(other, wanted) !== pattern)) refuseFields(wanted);
  return pattern;
}

export const fill = (template, ...values) => template.replace(/\{(\d)\}/g, (_, at) => values[at]);

// Takes the closest pattern, and appends the fields that it lacks.
function assembled(data, wanted, fields) {
  if (!fields) return "";
  const first = closest(data.candidates, wanted, fields);
  let [pattern, missing] = [patternOf(first, wanted), first.missing];
  if (missing & (1 << FRACTION) && !(missing & (1 << SECOND)) && fields & (1 << SECOND)) {
    const addFraction = (token) =>
      token[0] === "s" ? token + data.decimal + wanted.tokens[FRACTION] : token;
    pattern = tokensOf(pattern).map(addFraction).join("");
    missing &= ~(1 << FRACTION);
  }
  if (!missing) return pattern;
  const next = closest(data.candidates, wanted, missing);
  const template = data.appended[APPENDED_AS[FIELDS[31 - Math.clz32(missing)]]];
  if (next.missing || !template || template.includes("{2}")) refuseFields(wanted);
  return fill(template, pattern, patternOf(next, wanted));
}

export function patternFor(data, skeleton) {
  const wanted = parseSkeleton(skeleton);
  const fields = wanted.forms.reduce((bits, form, field) => (form ? bits | (1 << field) : bits), 0);
  const best = closest(data.candidates, wanted, fields);
  const hasSameFields = best.candidate.forms.every((form, field) => !form === !wanted.forms[field]);
  if (hasSameFields) return patternOf(best, wanted);
  const dateFields = fields & ((1 << PERIOD) - 1);
  const date = assembled(data, wanted, dateFields);
  const time = assembled(data, wanted, fields & ~dateFields);
  if (!date || !time) return date || time;
  const longStyle = wanted.tokens[WEEKDAY] ? "full" : "long";
  const style = { 3: "medium", 4: longStyle }[wanted.tokens[MONTH].length] ?? "short";
  return fill(data.joined[style], time, date);
}
