// The lists of open and of closed rooms, and the form for a new one.
import { h } from "./dom.js";
import { ago, clip, duration, plural, size, timestamp, until } from "./format.js";
import {
  action,
  collect,
  openDialog,
  confirmRemoval,
  empty,
  field,
  heading,
  autoRefresh,
  refreshAll,
  roomLink,
  select,
  stateOf,
  table,
} from "./components.js";

const DEFAULT_WALL = "default";
const MAX_CHIPS = 5;
const CLOSED_AT_FIRST = 50;
const MOST_CLOSED = 800;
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

// Asked just before each call that could wake the room, since the page's description may be old.
export const isAsleep = async (client, room, signal) =>
  (await client.call("get_room", { room }, { signal })).state === "sleeping";

export const whyClosed = ({ reason }) =>
  reason === "The room is closed." ? "It was told to close." : reason;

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

// The card that both lists are in. `render` is given the text that is searched for.
function listCard(section, signal, render) {
  const tab = (name, label) =>
    h("a", { href: `#/${name}`, "aria-current": name === section && "page" }, label);
  const search = h("input", {
    type: "search",
    placeholder: "Name or id",
    maxlength: 200,
    "aria-label": "Find a room",
    oninput: refreshAll,
  });
  const tabs = h("nav", { "aria-label": "Rooms" }, tab("rooms", "Open"), tab("closed", "Closed"));
  const list = autoRefresh(h("div"), signal, () => render(search.value.trim()));
  return h("section.card.flush", null, h("div.tabs", null, tabs, search), list);
}

const nameCell = (room) => [
  h("a.name", { href: roomLink(room.id) }, nameOf(room)),
  nameOf(room) !== room.id && h("small.mono.quiet", null, room.id),
];

const newRoomButton = (client) =>
  action("New room", () => openRoomDialog(client), { class: "primary" });

export function closedRoomsPage(client, signal) {
  const columns = [["Room"], ["Wall"], ["Ended", "tight"], ["Open for", "number"], ["Why"]];
  const row = (room) => [
    room.id,
    nameCell(room),
    room.wall,
    timestamp(room.closed),
    room.created && duration(room.closed - room.created),
    h(room.lost ? "span.warning" : "span", null, whyClosed(room)),
  ];
  let most = CLOSED_AT_FIRST;
  const list = listCard("closed", signal, async (text) => {
    const params = { text, page_size: most };
    const { items: rooms, next } = await client.call("list_closed_rooms", params, { signal });
    const showOlder = action("Show older", () => (most *= 2));
    if (!rooms.length) return empty(text ? "No closed room matches." : "No room has closed yet.");
    return [
      table(columns, rooms.map(row)),
      next && h("div.footer", null, most < MOST_CLOSED ? showOlder : "Search to find older ones."),
    ];
  });
  const about = "A closed room keeps its page for as long as the audit log has it.";
  return [heading("Rooms", about, newRoomButton(client)), list];
}

export function roomsPage(client, signal) {
  const row = (room) => [
    room.id,
    nameCell(room),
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
  const list = listCard("rooms", signal, async (text) => {
    const matches = (room) =>
      `${nameOf(room)} ${room.id}`.toLowerCase().includes(text.toLowerCase());
    const rooms = (await collect(client.list("list_rooms", {}, { signal }))).filter(matches);
    if (rooms.length) return table(columns, rooms.reverse().map(row));
    if (text) return empty("No open room matches.");
    return empty("No rooms are open.", "Rooms that this tenant starts appear here as they open.");
  });
  const about = "What is open now. Looking at a room does not wake it.";
  return [heading("Rooms", about, newRoomButton(client)), list];
}
