// The audit trail, newest first: the tenant's, or one room's.
import { h } from "./dom.js";
import { clip, count, duration, timestamp, size } from "./format.js";
import {
  action,
  toggleGroup,
  empty,
  heading,
  autoRefresh,
  refreshAll,
  roomLink,
  table,
} from "./components.js";

const MAX_EVENTS = 2000;
// The types of event that each filter asks for. A type stands for those under it too.
const FILTERS = {
  All: [null],
  Denied: ["network.denied", "function.denied", "approval.denied"],
  Commands: ["exec", "run", "process"],
  Network: ["network"],
  Files: ["file"],
};
const SUBJECTS = ["target", "command", "code", "sql", "path"];
const HIDDEN_FIELDS = ["action", "kind", "note"]; // these only link an event to the ledger of actions
const LABELS = new Map([
  ["seconds", "took"],
  ["bytes", "size"],
  ["rule", "missing rule"],
]);

const quoted = (word) => (/^[^\s"]+$/.test(word) ? word : JSON.stringify(word));

function textOf(name, value) {
  if (typeof value === "number" && name !== "memory_seconds") {
    if (name.endsWith("seconds")) return duration(value);
    if (/bytes$|memory$|sent$|received$/.test(name)) return size(value);
  }
  let text = `${value}`;
  if (Array.isArray(value)) text = value.map(quoted).join(" ");
  else if (typeof value === "object") text = JSON.stringify(value);
  return clip(text, 1000);
}

function describe(detail) {
  const subject = SUBJECTS.find((name) => name in detail);
  const isShown = ([name, value]) =>
    ![subject, "reason", ...HIDDEN_FIELDS].includes(name) &&
    value !== "pending" &&
    value !== "refused";
  const pair = ([name, value]) =>
    h(
      "span.pair",
      null,
      h("span.quiet", null, LABELS.get(name) ?? name.replaceAll("_", " ")),
      " ",
      textOf(name, value),
    );
  return h(
    "div.detail",
    null,
    subject && h("code", null, textOf(subject, detail[subject])),
    detail.reason && h("span", null, detail.reason),
    Object.entries(detail).filter(isShown).map(pair),
  );
}

function toneOf({ type, detail }) {
  if (type.endsWith(".denied")) return "denied";
  return /\.(failed|lost)$/.test(type) || detail.stopped_by || detail.outcome === "unknown"
    ? "failed"
    : null;
}

export function auditTrail(client, signal, room = null) {
  const step = room ? 25 : 100;
  let filter = "All";
  let limit = step;
  const row = (event) => [
    `${event.time} ${event.type}`,
    timestamp(event.time),
    ...(room ? [] : [h("a.mono", { href: roomLink(event.room) }, event.room)]),
    h("span.event", { "data-tone": toneOf(event) }, event.type),
    describe(event.detail),
  ];
  const columns = [
    ["Time", "tight"],
    ...(room ? [] : [["Room", "tight"]]),
    ["Event", "tight"],
    ["Detail", "wide"],
  ];

  const list = autoRefresh(h("div"), signal, async () => {
    const params = { room, limit: limit + 1, page_size: limit + 1 };
    const pages = await Promise.all(
      FILTERS[filter].map((type) => client.call("list_events", { ...params, type }, { signal })),
    );
    const events = pages
      .flatMap((page) => page.items)
      .sort((a, b) => a.time - b.time)
      .reverse();
    if (!events.length)
      return empty(
        filter === "Denied" ? "Nothing has been denied." : "Nothing is recorded here yet.",
      );
    const more =
      limit < MAX_EVENTS
        ? action("Show older", () => (limit = Math.min(2 * limit, MAX_EVENTS)))
        : `These are the newest ${count(MAX_EVENTS)}. The API has the rest.`;
    return [
      table(columns, events.slice(0, limit).map(row)),
      events.length > limit && h("div.footer", null, more),
    ];
  });
  const filters = toggleGroup("Kind of event", Object.keys(FILTERS), filter, (name) => {
    filter = name;
    limit = step;
    refreshAll();
  });
  const title = room ? "Audit trail" : "Events";
  return h(
    "section.card.flush.trail",
    { "aria-label": title },
    h("div.toolbar", null, h("h2", null, title), filters),
    list,
  );
}

export const auditPage = (client, signal) => [
  heading("Audit", "What this tenant's rooms did, and what they were denied."),
  auditTrail(client, signal),
];
