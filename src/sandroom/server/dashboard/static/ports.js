// A room's exposed ports, as links to their previews.
import { h } from "./dom.js";
import {
  action,
  card,
  confirmRemoval,
  field,
  may,
  openDialog,
  scopeNote,
  showNotice,
} from "./components.js";

function openExposeDialog(client, room) {
  const input = h("input", { name: "port", type: "number", min: 1, max: 65535, required: true });
  openDialog({
    title: "Expose a port",
    body: field("Port", input, "You get a link to it. Anyone who has the link can use the port."),
    verb: "Expose",
    submit: ({ port }) => client.call("expose", { room, port: Number(port) }),
  });
}

function item(client, room, { port, url }) {
  const unexpose = () =>
    confirmRemoval(
      `Unexpose port ${port}?`,
      "Its connections are cut, and its link stops working for good.",
      "Unexpose port",
      () => client.call("unexpose", { room, port }),
    );
  const copy = () =>
    navigator.clipboard.writeText(url).then(() => showNotice("The link is copied."));
  return h(
    "li",
    { "data-key": port },
    h(
      "a.name.external",
      { href: url, target: "_blank", rel: "noopener noreferrer" },
      `Port ${port}`,
    ),
    h(
      "div.actions",
      null,
      navigator.clipboard &&
        action("Copy link", copy, { "aria-label": `Copy link to port ${port}` }),
      action("Unexpose", unexpose, { "aria-label": `Unexpose ${port}` }),
    ),
  );
}

export async function portsCard(client, signal, { id, doors: { ports = [] } }) {
  if (!may(client, "doors")) {
    return card("Ports", h("p", null, ports.join(", ") || "None is exposed."), scopeNote("doors"));
  }
  const exposed = ports.length ? await client.call("list_ports", { room: id }, { signal }) : [];
  return card(
    "Ports",
    action("Expose a port", () => openExposeDialog(client, id), { class: "corner" }),
    exposed.length
      ? h(
          "ul.ports",
          null,
          exposed.map((each) => item(client, id, each)),
        )
      : h("p.quiet", null, "None is exposed."),
  );
}
