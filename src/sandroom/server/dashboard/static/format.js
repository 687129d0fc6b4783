// Numbers and times, for people.
import { h } from "./dom.js";

const short = (number) => Number(number.toPrecision(3)).toLocaleString("en");

export const now = () => Date.now() / 1000;
export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const clip = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);

export function size(bytes) {
  const power = [0, 1, 2, 3].find((power) => bytes / 1024 ** power < 999.5) ?? 4;
  return `${short(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function money(amount, currency) {
  const digits =
    amount > 0 && amount < 0.1
      ? { maximumSignificantDigits: 2 }
      : { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return `${amount.toLocaleString("en", digits)} ${currency}`;
}

const UNITS = Object.entries({ d: 86400, h: 3600, min: 60, s: 1, ms: 0.001 });

export function duration(seconds) {
  const [name, length] = UNITS.find(([, length]) => seconds >= length) ?? ["s", 1];
  return `${(seconds / length).toLocaleString("en", { maximumFractionDigits: 1 })} ${name}`;
}

// Metered time stays in hours, as it is priced, however many there are.
export const meteredTime = (seconds) =>
  seconds < 86400 ? duration(seconds) : `${count(Math.round(seconds / 3600))} h`;
export const memoryOverTime = (byteSeconds) => `${size(byteSeconds / 3600)}·h`;

function roughly(seconds) {
  const fitsTwice = ([, length]) => seconds >= 2 * length && length >= 1;
  const [name, length] = UNITS.find(fitsTwice) ?? ["s", 1];
  return `${Math.max(Math.floor(seconds / length), 0)} ${name}`;
}

export const ago = (time) => `${roughly(now() - time)} ago`;
export const until = (time) => (time === null ? "never" : `in ${roughly(time - now())}`);

export const isoTime = (time) => new Date(time * 1000).toJSON().replace(".000", "");

export function timestamp(time, earlierStyle = "short") {
  const date = new Date(time * 1000);
  if (!date.toJSON()) return "unknown"; // a room sets its files' times
  const isToday = date.toDateString() === new Date().toDateString();
  const text = date.toLocaleString([], {
    dateStyle: isToday ? undefined : "medium",
    timeStyle: isToday ? "medium" : earlierStyle,
    hourCycle: "h23",
  });
  return h("time", { datetime: date.toJSON(), title: date.toJSON() }, text);
}
