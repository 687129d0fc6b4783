// The calls to host functions that wait for approval.
import {
  action,
  autoRefresh,
  card,
  empty,
  field,
  heading,
  may,
  openDialog,
  roomLink,
  scopeNote,
  table,
} from "./components.js";
import { h } from "./dom.js";
import { ago } from "./format.js";

const MOST_SHOWN = 50;
const COLUMNS = [
  ["Asked", "tight"],
  ["Room", "tight"],
  ["Call", "wide"],
  ["", "tight"],
];
// With these, two texts that differ could look the same.
const UNSEEN = /[\p{Cf}\p{Default_Ignorable_Code_Point}\p{Zl}\p{Zp}]/gu;

// All of the arguments, as JSON with every digit. Nothing is cut, since all of it will run.
function textOf(values) {
  const exact = (_, value) => (typeof value === "bigint" ? JSON.rawJSON(`${value}`) : value);
  const escaped = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return JSON.stringify(values, exact, 2).replace(UNSEEN, escaped);
}

function row(client, { id, room, name, arguments: values, created }) {
  const target = { room, call: id };
  const deny = () =>
    openDialog({
      title: `Deny ${name}?`,
      body: field("Reason", h("input", { name: "reason", maxlength: 1000 }), "The code is told."),
      verb: "Deny",
      submit: ({ reason }) => client.call("deny_call", { ...target, reason }),
    });
  // Rows move as other calls come and go, so a click alone could approve the wrong one.
  const approve = () =>
    openDialog({
      title: `Approve ${name}?`,
      body: h("pre.arguments", null, textOf(values)),
      verb: "Approve",
      isDestructive: true,
      submit: () => client.call("approve_call", target),
    });
  return [
    id,
    ago(created),
    h("a.mono", { href: roomLink(room) }, room),
    [h("code", null, name), h("pre.arguments", null, textOf(values))],
    h("div.actions", null, action("Approve", approve), action("Deny", deny)),
  ];
}

// Gives the table of one room's calls, or with null the tenant's. It gives nothing if none waits.
async function pendingCalls(client, signal, room) {
  const page = await client.call("list_approvals", { room, page_size: MOST_SHOWN }, { signal });
  const columns = room ? COLUMNS.toSpliced(1, 1) : COLUMNS;
  const rows = page.items.map((call) => row(client, call));
  return (
    rows.length > 0 && [
      table(columns, room ? rows.map((cells) => cells.toSpliced(2, 1)) : rows),
      page.next && h("div.footer", null, `These are the oldest ${MOST_SHOWN}.`),
    ]
  );
}

export async function roomApprovals(client, signal, room) {
  const title = "Waiting for approval";
  if (!may(client, "approvals")) return card("Approvals", scopeNote("approvals"));
  const calls = await pendingCalls(client, signal, room);
  const top = h("div.toolbar", null, h("h2", null, title));
  return calls && h("section.card.flush.pending", { "aria-label": title }, top, calls);
}

export const approvalsPage = (client, signal) => [
  heading("Approvals", "Calls to host functions that do not run until you approve them."),
  autoRefresh(
    h("section.card.flush", { "aria-label": "Approvals" }),
    signal,
    async () => (await pendingCalls(client, signal, null)) || empty("No call is waiting."),
  ),
];
