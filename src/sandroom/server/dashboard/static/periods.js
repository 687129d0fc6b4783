// Ranges of time in the viewer's time zone, cut into the periods that usage is summed by.
import { now } from "./format.js";

const SECONDS = { minute: 60, hour: 3600, day: 86400 };
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const STYLES = { minute: CLOCK, hour: CLOCK, day: { month: "short", day: "numeric" } };

// The start of the day that is so many days from today.
export function midnight(days = 0) {
  const today = new Date();
  return new Date(today.getFullYear(), today.getMonth(), today.getDate() + days) / 1000;
}

// Each of these gives the times at which its periods begin, and then the end of the last.
function hoursOfToday() {
  const [start, end] = [midnight(), midnight(1)];
  const length = Math.ceil((end - start) / 3600);
  return [...Array.from({ length }, (_, hour) => start + hour * 3600), end];
}

function latest(count, seconds) {
  const current = midnight() + Math.floor((now() - midnight()) / seconds) * seconds;
  return Array.from({ length: count + 1 }, (_, index) => current + (index + 1 - count) * seconds);
}

const days = (count) => Array.from({ length: count + 1 }, (_, day) => midnight(day + 1 - count));

export const RANGES = new Map([
  ["today", { name: "Today", by: "hour", edges: hoursOfToday }],
  ["1h", { name: "1 hour", by: "minute", edges: () => latest(60, 60) }],
  ["24h", { name: "24 hours", by: "hour", edges: () => latest(24, 3600) }],
  ["7d", { name: "7 days", by: "day", edges: () => days(7) }],
  ["30d", { name: "30 days", by: "day", edges: () => days(30) }],
]);

export function periodsOf({ by, edges }) {
  const times = edges();
  return times.slice(0, -1).map((start, index) => ({
    start,
    end: times[index + 1],
    label: new Date(start * 1000).toLocaleString([], STYLES[by]),
  }));
}

// The server's periods all have one length. So a day on which the clocks change is asked for
// on its own, and the days after it have another origin.
export function queriesFor(periods, by) {
  const queries = [];
  for (const { start, end } of periods) {
    const isRegular = end - start === SECONDS[by];
    if (isRegular && queries.at(-1)?.by === by) queries.at(-1).until = end;
    else queries.push({ since: start, origin: start, until: end, by: isRegular ? by : "total" });
  }
  return queries;
}
