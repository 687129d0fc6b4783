// A table of the audit trail's events.
import { action, roomLink, showNotice, table } from "./components.js";
import { escapeInvisible, h } from "./dom.js";
import { clip, duration, memoryOverTime, size, timestamp } from "./format.js";

const SUBJECTS = ["target", "command", "code", "sql", "path"];
const HIDDEN_FIELDS = ["action", "kind", "note"]; // these only link an event to the ledger of actions
const LABELS = new Map([
  ["seconds", "took"],
  ["bytes", "size"],
  ["cpu_seconds", "CPU time"],
  ["awake_seconds", "awake"],
  ["memory_seconds", "memory"],
  ["disk_bytes", "disk"],
]);

const quoted = (word) => (/^[^\s"]+$/.test(word) ? word : JSON.stringify(word));

function textOf(name, value) {
  if (typeof value === "number") {
    if (name === "memory_seconds") return memoryOverTime(value);
    if (name.endsWith("seconds")) return duration(value);
    if (/bytes$|memory$|sent$|received$/.test(name)) return size(value);
  }
  let text = `${value}`;
  if (Array.isArray(value)) text = value.map(quoted).join(" ");
  else if (typeof value === "object") text = JSON.stringify(value);
  return clip(text, 1000);
}

// Browsers give a page the clipboard only over TLS or on the loopback. A click selects the rule.
function missingRule(rule) {
  async function copy() {
    await navigator.clipboard.writeText(escapeInvisible(rule));
    showNotice("Copied ", h("code", null, rule), ". Give it to --allow, or to Network(allow=[…]).");
  }
  return h(
    "span.rule",
    null,
    h("span.quiet", null, "To allow it"),
    h("code", null, rule),
    navigator.clipboard && action("Copy", copy, { "aria-label": `Copy the rule ${rule}` }),
  );
}

function describe(detail) {
  const subject = SUBJECTS.find((name) => name in detail);
  const isShown = ([name, value]) =>
    ![subject, "reason", "rule", ...HIDDEN_FIELDS].includes(name) &&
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
    detail.rule && missingRule(detail.rule),
  );
}

function toneOf({ type, detail }) {
  if (type.endsWith(".denied")) return "denied";
  return /\.(failed|lost)$/.test(type) || detail.stopped_by || detail.outcome === "unknown"
    ? "failed"
    : null;
}

const roomOf = ({ room, room_name: name }) =>
  room && [
    h(name ? "a.name" : "a.mono", { href: roomLink(room) }, clip(name, 40) || room),
    name && h("small.mono.quiet", null, room),
  ];

export function eventTable(events, showsRooms) {
  const row = (event) => [
    `${event.time} ${event.type}`,
    timestamp(event.time, "medium"),
    ...(showsRooms ? [roomOf(event)] : []),
    h("span.event", { "data-tone": toneOf(event) }, event.type),
    describe(event.detail),
  ];
  const columns = [
    ["Time", "tight"],
    ...(showsRooms ? [["Room", "tight"]] : []),
    ["Event", "tight"],
    ["Detail", "wide"],
  ];
  return table(columns, events.map(row));
}
