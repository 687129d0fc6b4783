// What the tenant's rooms have used: a chart for each amount, stacked by wall, and the totals.
import { h, svg } from "./dom.js";
import { count, duration, now, size } from "./format.js";
import {
  collect,
  toggleGroup,
  empty,
  heading,
  autoRefresh,
  refreshAll,
  table,
} from "./components.js";

const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const RANGES = {
  "1 hour": { by: "minute", seconds: 60, bars: 60, style: CLOCK },
  "24 hours": { by: "hour", seconds: 3600, bars: 24, style: CLOCK },
  "30 days": {
    by: "day",
    seconds: 86400,
    bars: 30,
    style: { month: "short", day: "numeric", timeZone: "UTC" },
  },
};
const precise = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });
// [its name, its amount in a row, that as text]
const MEASURES = [
  ["Rooms started", (row) => row.rooms, count],
  ["Time awake", (row) => row.awake_seconds, duration],
  ["CPU time", (row) => row.cpu_seconds, duration],
  ["Memory", (row) => row.memory_seconds / 3600, (amount) => `${size(amount)}·h`],
  ["Network", (row) => row.network_sent + row.network_received, size],
];
const sum = (rows, amountOf) => rows.reduce((total, row) => total + amountOf(row), 0);

function chart([name, amountOf, format], periods, range) {
  const label = ({ time }) => new Date(time * 1000).toLocaleString([], range.style);
  const totals = periods.map(({ rows }) => sum(rows, amountOf));
  const peak = Math.max(...totals);
  const total = format(sum(totals, Number));
  const bars = periods.map((period, index) => {
    let top = 100;
    const stack = period.rows.map((row) => {
      const height = peak && (100 * amountOf(row)) / peak;
      top -= height;
      return svg("rect.wall", {
        "data-wall": row.wall,
        x: index + 0.12,
        width: 0.76,
        y: top,
        height,
      });
    });
    const column = svg("rect.column", { x: index, width: 1, height: 100 });
    return svg(
      "g",
      null,
      svg("title", null, `${label(period)}: ${format(totals[index])}`),
      column,
      stack,
    );
  });
  const summary = `${name}: ${total} in all, and at most ${format(peak)} in one ${range.by}`;
  return h(
    "section.card.chart",
    { "aria-label": name },
    h("h2", null, name),
    h("p.total", null, total),
    h("small.quiet", null, `peak ${format(peak)} per ${range.by}`),
    svg(
      "svg",
      {
        viewBox: `0 0 ${periods.length} 100`,
        preserveAspectRatio: "none",
        role: "img",
        "aria-label": summary,
      },
      bars,
    ),
    h(
      "div.axis",
      null,
      [0, periods.length >> 1, -1].map((index) => h("small.quiet", null, label(periods.at(index)))),
    ),
  );
}

function report(rows, range, since) {
  const periods = Array.from({ length: range.bars }, (_, index) => {
    const time = since + index * range.seconds;
    return { time, rows: rows.filter((row) => row.time === time) };
  });
  const { currency } = rows[0];
  const cost = [
    "Cost",
    (row) => row.cost,
    (amount) => `${amount < 1 ? precise(amount) : amount.toFixed(2)} ${currency}`,
  ];
  const measures = currency === null ? MEASURES : [...MEASURES, cost];
  const totals = [...Map.groupBy(rows, (row) => row.wall)].map(([wall, own]) => [
    wall,
    [h("span.wall", { "data-wall": wall }), wall],
    ...measures.map(([, amountOf, format]) => format(sum(own, amountOf))),
  ]);
  return [
    h(
      "div.charts",
      null,
      measures.map((measure) => chart(measure, periods, range)),
    ),
    h(
      "section.card.flush",
      { "aria-label": "Totals" },
      table([["Wall"], ...measures.map(([name]) => [name, "number"])], totals),
    ),
  ];
}

function storageCard({ bytes, quota, kinds }) {
  const total = `${size(bytes)}${quota === null ? "" : ` of ${size(quota)}`}`;
  const rows = [...Object.entries(kinds).map(([kind, used]) => [kind, size(used)]), ["all", total]];
  return h(
    "section.card.flush",
    { "aria-label": "Storage" },
    table(
      [["Stored now"], ["Size", "number"]],
      rows.map((cells) => [cells[0], ...cells]),
    ),
  );
}

export function usagePage(client, signal) {
  let chosen = "24 hours";
  async function render() {
    const range = RANGES[chosen];
    const since = (Math.floor(now() / range.seconds) - range.bars + 1) * range.seconds;
    const rows = await collect(client.list("list_usage", { since, by: range.by }, { signal }));
    const [stored] = await collect(client.list("list_storage", {}, { signal }));
    const used = rows.length
      ? report(rows, range, since)
      : [h("div.card", null, empty("Nothing was used in this time."))];
    return [...used, storageCard(stored)];
  }
  const ranges = toggleGroup("Range", Object.keys(RANGES), chosen, (name) => {
    chosen = name;
    refreshAll();
  });
  return [
    heading("Usage", "Measured from the host while rooms are awake. Days are in UTC.", ranges),
    autoRefresh(h("div.stack"), signal, render, 10),
  ];
}
