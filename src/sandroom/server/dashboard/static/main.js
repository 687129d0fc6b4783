// Signs in, and shows the page that the URL's fragment names.
import { approvalsPage } from "./approvals.js";
import { auditPage } from "./audit.js";
import { h, nodesOf, show } from "./dom.js";
import { empty, field, errorBox, heading, lacksScope, may } from "./components.js";
import { databasesPage } from "./databases.js";
import { roomPage } from "./room.js";
import { closedRoomsPage, roomsPage } from "./rooms.js";
import { connect } from "./sandroom/client/index.js";
import { snapshotsPage } from "./snapshots.js";
import { cancelUploads } from "./uploads.js";
import { usagePage } from "./usage.js";

const TOKEN = "sandroom-token";
// Each page, with the scope that it needs. That also names its link in the bar.
const PAGES = new Map([
  ["rooms", ["rooms", roomsPage]],
  ["closed", ["rooms", closedRoomsPage]],
  ["databases", ["databases", databasesPage]],
  ["snapshots", ["snapshots", snapshotsPage]],
  ["approvals", ["approvals", approvalsPage]],
  ["audit", ["audit", auditPage]],
  ["usage", ["usage", usagePage]],
]);
const STATUSES = { connected: "Live", reconnecting: "Reconnecting…", disconnected: "Offline" };
const $ = (selector) => document.querySelector(selector);

let client = null;
let page = null; // { name, lifetime, showTab }; `lifetime` is aborted when the page is left

function replacePage(name, title, build) {
  page?.lifetime.abort();
  page = { name, lifetime: new AbortController() };
  document.title = `${title} · Sandroom`;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  $("#alerts").replaceChildren();
  $("nav").hidden = $("#account").hidden = !client;
  $("main").replaceChildren(...nodesOf(build(page.lifetime.signal)));
}

function notFoundPage() {
  const home = h("a", { href: "#/rooms" }, "Go to the rooms");
  return [heading("Not found"), h("div.card", null, empty("There is no such page.", home))];
}

function route() {
  if (!client) return;
  const [path, ...query] = location.hash.split("?");
  const [, first, id, ...tab] = path.split("/");
  const section = first || "rooms";
  const name = `${section}/${id}`;
  const isFirst = !page;
  if (name === page?.name && page.showTab) return page.showTab(...tab);
  const [scope, build] = PAGES.get(section) ?? [];
  let title = "Not found";
  for (const link of $("nav").children) {
    link.ariaCurrent = link.hash === `#/${scope}` ? "page" : null;
    if (link.ariaCurrent) title = link.textContent;
  }
  replacePage(name, title, (signal) => {
    if (!build) return notFoundPage();
    if (section === "rooms" && id) {
      const { content, showTab } = roomPage(client, signal, id);
      page.showTab = showTab;
      showTab(...tab);
      return content;
    }
    if (may(client, scope)) return build(client, signal, new URLSearchParams(query.join("?")));
    return [heading(title), h("div.card", null, lacksScope(client, scope))];
  });
  if (!isFirst) $("main").focus({ preventScroll: true });
}

async function callerOf(token) {
  const reply = await fetch("/whoami", { headers: { Authorization: `Bearer ${token.trim()}` } });
  const { error, ...caller } = await reply.json();
  if (error) throw error;
  return caller;
}

function showCaller({ id, tenant, scopes }) {
  $("#caller").title = `Token ${id}, with the scopes ${scopes.join(", ")}`;
  show(
    $("#caller"),
    h("span.unseen", null, "Signed in as "),
    h("b", null, tenant),
    scopes.includes("operator") && [" ", h("span.chip", null, h("b", null, "operator"))],
  );
}

function onStatus(status) {
  $("#connection").textContent = STATUSES[status];
  $("#connection").dataset.state = status;
}

async function signIn(token) {
  const connected = await connect(location.origin, token, { onStatus });
  connected.caller = await callerOf(token).catch((error) => {
    connected.close();
    throw error;
  });
  client = connected;
  showCaller(client.caller);
  const call = client.call.bind(client);
  client.call = (...request) =>
    call(...request).catch((error) => {
      if (error.code === "unauthorized" && client === connected) signOut(error);
      throw error;
    });
  sessionStorage.setItem(TOKEN, token);
  route();
}

function signOut(reason) {
  const previous = client;
  client = null;
  sessionStorage.clear();
  cancelUploads();
  showSignIn(reason);
  previous.close();
}

// The server's hint is for programs, which send a header.
const explain = (error) =>
  errorBox(error.code === "unauthorized" ? { message: error.message } : error);

function showSignIn(reason) {
  const token = h("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    placeholder: "sr_…",
  });
  const failure = h("div", null, reason && explain(reason));
  const button = h("button.primary", null, "Sign in");
  async function onsubmit(event) {
    event.preventDefault();
    if (button.ariaBusy) return;
    button.ariaBusy = true;
    await signIn(token.value).catch((error) => show(failure, explain(error)));
    button.ariaBusy = null;
  }
  const help = [
    "Make one on the server with ",
    h("code", null, "sandroom token create"),
    ". It is kept only in this tab.",
  ];
  replacePage("sign-in", "Sign in", () =>
    h(
      "form.card.sign-in",
      { onsubmit },
      h("h1", null, "Sign in"),
      field("Token", token),
      h("p.quiet", null, help),
      failure,
      button,
    ),
  );
  token.focus();
}

$("#sign-out").onclick = () => signOut();
addEventListener("hashchange", route);
addEventListener("pagehide", () => page?.lifetime.abort());
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

const storedToken = sessionStorage.getItem(TOKEN);
if (!storedToken) showSignIn();
else {
  signIn(storedToken).catch((error) => {
    if (error.code === "unauthorized") sessionStorage.removeItem(TOKEN);
    showSignIn(error);
  });
}
