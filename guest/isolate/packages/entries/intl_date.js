// Intl.DateTimeFormat for the Gregorian calendar, on CLDR's data. FormatJS has one too, but it chose
// another pattern than Node for one in six of the usual options.
import { readData } from "../intl/data.js";
import { candidatesOf, fill, isField, patternFor, tokensOf } from "../intl/date_patterns.js";
import {
  asConstructor,
  cached,
  chooseLocale,
  MATCHERS,
  readOptions,
  refuse,
} from "../intl/locales.js";
import { findZone, offsetAt, zoneName } from "../intl/time_zones.js";

const STYLES = ["full", "long", "medium", "short"];
const HOUR_LETTERS = { h11: "K", h12: "h", h23: "H", h24: "k" };
const digits = (letter) => ({ numeric: letter, "2-digit": letter.repeat(2) });
const words = (letter) => ({
  short: letter.repeat(3),
  long: letter.repeat(4),
  narrow: letter.repeat(5),
});
// The letters of a skeleton for each option. "j" stands for the hour's letter.
const SKELETONS = {
  weekday: { ...words("E"), short: "E" },
  era: words("G"),
  year: digits("y"),
  month: { ...digits("M"), ...words("M") },
  day: digits("d"),
  hour: digits("j"),
  minute: digits("m"),
  second: digits("s"),
  fractionalSecondDigits: { 1: "S", 2: "SS", 3: "SSS" },
  timeZoneName: { short: "z", long: "zzzz", shortOffset: "O", longOffset: "OOOO" },
};
const OPTIONS = {
  localeMatcher: MATCHERS,
  formatMatcher: ["basic", "best fit"],
  calendar: ["gregory"],
  numberingSystem: ["latn"],
  dayPeriod: [],
  hour12: Boolean,
  hourCycle: Object.keys(HOUR_LETTERS),
  timeZone: String,
  dateStyle: STYLES,
  timeStyle: STYLES,
};
for (const name in SKELETONS) OPTIONS[name] = Object.keys(SKELETONS[name]);
// prettier-ignore
const PART_TYPES = {
  G: "era", y: "year", M: "month", L: "month", d: "day", E: "weekday", c: "weekday", a: "dayPeriod",
  h: "hour", H: "hour", k: "hour", K: "hour", m: "minute", s: "second", S: "fractionalSecond",
  z: "timeZoneName", O: "timeZoneName",
};
const DATE = { year: "numeric", month: "numeric", day: "numeric" };
const TIME = { hour: "numeric", minute: "numeric", second: "numeric" };

const readLocale = cached((locale) => {
  const data = readData(`date.${locale}`);
  return { ...data, candidates: candidatesOf(data) };
});

// `method` is "date", "time" or "both" for the methods of Date, and "format" for Intl's class.
function withDefaults(options, method) {
  const hasDate = options.weekday || options.year || options.month || options.day;
  const hasTime =
    options.hour || options.minute || options.second || options.fractionalSecondDigits;
  if ((method !== "time" && hasDate) || (method !== "date" && hasTime)) return options;
  const showsTime = method === "time" || method === "both";
  return { ...options, ...(method !== "time" && DATE), ...(showsTime && TIME) };
}

function styledPattern(data, options, method, hourLetter) {
  const { dateStyle, timeStyle } = options;
  const isMisplaced = (method === "date" && timeStyle) || (method === "time" && dateStyle);
  if (isMisplaced || Object.keys(SKELETONS).some((name) => options[name])) {
    throw new TypeError("dateStyle and timeStyle do not go with this method or these options");
  }
  const [date, time] = [data.dateStyles[dateStyle], data.timeStyles[timeStyle]];
  const pattern = date && time ? fill(data.joined[dateStyle], time, date) : (date ?? time);
  const fields = tokensOf(pattern).filter(isField).join("");
  if (!time || fields.includes(hourLetter)) return pattern;
  return patternFor(data, fields.replace(/[abB]/g, "").replace(/[hHkK]/g, hourLetter));
}

const planFor = cached((locale, options, method) => {
  const data = readLocale(locale);
  const forced = { true: "h12", false: "h23" }[options.hour12];
  const hourCycle = forced ?? options.hourCycle ?? data.hourCycle;
  const hourLetter = HOUR_LETTERS[hourCycle];
  let pattern;
  if (options.dateStyle || options.timeStyle) {
    pattern = styledPattern(data, options, method, hourLetter);
  } else {
    const wanted = withDefaults(options, method);
    const skeleton = Object.keys(SKELETONS)
      .map((name) => SKELETONS[name][wanted[name]])
      .join("");
    pattern = patternFor(data, skeleton.replaceAll("j", hourLetter));
  }
  const parts = tokensOf(pattern).map((token) => {
    if (!isField(token)) return { type: "literal", token: token.replace(/'('?)/g, "$1") };
    const type = PART_TYPES[token[0]] ?? refuse(`the pattern "${pattern}" of ${locale}`);
    return { type, token: type === "hour" ? hourLetter.repeat(token.length) : token };
  });
  return { locale, data, options, hourCycle, parts, zone: findZone(options.timeZone ?? "UTC") };
});

