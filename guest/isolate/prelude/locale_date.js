// toLocaleString, toLocaleDateString and toLocaleTimeString of dates, in en-US and UTC.
const { readOptions, refuse } = require("locale");

const MONTHS =
  "January February March April May June July August September October November December".split(" ");
const WEEKDAYS = "Sunday Monday Tuesday Wednesday Thursday Friday Saturday".split(" ");
const DIGITS = ["numeric", "2-digit"];
const DATE_STYLES = {
  full: { weekday: "long", year: "numeric", month: "long", day: "numeric" },
  long: { year: "numeric", month: "long", day: "numeric" },
  medium: { year: "numeric", month: "short", day: "numeric" },
  short: { year: "2-digit", month: "numeric", day: "numeric" },
};
const TIME_STYLES = {
  medium: { hour: "numeric", minute: "2-digit", second: "2-digit" },
  short: { hour: "numeric", minute: "2-digit" },
};
const USUAL_DATE = { year: "numeric", month: "numeric", day: "numeric" };
const OPTIONS = {
  timeZone: ["UTC", "utc", "Etc/UTC", "GMT"],
  dateStyle: Object.keys(DATE_STYLES),
  timeStyle: Object.keys(TIME_STYLES),
  weekday: ["long", "short"],
  year: DIGITS,
  month: [...DIGITS, "long", "short"],
  day: DIGITS,
  hour: DIGITS,
  minute: DIGITS,
  second: DIGITS,
  hour12: [true, false],
};

const hasDate = (fields) => Boolean(fields.weekday || fields.year || fields.month || fields.day);
const hasTime = (fields) => Boolean(fields.hour || fields.minute || fields.second);
const joined = (separator, ...parts) => parts.filter(Boolean).join(separator);
const digits = (number, style) => style && (style === "numeric" ? `${number}` : `0${number}`.slice(-2));
const word = (name, style) => style && (style === "long" ? name : name.slice(0, 3));

function datePart(date, fields) {
  if (fields.year && fields.day && !fields.month) refuse("a year and a day with no month");
  if (fields.weekday && !(fields.month && fields.day) && (fields.year || fields.month || fields.day)) {
    refuse("a weekday with only a part of a date");
  }
  const weekday = word(WEEKDAYS[date.getUTCDay()], fields.weekday);
  const year = digits(date.getUTCFullYear(), fields.year);
  const day = digits(date.getUTCDate(), fields.day);
  if (DIGITS.includes(fields.month)) {
    return joined(", ", weekday, joined("/", digits(date.getUTCMonth() + 1, fields.month), day, year));
  }
  const month = word(MONTHS[date.getUTCMonth()], fields.month);
  return joined(", ", weekday, joined(day ? ", " : " ", joined(" ", month, day), year));
}

function timePart(date, fields) {
  if (!fields.hour || (fields.second && !fields.minute)) refuse("this choice of a time's fields");
  const hour = date.getUTCHours();
  const minute = fields.minute && digits(date.getUTCMinutes(), "2-digit");
  const second = fields.second && digits(date.getUTCSeconds(), "2-digit");
  if (fields.hour12 !== false) {
    return `${joined(":", digits(hour % 12 || 12, fields.hour), minute, second)} ${hour < 12 ? "AM" : "PM"}`;
  }
  if (hour === 0) refuse("hour12: false after midnight, which is 24 or 00 by the version of Node");
  return joined(":", digits(hour, "2-digit"), minute, second);
}

// `kind` is "date", "time" or "both": what the method shows when the options ask for none of it.
function fieldsOf(options, kind) {
  const { dateStyle, timeStyle } = options;
  if (dateStyle || timeStyle) {
    const isMisplaced = (kind === "date" && timeStyle) || (kind === "time" && dateStyle);
    if (isMisplaced || hasDate(options) || hasTime(options)) {
      throw new TypeError("dateStyle and timeStyle do not go with this method or these options");
    }
    return { ...options, ...DATE_STYLES[dateStyle], ...TIME_STYLES[timeStyle] };
  }
  if ((kind !== "time" && hasDate(options)) || (kind !== "date" && hasTime(options))) return options;
  return { ...options, ...(kind !== "time" && USUAL_DATE), ...(kind !== "date" && TIME_STYLES.medium) };
}

const formatter = (kind) => (given, locales, options) => {
  const date = new Date(Date.prototype.getTime.call(given));
  if (Number.isNaN(date.getTime())) return "Invalid Date";
  const fields = fieldsOf(readOptions(locales, options, OPTIONS), kind);
  if (date.getUTCFullYear() < 1) refuse("a year before 1");
  if (!hasTime(fields)) return datePart(date, fields);
  if (!hasDate(fields)) return timePart(date, fields);
  if (!fields.month || !fields.day) refuse("a time with only a part of a date");
  return datePart(date, fields) + (fields.month === "long" ? " at " : ", ") + timePart(date, fields);
};

exports.date = formatter("date");
exports.time = formatter("time");
exports.both = formatter("both");
