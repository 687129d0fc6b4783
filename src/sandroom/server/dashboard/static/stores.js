// The lists of databases and of snapshots.
import { h } from "./dom.js";
import { ago, size, until } from "./format.js";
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

const limit = (bytes) => (bytes === null ? "no limit" : size(bytes));

export function databasesPage(client, signal) {
  const openDatabaseDialog = () =>
    openDialog({
      title: "New database",
      body: field(
        "Engine",
        select("engine", ["postgres", "sqlite", "duckdb"]),
        "The first of each engine may take a while to install.",
      ),
      verb: "Create",
      submit: (fields) => client.call("create_database", fields),
    });
  const confirmClose = (id) =>
    confirmRemoval(`Close ${id}?`, "Its data is lost.", "Close database", () =>
      client.call("close_database", { database: id }),
    );
  const row = ({ id, engine, version, state, enforced }) => [
    id,
    h("a.name.mono", { href: roomLink(id) }, id),
    [engine, " ", h("span.quiet", null, version)],
    stateOf(state),
    limit(enforced.memory),
    limit(enforced.disk),
    action("Close", () => confirmClose(id), { "aria-label": `Close ${id}` }),
  ];
  const columns = [["Database"], ["Engine"], ["State"], ["Memory"], ["Disk"], ["", "end"]];
  const list = autoRefresh(h("section.card.flush"), signal, async () => {
    const databases = await collect(client.list("list_databases", {}, { signal }));
    return databases.length
      ? table(columns, databases.reverse().map(row))
      : empty("No databases are open.");
  });
  const create = action("New database", openDatabaseDialog, { class: "primary" });
  return [heading("Databases", "Each is disposable, and runs in a room of its own.", create), list];
}

export function snapshotsPage(client, signal) {
  async function restore(snapshot) {
    location.hash = roomLink((await client.call("create_room", { snapshot })).id);
  }
  const confirmRemove = (snapshot) =>
    confirmRemoval(
      `Remove ${snapshot}?`,
      "Rooms that started from it go on.",
      "Remove snapshot",
      () => client.call("remove_snapshot", { snapshot }),
    );
  const row = ({ id, room, ...snapshot }) => [
    id,
    h("span.name.mono", null, id),
    [h("a.mono", { href: roomLink(room) }, room), h("small.quiet", null, snapshot.wall)],
    snapshot.captures.join(", "),
    size(snapshot.size),
    [ago(snapshot.created), h("small.quiet", null, `expires ${until(snapshot.expires)}`)],
    h(
      "div.actions",
      null,
      action("Start a room", () => restore(id)),
      action("Remove", () => confirmRemove(id), { "aria-label": `Remove ${id}` }),
    ),
  ];
  const columns = [
    ["Snapshot"],
    ["Of room"],
    ["Holds"],
    ["Size", "number"],
    ["Taken"],
    ["", "end"],
  ];
  const list = autoRefresh(h("section.card.flush"), signal, async () => {
    const snapshots = await collect(client.list("list_snapshots", {}, { signal }));
    if (!snapshots.length) return empty("There are no snapshots.", "Take one from a room's page.");
    return table(columns, snapshots.reverse().map(row));
  });
  return [
    heading("Snapshots", "Saved rooms. One that starts from here has default limits and no doors."),
    list,
  ];
}
