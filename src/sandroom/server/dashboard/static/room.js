// One room. Nothing here wakes it, until a shell is started or its files are asked for.
import { auditTrail } from "./audit.js";
import { h, show } from "./dom.js";
import { filesPanel } from "./files.js";
import { ago, clip, count, duration, size, until } from "./format.js";
import {
  action,
  card,
  empty,
  definitionList,
  heading,
  autoRefresh,
  errorBox,
  roomLink,
  stateOf,
  showNotice,
} from "./components.js";
import { confirmClose, doorsOf, nameOf, runsProcesses, SOURCES } from "./rooms.js";
import { terminalPanel } from "./terminal.js";

const TABS = { terminal: "Terminal", files: "Files" };

function gauge(name, used, limit) {
  const text = `${size(used)} of ${limit === null ? "no limit" : size(limit)}`;
  const meter =
    limit !== null &&
    h("meter", { value: used, max: limit, high: 0.85 * limit, "aria-label": name });
  return h("div.gauge", null, h("span.quiet", null, name), h("span", null, text), meter);
}

function limitsCard({ enforced }, usage) {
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

function doorsCard(room, usage) {
  const doors = doorsOf(room).map(([kind, to]) =>
    h("li", null, h("span.chip", null, h("b", null, kind)), h("span.mono", null, clip(to, 300))),
  );
  const traffic = `${size(usage.network_sent)} sent, ${size(usage.network_received)} received`;
  return card(
    "Open doors",
    doors.length
      ? h("ul.doors", null, doors)
      : h("p.quiet", null, "All shut: no network, mounts, secrets or host functions."),
    usage.network_sent + usage.network_received > 0 && h("p.quiet", null, traffic),
  );
}

function detailsCard({ doors, labels }) {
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

function title(client, room) {
  const about = [
    stateOf(room.state),
    h("span.mono", null, room.id),
    h("span", null, room.enforced.wall),
    h("span", null, `started ${ago(room.created)}`),
  ];
  if (room.state === "closed") return heading(nameOf(room), about);
  async function takeSnapshot() {
    const { id } = await client.call("take_snapshot", { room: room.id });
    showNotice("Saved as ", h("a.mono", { href: "#/snapshots" }, id));
  }
  return heading(
    nameOf(room),
    [about, h("span", null, `closes ${until(room.expires)}`)],
    action("Snapshot", takeSnapshot),
    action("Close", () => confirmClose(client, room, () => (location.hash = "#/rooms"))),
  );
}

export function roomPage(client, signal, id) {
  const top = h("div");
  const side = h("aside");
  const panels = {
    terminal: terminalPanel(client, signal, id),
    files: filesPanel(client, signal, id),
  };
  const links = Object.entries(TABS).map(([tab, label]) =>
    h("a", { href: roomLink(id, tab), "data-tab": tab }, label),
  );
  const gone = h("div");
  const work = h(
    "section.card.flush.work",
    { hidden: true },
    h("nav.tabs", { "aria-label": "Room" }, links),
    Object.values(panels).map(({ element }) => element),
  );

  autoRefresh(top, signal, async () => {
    let room, usage;
    try {
      [room, usage] = await Promise.all(
        ["get_room", "get_usage"].map((method) => client.call(method, { room: id }, { signal })),
      );
    } catch (error) {
      if (!["room_closed", "room_lost", "not_found"].includes(error.code)) throw error;
      work.hidden = true;
      show(side);
      return [heading(id), errorBox(error)];
    }
    work.hidden = room.state === "closed";
    show(
      gone,
      work.hidden &&
        h("div.card", null, empty("This room is closed.", "Its audit trail says why.")),
    );
    panels.terminal.describe(room);
    show(side, limitsCard(room, usage), doorsCard(room, usage), detailsCard(room));
    return title(client, room);
  });

  function showTab(wanted) {
    const chosen = Object.hasOwn(TABS, wanted) ? wanted : "terminal";
    for (const link of links) link.ariaCurrent = link.dataset.tab === chosen ? "page" : null;
    for (const [tab, { element }] of Object.entries(panels)) element.hidden = tab !== chosen;
    if (chosen === "files") panels.files.open();
  }

  const columns = h(
    "div.room",
    null,
    h("div", null, work, gone, auditTrail(client, signal, id)),
    side,
  );
  return { content: [top, columns], showTab };
}
