// The audit trail, newest first: a search of the tenant's, or one room's.
import { eventTable } from "./audit_events.js";
import { kindButtons, searchForm, searchOf } from "./audit_filters.js";
import { action, autoRefresh, empty, heading, showNotice } from "./components.js";
import { saveCsv } from "./csv.js";
import { h } from "./dom.js";
import { count, isoTime, plural } from "./format.js";

const MAX_EXPORTED = 100_000;

// Shows a search's first page, and more on request. The page is kept up to date, unless that
// could mean reading the whole trail again, or would move older events that are being read.
function results(client, signal, query, { pageSize, showsRooms }) {
  let shown = null; // a promise of { items, next }
  let isLive = false;
  const pageAt = (cursor) =>
    client.call(
      "list_events",
      { ...searchOf(query), newest_first: true, page_size: pageSize, cursor },
      { signal },
    );

  async function showOlder({ items, next }) {
    isLive = false;
    const older = await pageAt(next);
    shown = Promise.resolve({ items: [...items, ...older.items], next: older.next });
  }

  async function render() {
    if (!shown) {
      const search = searchOf(query);
      isLive = !search.text && !search.room_name;
    }
    if (isLive || !shown) shown = pageAt();
    const page = await shown;
    if (!page.items.length) {
      const isFiltered = [...query.keys()].some((name) => showsRooms || name !== "room");
      return empty(isFiltered ? "No event matches." : "Nothing is recorded here yet.");
    }
    const summary = `${page.next ? "The newest" : "All"} ${plural(page.items.length, "event")}.`;
    return [
      eventTable(page.items, showsRooms),
      h(
        "div.footer",
        null,
        h("span.quiet", null, summary, !isLive && " New ones are not being added."),
        page.next && action("Show older", () => showOlder(page)),
      ),
    ];
  }
  return autoRefresh(h("div"), signal, render);
}

// Gives an element, and a function that shows a search in it and cancels the one before.
function resultsPlace(client, signal, options) {
  const place = h("div");
  let current = null;
  function search(query) {
    current?.abort();
    current = new AbortController();
    const lifetime = AbortSignal.any([signal, current.signal]);
    place.replaceChildren(results(client, lifetime, query, options));
  }
  return [place, search];
}

export function auditTrail(client, signal, room) {
  const [place, search] = resultsPlace(client, signal, { pageSize: 25, showsRooms: false });
  const link = h("a", null, "Search");
  function choose(type) {
    const query = new URLSearchParams(type ? { room, type } : { room });
    link.href = `#/audit?${query}`;
    search(query);
  }
  choose("");
  const tools = h("div.shortcuts", null, kindButtons("", choose), link);
  return h(
    "section.card.flush.trail",
    { "aria-label": "Audit trail" },
    h("div.toolbar", null, h("h2", null, "Audit trail"), tools),
    place,
  );
}

async function download(client, signal, query) {
  const rows = [["time", "room", "room_name", "type", "detail"]];
  const params = { ...searchOf(query), newest_first: true };
  for await (const event of client.list("list_events", params, { signal })) {
    if (rows.length > MAX_EXPORTED) {
      showNotice(`The file has the newest ${count(MAX_EXPORTED)}. Set Before to get older ones.`);
      break;
    }
    const { time, room, room_name, type, detail } = event;
    rows.push([isoTime(time), room, room_name, type, JSON.stringify(detail)]);
  }
  saveCsv("audit.csv", rows);
}

export function auditPage(client, signal, query) {
  const [place, search] = resultsPlace(client, signal, { pageSize: 100, showsRooms: true });
  const form = searchForm(query, (changed) => {
    if (`${changed}` !== `${query}`) history.pushState(null, "", `#/audit?${changed}`);
    search((query = changed));
  });
  search(query);
  return [
    heading(
      "Audit",
      `What the rooms of ${client.caller.tenant} did, and what they were denied.`,
      action("Download CSV", () => download(client, signal, query)),
    ),
    form,
    h("section.card.flush.trail", { "aria-label": "Events" }, place),
  ];
}
