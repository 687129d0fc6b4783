// The list of open rooms, and the form for a new one.
import { h } from "./dom.js";
import { ago, clip, plural, size, until } from "./format.js";
import {
  action,
  collect,
  openDialog,
  confirmRemoval,
  empty,
  field,
  heading,
  autoRefresh,
  roomLink,
  select,
  stateOf,
  table,
} from "./components.js";

const DEFAULT_WALL = "default";
const MAX_CHIPS = 5;
// Of `doors`, these only say what a room started from.
export const SOURCES = ["image", "snapshot", "packages", "preload", "modules"];
const DOOR_NAMES = new Map([
  ["allow", "network"],
  ["registries", "network"],
  ["mounts", "mount"],
  ["secrets", "secret"],
  ["functions", "function"],
  ["databases", "database"],
  ["ports", "port"],
]);

export const nameOf = ({ id, labels }) =>
  clip(labels.name || (labels.kind === "database" && labels.engine) || id, 80);

// A wall that counts gas runs its code in WebAssembly, and has no processes.
export const runsProcesses = (enforced) => !("gas" in enforced.mechanisms);

// Lists each open door as [its kind, what it leads to].
export const doorsOf = ({ doors }) =>
  Object.entries(doors)
    .filter(([kind]) => !SOURCES.includes(kind))
    .flatMap(([kind, open]) =>
      [open]
        .flat()
        .map((to) => [
          DOOR_NAMES.get(kind) ?? kind,
          kind === "registries" ? "package registries" : `${to}`,
        ]),
    );

export const confirmClose = (client, room, then) =>
  confirmRemoval(
    `Close ${nameOf(room)}?`,
    "Its processes end and its files are lost. Its snapshots stay.",
    "Close room",
    async () => {
      await client.call("close_room", { room: room.id });
      then?.();
    },
  );

async function openRoomDialog(client) {
  const { walls, limits } = await (await fetch("/api")).json();
  const { memory, cpus, lifetime } = limits.room_defaults;
  const input = (name, placeholder) =>
    h("input", { name, placeholder, autocomplete: "off", spellcheck: "false" });
  const body = [
    h(
      "div.fields",
      null,
      field("Name", input("name", "optional")),
      field("Wall", select("wall", [DEFAULT_WALL, ...walls])),
    ),
    h(
      "div.fields",
      null,
      field("Memory", input("memory", size(memory))),
      field("CPUs", input("cpus", cpus)),
      field("Lifetime", input("lifetime", `${lifetime / 60} min`)),
    ),
    field(
      "Allowed hosts",
      h("textarea", { name: "allow", rows: 2, spellcheck: "false" }),
      "One rule a line, such as api.example.com. With none, the room has no network.",
    ),
    h(
      "label.check",
      null,
      h("input", { type: "checkbox", name: "registries" }),
      "Allow package registries",
    ),
  ];
  async function submit({ name, wall, allow, registries, ...stated }) {
    const rules = allow
      .split("\n")
      .map((rule) => rule.trim())
      .filter(Boolean);
    const { id } = await client.call("create_room", {
      wall: wall === DEFAULT_WALL ? null : wall,
      labels: name.trim() ? { name: name.trim() } : {},
      limits: Object.fromEntries(Object.entries(stated).filter(([, value]) => value.trim())),
      network:
        rules.length || registries ? { allow: rules, registries: Boolean(registries) } : null,
    });
    location.hash = roomLink(id);
  }
  openDialog({ title: "New room", body, verb: "Create", submit });
}

function chips(room) {
  const doors = doorsOf(room);
  if (!doors.length) return h("span.quiet", null, "All shut");
  const chip = ([kind, to]) => h("span.chip", null, h("b", null, kind), " ", clip(to, 48));
  const more =
    doors.length > MAX_CHIPS && h("span.quiet", null, `and ${doors.length - MAX_CHIPS} more`);
  return h("div.chips", null, doors.slice(0, MAX_CHIPS).map(chip), more);
}

function limitsOf({ memory, cpus, disk, warnings }) {
  const held = [
    memory ? size(memory) : "no memory limit",
    cpus && plural(cpus, "CPU"),
    disk && `${size(disk)} disk`,
  ];
  return [
    held.filter(Boolean).join(" · "),
    warnings.length > 0 && h("small.warning", null, plural(warnings.length, "warning")),
  ];
}

export function roomsPage(client, signal) {
  const row = (room) => [
    room.id,
    [
      h("a.name", { href: roomLink(room.id) }, nameOf(room)),
      nameOf(room) !== room.id && h("small.mono.quiet", null, room.id),
    ],
    stateOf(room.state),
    room.enforced.wall,
    limitsOf(room.enforced),
    chips(room),
    [ago(room.created), h("small.quiet", null, `closes ${until(room.expires)}`)],
    action("Close", () => confirmClose(client, room), { "aria-label": `Close ${nameOf(room)}` }),
  ];
  const columns = [
    ["Room"],
    ["State"],
    ["Wall"],
    ["Limits", "tight"],
    ["Open doors"],
    ["Started", "tight"],
    ["", "end"],
  ];
  const list = autoRefresh(h("section.card.flush"), signal, async () => {
    const rooms = await collect(client.list("list_rooms", {}, { signal }));
    if (!rooms.length)
      return empty("No rooms are open.", "Rooms that this tenant starts appear here as they open.");
    return table(columns, rooms.reverse().map(row));
  });
  const create = action("New room", () => openRoomDialog(client), { class: "primary" });
  return [heading("Rooms", "What is open now. Looking at a room does not wake it.", create), list];
}
