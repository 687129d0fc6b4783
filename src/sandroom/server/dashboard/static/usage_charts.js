// The amounts that usage is shown in, and a chart of one of them, stacked by wall.
import { h, svg } from "./dom.js";
import { count, memoryOverTime, meteredTime, money, size } from "./format.js";

// A measure is [its name, its amount in a row, that as text].
const MEASURES = [
  ["Rooms started", (row) => row.rooms, count],
  ["Time awake", (row) => row.awake_seconds, meteredTime],
  ["CPU time", (row) => row.cpu_seconds, meteredTime],
  ["Memory", (row) => row.memory_seconds, memoryOverTime],
  ["Network", (row) => row.network_sent + row.network_received, size],
];

// Rows have costs only if the server has a rate card.
export function measuresOf(rows) {
  const currency = rows[0]?.currency ?? null;
  const cost = ["Cost", (row) => row.cost, (amount) => money(amount, currency)];
  return currency === null ? MEASURES : [...MEASURES, cost];
}

export const sum = (rows, amountOf) => rows.reduce((total, row) => total + amountOf(row), 0);
export const byWall = (rows) =>
  [...Map.groupBy(rows, (row) => row.wall)].sort(([a], [b]) => a.localeCompare(b));

export function chart([name, amountOf, format], periods, by) {
  const totals = periods.map(({ rows }) => sum(rows, amountOf));
  const peak = Math.max(...totals);
  const total = format(sum(totals, Number));
  const bars = periods.map(({ rows, label }, index) => {
    let top = 100;
    const stack = byWall(rows).map(([wall, own]) => {
      const height = peak && (100 * sum(own, amountOf)) / peak;
      top -= height;
      return svg("rect.wall", { "data-wall": wall, x: index + 0.12, width: 0.76, y: top, height });
    });
    const column = svg("rect.column", { x: index, width: 1, height: 100 });
    return svg("g", null, svg("title", null, `${label}: ${format(totals[index])}`), column, stack);
  });
  const highest = peak ? `, and most at ${periods[totals.indexOf(peak)].label}` : "";
  const frame = {
    viewBox: `0 0 ${periods.length} 100`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `${name} by ${by}: ${total} in all${highest}. The Table view has each figure.`,
  };
  const ticks = [0, periods.length >> 1, -1].map((index) => periods.at(index).label);
  return h(
    "section.card.chart",
    { "aria-label": name },
    h("h2", null, name),
    h("p.total", null, total),
    h("small.quiet", null, `peak ${format(peak)} per ${by}`),
    svg("svg", frame, bars),
    h(
      "div.axis",
      { "aria-hidden": "true" },
      ticks.map((label) => h("small.quiet", null, label)),
    ),
  );
}
