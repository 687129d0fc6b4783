// Signs in, and shows the page that the URL's fragment names.
import { approvalsPage } from "./approvals.js";
import { auditPage } from "./audit.js";
import { h, nodesOf, show } from "./dom.js";
import { empty, field, errorBox } from "./components.js";
import { roomPage } from "./room.js";
import { roomsPage } from "./rooms.js";
import { connect } from "./sandroom/client/index.js";
import { databasesPage, snapshotsPage } from "./stores.js";
import { usagePage } from "./usage.js";

const TOKEN = "sandroom-token";
const PAGES = new Map([
  ["rooms", roomsPage],
  ["databases", databasesPage],
  ["snapshots", snapshotsPage],
  ["approvals", approvalsPage],
  ["audit", auditPage],
  ["usage", usagePage],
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

function route() {
  if (!client) return;
  const [, section = "rooms", id, tab] = location.hash.split("/");
  const name = `${section}/${id}`;
  const isFirst = !page;
  if (name === page?.name) return page.showTab?.(tab);
  let title = "Not found";
  for (const link of $("nav").children) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
    if (link.ariaCurrent) title = link.textContent;
  }
  replacePage(name, title, (signal) => {
    if (section !== "rooms" || !id) {
      return PAGES.get(section)?.(client, signal) ?? empty("There is no such page.");
    }
    const { content, showTab } = roomPage(client, signal, id);
    page.showTab = showTab;
    showTab(tab);
    return content;
  });
  if (!isFirst) $("main").focus({ preventScroll: true });
}

function onStatus(status) {
  $("#connection").textContent = STATUSES[status];
  $("#connection").dataset.state = status;
}

async function signIn(token) {
  const connected = await connect(location.origin, token, { onStatus });
  client = connected;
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
  sessionStorage.removeItem(TOKEN);
  showSignIn(reason); // first, so that a shell is hung up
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
