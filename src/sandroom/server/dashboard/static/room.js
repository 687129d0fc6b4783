// One room, open or closed. Nothing here wakes it, until its terminal or its files are asked for.
import { roomApprovals } from "./approvals.js";
import { auditTrail } from "./audit.js";
import { h, show, escapeInvisible } from "./dom.js";
import { filesPanel } from "./files.js";
import { ago, timestamp, until } from "./format.js";
import {
  action,
  autoRefresh,
  card,
  errorBox,
  heading,
  lacksScope,
  may,
  roomLink,
  scopeNote,
  stateOf,
} from "./components.js";
import { portsCard } from "./ports.js";
import { processesPanel } from "./processes.js";
import { detailsCard, doorsCard, limitsCard, usedCard } from "./room_cards.js";
import { confirmClose, nameOf, runsProcesses, whyClosed } from "./rooms.js";
import { confirmFork, snapshotsPanel, takeSnapshot } from "./snapshots.js";
import { terminalPanel } from "./terminal.js";

const GONE = ["room_closed", "room_lost", "not_found"];
const isOpen = (room) => room.state !== "closed";
const hasProcesses = (room) => isOpen(room) && runsProcesses(room.enforced);
const TABS = [
  { name: "terminal", label: "Terminal", scope: "exec", fits: isOpen },
  { name: "files", label: "Files", scope: "files", fits: isOpen },
  { name: "processes", label: "Processes", scope: "exec", fits: hasProcesses },
  { name: "snapshots", label: "Snapshots", scope: "snapshots", fits: () => true },
];

function openHeading(client, room) {
  const about = [
    stateOf(room.state),
    h("span.mono", null, room.id),
    h("span", null, room.enforced.wall),
    h("span", null, `started ${ago(room.created)}`),
    h("span", null, `closes ${until(room.expires)}`),
  ];
  return heading(
    nameOf(room),
    about,
    may(client, "snapshots") && action("Snapshot", () => takeSnapshot(client, room.id)),
    action("Fork", () => confirmFork(client, room)),
    action("Close", () => confirmClose(client, room, () => (location.hash = "#/rooms"))),
  );
}

const closedHeading = (room) => [
  heading(nameOf(room), [
    stateOf(room.lost ? "lost" : "closed"),
    h("span.mono", null, room.id),
    room.wall && h("span", null, room.wall),
    room.created && h("span", null, "started ", timestamp(room.created)),
    room.closed && h("span", null, "ended ", timestamp(room.closed)),
  ]),
  h("p.banner", null, h("strong", null, "This room is closed. "), whyClosed(room)),
];

// Describes a room that is open, or else from the audit log.
async function describe(client, signal, id) {
  const call = (method) => client.call(method, { room: id }, { signal });
  let failure;
  try {
    const [room, usage] = await Promise.all([call("get_room"), call("get_usage")]);
    if (isOpen(room)) return { ...room, usage };
    const [recorded] = (await call("list_closed_rooms")).items; // none, while it is closing
    return { ...room, usage, ...recorded };
  } catch (error) {
    if (!GONE.includes(error.code)) throw error;
    failure = error;
  }
  const [recorded] = (await call("list_closed_rooms")).items;
  if (!recorded) throw failure;
  return { ...recorded, state: "closed" };
}

// The tabs. Only the one that is shown asks the server for anything, but a terminal stays attached.
function workArea(client, signal, id, latest) {
  const terminal = terminalPanel(client, signal, id, latest);
  function attach(process) {
    terminal.choose(process);
    location.hash = roomLink(id, "terminal");
  }
  const panels = {
    terminal,
    files: filesPanel(client, id),
    processes: processesPanel(client, id, attach),
    snapshots: snapshotsPanel(client, id, latest),
  };
  const links = h("nav.tabs", { "aria-label": "Room" });
  const refusal = h("div");
  const elements = Object.values(panels).map(({ element }) => element);
  let lifetime = null; // of the tab that is shown
  signal.addEventListener("abort", () => lifetime?.abort());

  function showTab(wanted, ...rest) {
    const tabs = TABS.filter(({ fits }) => fits(latest()));
    const chosen = tabs.find(({ name }) => name === wanted) ?? tabs[0];
    const link = ({ name, label }) =>
      h("a", { href: roomLink(id, name), "aria-current": name === chosen.name && "page" }, label);
    show(links, tabs.map(link));
    const panel = may(client, chosen.scope) && panels[chosen.name];
    for (const element of elements) element.hidden = element !== panel.element;
    show(refusal, !panel && lacksScope(client, chosen.scope));
    if (!isOpen(latest())) terminal.forget();
    lifetime?.abort();
    lifetime = new AbortController();
    if (panel) panel.open(lifetime.signal, rest);
  }

  return {
    element: h("section.card.flush.work", { hidden: true }, links, refusal, elements),
    showTab,
  };
}

// `showTab` takes the parts of the URL that follow the room's id.
export function roomPage(client, signal, id) {
  const trail = may(client, "audit")
    ? auditTrail(client, signal, id)
    : card("Audit trail", scopeNote("audit"));
  if (!may(client, "rooms")) {
    const refusal = h("div.card", null, lacksScope(client, "rooms"));
    return { content: [heading(id), refusal, trail], showTab() {} };
  }
  let room = null;
  let route = [];
  const work = workArea(client, signal, id, () => room);
  const approvals = h("div.stack");
  const side = h("aside", { "aria-label": "About this room" });

  function showTab(...parts) {
    route = parts;
    if (room) work.showTab(...route);
  }

  function take(described) {
    const hasOtherTabs = !room || isOpen(room) !== isOpen(described);
    room = described;
    document.title = `${escapeInvisible(nameOf(room))} · Sandroom`;
    work.element.hidden = false;
    if (hasOtherTabs) work.showTab(...route);
  }

  const top = autoRefresh(h("div.stack"), signal, async () => {
    try {
      if (!room?.closed) take(await describe(client, signal, id));
    } catch (error) {
      if (GONE.includes(error.code)) work.element.hidden = side.hidden = true;
      return [heading(room ? nameOf(room) : id), errorBox(error)];
    }
    const shown = room;
    const { usage } = shown;
    side.hidden = false;
    if (!isOpen(shown)) {
      show(approvals);
      const doors = shown.created && doorsCard(shown, usage); // unknown once its start has expired
      show(side, usage && usedCard(usage), doors, detailsCard(shown));
      return closedHeading(shown);
    }
    const [ports, pending] = await Promise.all([
      hasProcesses(shown) && portsCard(client, signal, shown).catch(errorBox),
      shown.doors.functions && roomApprovals(client, signal, id).catch(errorBox),
    ]);
    show(approvals, pending);
    show(side, ports, limitsCard(shown, usage), doorsCard(shown, usage), detailsCard(shown));
    return openHeading(client, shown);
  });

  const columns = h("div.room", null, h("div", null, approvals, work.element, trail), side);
  return { content: [top, columns], showTab };
}
