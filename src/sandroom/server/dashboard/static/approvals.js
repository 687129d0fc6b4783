// The calls to host functions that wait for approval.
import { action, autoRefresh, empty, field, heading, openDialog, roomLink, table } from "./components.js";
import { h } from "./dom.js";
import { ago } from "./format.js";

const MOST_SHOWN = 50;
const COLUMNS = [["Asked", "tight"], ["Room", "tight"], ["Call", "wide"], ["", "tight"]];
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

export const approvalsPage = (client, signal) => [
  heading("Approvals", "Calls to host functions that do not run until you approve them."),
  autoRefresh(h("section.card.flush", { "aria-label": "Approvals" }), signal, async () => {
    const page = await client.call("list_approvals", { page_size: MOST_SHOWN }, { signal });
    if (!page.items.length) return empty("No call is waiting.");
    return [
      table(COLUMNS, page.items.map((call) => row(client, call))),
      page.next && h("div.footer", null, `These are the oldest ${MOST_SHOWN}.`),
    ];
  }),
];
