// What rooms have used, and what is stored: the tenant's own or, for an operator, every tenant's.
import {
  action,
  autoRefresh,
  collect,
  empty,
  heading,
  may,
  refreshAll,
  table,
  toggleGroup,
} from "./components.js";
import { saveCsv } from "./csv.js";
import { h, show } from "./dom.js";
import { isoTime, size } from "./format.js";
import { periodsOf, queriesFor, RANGES } from "./periods.js";
import { byWall, chart, measuresOf, sum } from "./usage_charts.js";

const REFRESH_SECONDS = 30;
const STORED = new Map([
  ["kept", "kept rooms"],
  ["bucket", "only in the bucket"],
  ["rooms", "layers of open rooms"],
  ["steps", "cached build steps"],
  ["damaged", "damaged records"],
  ["unpacked", "unpacked layers"],
]);
const CSV_FIELDS = [
  ...["tenant", "wall", "rooms", "awake_seconds", "cpu_seconds", "memory_seconds"],
  ...["network_sent", "network_received", "cost", "currency"],
];

const tableCard = (title, columns, rows) =>
  h("section.card.flush", { "aria-label": title, "data-key": title }, table(columns, rows));
const columnsOf = (measures) => measures.map(([name]) => [name, "number"]);
const cellsOf = (measures, rows) =>
  measures.map(([, amountOf, format]) => format(sum(rows, amountOf)));
const ofQuota = ({ bytes, quota }) => `${size(bytes)}${quota === null ? "" : ` of ${size(quota)}`}`;

async function load(client, signal, range, tenant) {
  const periods = periodsOf(range);
  const all_tenants = may(client, "operator");
  const list = (method, params) =>
    collect(client.list(method, { ...params, all_tenants }, { signal }));
  const [stored, ...parts] = await Promise.all([
    list("list_storage"),
    ...queriesFor(periods, range.by).map((query) => list("list_usage", query)),
  ]);
  const used = parts.flat();
  const isChosen = (row) => !tenant || row.tenant === tenant;
  const rows = used.filter(isChosen);
  const byPeriod = Map.groupBy(rows, ({ time }) => periods.findLast(({ start }) => start <= time));
  return {
    rows,
    periods: periods.map((period) => ({ ...period, rows: byPeriod.get(period) ?? [] })),
    stored: stored.filter(isChosen),
    tenants: [...new Set([...stored, ...used].map((row) => row.tenant))].sort(),
  };
}

function overTime({ rows, periods }, by, view) {
  if (!rows.length) return h("div.card", null, empty("Nothing was used in this time."));
  const measures = measuresOf(rows);
  const charts = () => measures.map((measure) => chart(measure, periods, by));
  const figures = () =>
    periods
      .filter((period) => period.rows.length)
      .map((period) => [period.start, period.label, ...cellsOf(measures, period.rows)]);
  const walls = byWall(rows).map(([wall, own]) => [
    wall,
    [h("span.wall", { "data-wall": wall }), wall],
    ...cellsOf(measures, own),
  ]);
  return [
    view === "table"
      ? tableCard("Figures", [["From"], ...columnsOf(measures)], figures())
      : h("div.charts", { "data-key": "charts" }, charts()),
    tableCard("Totals", [["Wall"], ...columnsOf(measures)], walls),
  ];
}

function tenantsCard({ rows, stored, tenants }, query) {
  const measures = measuresOf(rows);
  const used = Map.groupBy(rows, (row) => row.tenant);
  const kept = new Map(stored.map((row) => [row.tenant, ofQuota(row)]));
  const linkTo = (tenant) =>
    `#/usage?${new URLSearchParams({ ...Object.fromEntries(query), tenant })}`;
  const row = (tenant) => [
    tenant,
    h("a.name", { href: linkTo(tenant) }, tenant),
    ...cellsOf(measures, used.get(tenant) ?? []),
    kept.get(tenant) ?? size(0),
  ];
  const columns = [["Tenant"], ...columnsOf(measures), ["Stored now", "number"]];
  return tableCard("Tenants", columns, tenants.map(row));
}

function storageCard(stored) {
  const kinds = new Set(stored.flatMap((row) => Object.keys(row.kinds)));
  const total = stored.length === 1 ? ofQuota(stored[0]) : size(sum(stored, (row) => row.bytes));
  const rows = [...kinds].map((kind) => [
    kind,
    STORED.get(kind) ?? kind,
    size(sum(stored, (row) => row.kinds[kind] ?? 0)),
  ]);
  return tableCard("Storage", [["Stored now"], ["Size", "number"]], [...rows, ["", "all", total]]);
}

export function usagePage(client, signal, query) {
  const isOperator = may(client, "operator");
  const range = () => RANGES.get(query.get("range")) ?? RANGES.get("today");
  const tenant = () => (isOperator ? (query.get("tenant") ?? "") : client.caller.tenant);
  function choose(name, value) {
    if (value) query.set(name, value);
    else query.delete(name);
    history.pushState(null, "", `#/usage?${query}`);
    refreshAll();
  }

  const picker = h("select", { "aria-label": "Tenant" });
  picker.onchange = () => choose("tenant", picker.value);
  function offer(tenants) {
    const names = new Set(["", ...tenants, tenant()]);
    const option = (name) => h("option", { value: name, "data-key": name }, name || "All tenants");
    show(picker, [...names].map(option));
    picker.value = tenant();
  }
  offer([]);

  async function render() {
    const [chosen, whose] = [range(), tenant()];
    const usage = await load(client, signal, chosen, whose);
    offer(usage.tenants);
    return [
      overTime(usage, chosen.by, query.get("view")),
      !whose && tenantsCard(usage, query),
      storageCard(usage.stored),
    ];
  }

  async function download() {
    const { periods } = await load(client, signal, range(), tenant());
    const lines = periods.flatMap(({ start, rows }) =>
      rows.map((row) => [isoTime(start), ...CSV_FIELDS.map((name) => row[name])]),
    );
    saveCsv("usage.csv", [["time", ...CSV_FIELDS], ...lines]);
  }

  const keys = new Map([...RANGES].map(([key, { name }]) => [name, key]));
  const view = query.get("view") === "table" ? "Table" : "Charts";
  const whose = isOperator ? "rooms" : `the rooms of ${tenant()}`;
  const { timeZone } = Intl.DateTimeFormat().resolvedOptions();
  return [
    heading(
      "Usage",
      `What ${whose} used while awake. Times are in ${timeZone}.`,
      isOperator && picker,
      toggleGroup("Range", [...keys.keys()], range().name, (name) =>
        choose("range", keys.get(name)),
      ),
      toggleGroup("View", ["Charts", "Table"], view, (name) => choose("view", name.toLowerCase())),
      action("Download CSV", download),
    ),
    autoRefresh(h("div.stack.usage"), signal, render, REFRESH_SECONDS),
  ];
}
