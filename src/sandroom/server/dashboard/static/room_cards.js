// The cards beside a room's work: its limits, its doors, its details and what it used.
import { h } from "./dom.js";
import { clip, count, duration, size } from "./format.js";
import { card, definitionList } from "./components.js";
import { doorsOf, runsProcesses, SOURCES } from "./rooms.js";

function gauge(name, used, limit) {
  const text = `${size(used)} of ${limit === null ? "no limit" : size(limit)}`;
  const meter =
    limit !== null &&
    h("meter", { value: used, max: limit, high: 0.85 * limit, "aria-label": name });
  return h("div.gauge", null, h("span.quiet", null, name), h("span", null, text), meter);
}

export function limitsCard({ enforced }, usage) {
  const limit = (name, format) => (enforced[name] === null ? "no limit" : format(enforced[name]));
  return card(
    "Limits",
    gauge("Peak memory", usage.peak_memory, enforced.memory),
    gauge("Disk", usage.disk_bytes, enforced.disk),
    definitionList([
      [
        "CPUs",
        [limit("cpus", count), h("span.quiet", null, ` · ${duration(usage.cpu_seconds)} used`)],
      ],
      runsProcesses(enforced)
        ? ["Processes", limit("processes", count)]
        : ["Gas", limit("gas", count)],
      ["Timeout", limit("timeout", duration)],
      ["Output", limit("output", size)],
      ["Sleeps when idle for", limit("idle", duration)],
    ]),
    enforced.warnings.map((warning) => h("p.warning", null, warning)),
  );
}

export function doorsCard(room, usage) {
  const doors = doorsOf(room).map(([kind, to]) =>
    h("li", null, h("span.chip", null, h("b", null, kind)), h("span.mono", null, clip(to, 300))),
  );
  const { network_sent: sent = 0, network_received: received = 0 } = usage ?? {};
  return card(
    room.state === "closed" ? "Doors at its start" : "Open doors",
    doors.length
      ? h("ul.doors", null, doors)
      : h("p.quiet", null, "All shut: no network, mounts, secrets or host functions."),
    sent + received > 0 && h("p.quiet", null, `${size(sent)} sent, ${size(received)} received`),
  );
}

export function detailsCard({ doors, labels }) {
  const sources = SOURCES.filter((name) => doors[name]).map((name) => [
    name,
    [doors[name]].flat().join(", "),
  ]);
  const pairs = [...sources, ...Object.entries(labels).filter(([name]) => name !== "name")];
  return (
    pairs.length > 0 &&
    card(
      "Details",
      definitionList(pairs.slice(0, 50).map((pair) => pair.map((text) => clip(text, 200)))),
    )
  );
}

export const usedCard = (usage) =>
  card(
    "Used",
    definitionList([
      ["Time awake", duration(usage.awake_seconds)],
      ["CPU time", duration(usage.cpu_seconds)],
      ["Peak memory", size(usage.peak_memory)],
    ]),
  );
