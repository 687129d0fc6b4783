// Each locale's patterns and names for dates, from CLDR.
import { LOCALES } from "../locales.js";
import { filtered, pick, readJson, supplemental } from "./files.js";

const STYLES = ["full", "long", "medium", "short"];
const WIDTHS = ["abbreviated", "wide", "narrow"];
const byWidth = (names, keys) =>
  WIDTHS.map((width) => Object.values(keys ? pick(names[width], keys) : names[width]));

export const datesOf = (file, locale) =>
  readJson(`cldr-dates-full/main/${locale}/${file}`).main[locale].dates;

function dateData(locale, hours) {
  const calendar = datesOf("ca-gregorian", locale).calendars.gregorian;
  const { months, days, dayPeriods, eras, dateTimeFormats } = calendar;
  const { numbers } = readJson(`cldr-numbers-full/main/${locale}/numbers`).main[locale];
  const region = LOCALES[locale];
  const { _preferred: hourLetter } = hours[`${locale.split("-")[0]}-${region}`] ?? hours[region];
  return {
    names: {
      G: [eras.eraAbbr, eras.eraNames, eras.eraNarrow].map((names) => [names[0], names[1]]),
      M: byWidth(months.format),
      L: byWidth(months["stand-alone"]),
      E: byWidth(days.format),
      c: byWidth(days["stand-alone"]),
      a: byWidth(dayPeriods.format, ["am", "pm"]),
    },
    dateStyles: pick(calendar.dateFormats, STYLES),
    timeStyles: pick(calendar.timeFormats, STYLES),
    joined: calendar["dateTimeFormats-atTime"].standard,
    formats: filtered(dateTimeFormats.availableFormats, (skeleton) => !/[-QwW]/.test(skeleton)),
    appended: pick(dateTimeFormats.appendItems, ["Era", "Year", "Day-Of-Week", "Timezone"]),
    decimal: numbers["symbols-numberSystem-latn"].decimal,
    hourCycle: { h: "h12", H: "h23" }[hourLetter],
  };
}

export function* dateFiles() {
  const hours = supplemental("timeData");
  for (const locale in LOCALES) yield [`date.${locale}.json`, dateData(locale, hours)];
}