// `local` is a date whose UTC fields are those of the zone.
function fieldText(plan, token, local, time) {
  const padded = (number) => `${number}`.padStart(token.length, "0");
  const named = (names, index) => plan.data.names[names][Math.max(token.length - 3, 0)][index];
  const [year, hour] = [local.getUTCFullYear(), local.getUTCHours()];
  const yearOfEra = year > 0 ? year : 1 - year;
  // prettier-ignore
  switch (token[0]) {
    case "G": return named("G", year > 0 ? 1 : 0);
    case "y": return padded(token.length === 2 ? yearOfEra % 100 : yearOfEra);
    case "M":
    case "L": return token.length < 3 ? padded(local.getUTCMonth() + 1) : named(token[0], local.getUTCMonth());
    case "d": return padded(local.getUTCDate());
    case "E":
    case "c": return named(token[0], local.getUTCDay());
    case "a": return named("a", hour < 12 ? 0 : 1);
    case "h": return padded(hour % 12 || 12);
    case "H": return padded(hour);
    case "k": return padded(hour || 24);
    case "K": return padded(hour % 12);
    case "m": return padded(local.getUTCMinutes());
    case "s": return padded(local.getUTCSeconds());
    case "S": return `${1000 + local.getUTCMilliseconds()}`.slice(1, 1 + token.length);
    default: return zoneName(plan.locale, plan.zone, time, token);
  }
}

function toParts(plan, date) {
  const time = new Date(date === undefined ? Date.now() : +date).getTime();
  const local = new Date(time + 1000 * offsetAt(plan.zone, time));
  if (Number.isNaN(local.getTime())) throw new RangeError("Invalid time value");
  const parts = [];
  for (const { type, token } of plan.parts) {
    if (type !== "literal") parts.push({ type, value: fieldText(plan, token, local, time) });
    else if (parts.at(-1)?.type === type) parts.at(-1).value += token;
    else parts.push({ type, value: token });
  }
  return parts;
}

// V8 puts a plain space for CLDR's narrow one, which broke programs that read the text.
const toText = (plan, date) =>
  toParts(plan, date)
    .map((part) => part.value)
    .join("")
    .replaceAll("\u202f", " ");

// The options that the pattern really honours.
function shownFields({ parts, options: { dateStyle, timeStyle } }) {
  if (dateStyle || timeStyle)
    return { ...(dateStyle && { dateStyle }), ...(timeStyle && { timeStyle }) };
  const shown = {};
  for (const [name, skeletons] of Object.entries(SKELETONS)) {
    const token = parts.find(({ type }) => type === name.replace("Digits", ""))?.token;
    if (!token) continue;
    const usual = token
      .replace(/[hHkK]/g, "j")
      .replace(/L/g, "M")
      .replace(/c/g, "E");
    const value = Object.keys(skeletons).find((key) => skeletons[key] === usual) ?? "short";
    shown[name] = token[0] === "S" ? token.length : value;
  }
  return shown;
}

export const DateTimeFormat = asConstructor(
  "DateTimeFormat",
  class {
    #tag;
    #plan;
    #format;

    constructor(locales, options) {
      const { tag, locale } = chooseLocale(locales);
      this.#tag = tag;
      this.#plan = planFor(locale, readOptions(options, OPTIONS), "format");
    }

    get format() {
      return (this.#format ??= (date) => toText(this.#plan, date));
    }

    formatToParts(date) {
      return toParts(this.#plan, date);
    }

    formatRange() {
      refuse("ranges of dates");
    }

    formatRangeToParts() {
      refuse("ranges of dates");
    }

    resolvedOptions() {
      const { parts, hourCycle, zone } = this.#plan;
      const hasHour = parts.some((part) => part.type === "hour");
      return {
        locale: this.#tag,
        calendar: "gregory",
        numberingSystem: "latn",
        timeZone: zone.id,
        ...(hasHour && { hourCycle, hour12: hourCycle === "h11" || hourCycle === "h12" }),
        ...shownFields(this.#plan),
      };
    }
  },
);

// For toLocaleString and its kin.
export function formatDate(method, time, locales, options) {
  if (Number.isNaN(time)) return "Invalid Date";
  return toText(planFor(chooseLocale(locales).locale, readOptions(options, OPTIONS), method), time);
}
