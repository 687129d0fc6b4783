// The list of databases.
import { h } from "./dom.js";
import { size } from "./format.js";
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
