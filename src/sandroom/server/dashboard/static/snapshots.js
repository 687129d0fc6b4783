// Snapshots: the tenant's page of them, and a room's own.
import { h } from "./dom.js";
import { ago, clip, size, timestamp, until } from "./format.js";
import {
  action,
  autoRefresh,
  collect,
  confirmRemoval,
  empty,
  heading,
  may,
  openDialog,
  roomLink,
  showNotice,
  table,
} from "./components.js";

const newestFirst = async (client, signal) =>
  (await collect(client.list("list_snapshots", {}, { signal }))).reverse();

export async function takeSnapshot(client, room) {
  const { id } = await client.call("take_snapshot", { room });
  showNotice("Saved as ", h("a.mono", { href: roomLink(room, "snapshots") }, id));
}

export const confirmFork = (client, room) =>
  openDialog({
    title: "Fork this room?",
    body: [
      h("p", null, "A new room starts with its limits, its doors and what a snapshot would hold."),
      room.lease && h("p.warning", null, "The fork has a lease too, which only this tab renews."),
    ],
    verb: "Fork room",
    async submit() {
      location.hash = roomLink((await client.call("fork_room", { room: room.id })).id);
    },
  });

function confirmRestore(client, room, { id, created }) {
  const hasChanges = room.doors.mounts?.some((mount) => !/:r[ow]$/.test(mount));
  const dropChanges = h("input", { type: "checkbox", name: "drop" });
  openDialog({
    title: `Restore ${id}?`,
    body: [
      h(
        "p",
        null,
        "The room goes back to ",
        timestamp(created),
        ". Later files and processes are lost. It keeps its limits, doors and ports.",
      ),
      hasChanges && h("label.check", null, dropChanges, "Drop unapplied changes to its mounts"),
    ],
    verb: "Restore room",
    isDestructive: true,
    async submit({ drop }) {
      await client.call("restore_room", {
        room: room.id,
        snapshot: id,
        drop_changes: Boolean(drop),
      });
      showNotice("Restored ", h("span.mono", null, id));
    },
  });
}

// With `room`, these are its own snapshots.
function snapshotTable(client, snapshots, room) {
  async function startRoom(snapshot) {
    location.hash = roomLink((await client.call("create_room", { snapshot })).id);
  }
  const confirmRemove = (snapshot) =>
    confirmRemoval(
      `Remove ${snapshot}?`,
      "Rooms that started from it go on.",
      "Remove snapshot",
      () => client.call("remove_snapshot", { snapshot }),
    );
  const button = (verb, { id }, work) => action(verb, work, { "aria-label": `${verb} ${id}` });
  const origin = ({ room, wall }) => [
    h("a.mono", { href: roomLink(room) }, room),
    h("small.quiet", null, wall),
  ];
  const row = (snapshot) => [
    snapshot.id,
    [
      h("span.name.mono", null, snapshot.id),
      h(
        "small.quiet",
        null,
        snapshot.name && `${clip(snapshot.name, 80)} · `,
        snapshot.captures.join(", "),
      ),
    ],
    ...(room ? [] : [origin(snapshot)]),
    size(snapshot.size),
    [ago(snapshot.created), h("small.quiet", null, `expires ${until(snapshot.expires)}`)],
    h(
      "div.actions",
      null,
      room &&
        room.state !== "closed" &&
        button("Restore", snapshot, () => confirmRestore(client, room, snapshot)),
      may(client, "rooms") &&
        action("Start a room", () => startRoom(snapshot.id), {
          title: "A new room from this snapshot, with default limits and no doors",
        }),
      button("Remove", snapshot, () => confirmRemove(snapshot.id)),
    ),
  ];
  const columns = [
    ["Snapshot"],
    ...(room ? [] : [["Of room"]]),
    ["Size", "number"],
    ["Taken", "tight"],
    ["", "end"],
  ];
  return table(columns, snapshots.map(row));
}

// `latest` gives the room as it was last described.
export function snapshotsPanel(client, id, latest) {
  const element = h("div.listing");
  const open = (signal) =>
    autoRefresh(element, signal, async () => {
      const isOwn = (snapshot) => snapshot.room === id || snapshot.id === latest().origin?.id;
      const snapshots = (await newestFirst(client, signal)).filter(isOwn);
      if (snapshots.length) return snapshotTable(client, snapshots, latest());
      if (latest().state === "closed") return empty("This room left no snapshots.");
      return empty(
        "This room has no snapshots.",
        "Take one to go back to later, or to start other rooms from.",
        action("Take a snapshot", () => takeSnapshot(client, id), { class: "primary" }),
      );
    });
  return { element, open };
}

export const snapshotsPage = (client, signal) => [
  heading("Snapshots", "Saved rooms. One that starts from here has default limits and no doors."),
  autoRefresh(h("section.card.flush", { "aria-label": "Snapshots" }), signal, async () => {
    const snapshots = await newestFirst(client, signal);
    if (!snapshots.length) return empty("There are no snapshots.", "Take one from a room's page.");
    return snapshotTable(client, snapshots, null);
  }),
];
