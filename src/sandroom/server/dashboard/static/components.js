// The components that the pages share.
import { h, show } from "./dom.js";

const REFRESH_SECONDS = 2;
const refreshes = new EventTarget();

export const refreshAll = () => refreshes.dispatchEvent(new Event("refresh"));
document.addEventListener("visibilitychange", () => document.hidden || refreshAll());

export const roomLink = (id, tab) => `#/rooms/${encodeURIComponent(id)}${tab ? `/${tab}` : ""}`;

export const heading = (title, about, ...actions) =>
  h(
    "div.heading",
    null,
    h("div", null, h("h1", null, title), h("p.quiet", null, about)),
    h("div.actions", null, actions),
  );

export const card = (title, ...children) =>
  h("section.card", { "aria-label": title, "data-key": title }, h("h2", null, title), children);

export const empty = (title, ...more) =>
  h(
    "div.empty",
    null,
    h("strong", null, title),
    more.map((part) => (part instanceof Node ? part : h("p", null, part))),
  );

export const may = (client, scope) => client.caller.scopes.includes(scope);

export const scopeNote = (scope) => h("p.quiet", null, `This token lacks the '${scope}' scope.`);

// Stands in for a page or a tab that the token may not use.
export function lacksScope(client, scope) {
  const { tenant, scopes } = client.caller;
  const command = `sandroom token create --tenant ${tenant} --scope ${[...scopes, scope].join(",")}`;
  return empty(
    `This token lacks the '${scope}' scope.`,
    `Its scopes: ${scopes.join(", ") || "none"}. The server's operator can make another:`,
    h("code", null, command),
  );
}

export const stateOf = (state) => h("span.state", { "data-state": state }, state);

export const definitionList = (pairs) =>
  h(
    "dl.facts",
    null,
    pairs.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]),
  );

// A column is [its heading, its class]. A row is [its key, ...its cells].
export function table(columns, rows) {
  const cell = (tag, index, ...rest) =>
    h([tag, columns[index][1]].filter(Boolean).join("."), ...rest);
  const head = columns.map(([name], index) =>
    cell("th", index, { scope: "col" }, name || h("span.unseen", null, "Actions")),
  );
  const body = rows.map(([key, ...cells]) =>
    h(
      "tr",
      { "data-key": key },
      cells.map((content, index) =>
        cell("td", index, { "data-label": columns[index][0] }, content),
      ),
    ),
  );
  return h("table", null, h("thead", null, h("tr", null, head)), h("tbody", null, body));
}

// A group of buttons, of which one is pressed.
export function toggleGroup(label, names, chosen, choose) {
  const press = (name) => {
    for (const each of buttons) each.ariaPressed = each.textContent === name;
    choose(name);
  };
  const buttons = names.map((name) =>
    h("button", { "aria-pressed": `${name === chosen}`, onclick: () => press(name) }, name),
  );
  return h("div.choice", { role: "group", "aria-label": label }, buttons);
}

export function errorBox(error) {
  const title = error.code === "forbidden" ? "This token may not do that." : "That did not work.";
  return h(
    "div.problem",
    { role: "alert", "data-key": "problem" },
    h("strong", null, title),
    h("p", null, error.message),
    error.hint && h("p.quiet", null, error.hint),
  );
}

// Keeps `place` showing what `render` gives, until the signal. A hidden tab asks for nothing.
export function autoRefresh(place, signal, render, seconds = REFRESH_SECONDS) {
  let timer = null;
  let latestRequest = 0;
  async function refresh() {
    const request = ++latestRequest;
    clearTimeout(timer);
    const content = await render().catch(errorBox);
    if (request !== latestRequest || signal.aborted) return;
    show(place, content);
    timer = setTimeout(() => document.hidden || refresh(), seconds * 1000);
  }
  refreshes.addEventListener("refresh", refresh, { signal });
  signal.addEventListener("abort", () => clearTimeout(timer));
  show(place, h("p.loading", { "data-key": "loading" }, "Loading…"));
  refresh();
  return place;
}

function showAlert(alert) {
  alert.append(h("button", { onclick: () => alert.remove() }, "Dismiss"));
  document.querySelector("#alerts").replaceChildren(alert);
}

export const showNotice = (...news) =>
  showAlert(h("div.card", { role: "status" }, h("p", null, news)));
// An aborted call is not reported, since that happens only when its page has been left.
export const showError = (error) => error.name === "AbortError" || showAlert(errorBox(error));

// A button that ignores clicks while its work is running, and shows an error if that fails.
export function action(label, work, attributes) {
  async function onclick({ currentTarget: button }) {
    if (button.ariaBusy) return;
    button.ariaBusy = true;
    await (async () => work())().catch(showError);
    button.ariaBusy = null;
    refreshAll();
  }
  return h("button", { type: "button", ...attributes, onclick }, label);
}

export const field = (label, control, help) =>
  h("label.field", null, h("span", null, label), control, help && h("small.quiet", null, help));

export const select = (name, options) =>
  h(
    "select",
    { name },
    options.map((option) => h("option", null, option)),
  );

// A dialog that stays open, with the error, until `submit` succeeds with its fields.
// `otherVerb` names a second button that submits, and sets the field `other`.
export function openDialog({ title, body, verb, otherVerb, isDestructive, submit }) {
  const failure = h("div");
  const confirm = h(isDestructive ? "button.danger" : "button.primary", null, verb);
  const other = otherVerb && h("button", { name: "other", value: "yes" }, otherVerb);
  const cancel = h(
    "button",
    { type: "button", autofocus: isDestructive, onclick: () => dialog.close() },
    "Cancel",
  );
  async function onsubmit(event) {
    event.preventDefault();
    if (confirm.ariaBusy) return;
    confirm.ariaBusy = true;
    try {
      await submit(Object.fromEntries(new FormData(event.target, event.submitter)));
      dialog.close();
    } catch (error) {
      if (dialog.open) show(failure, errorBox(error));
      else showError(error);
    }
    confirm.ariaBusy = null;
    refreshAll();
  }
  const form = h(
    "form",
    { onsubmit },
    h("h2", null, title),
    body,
    failure,
    h("div.actions", null, cancel, other, confirm),
  );
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}

export const confirmRemoval = (title, warning, verb, submit) =>
  openDialog({ title, body: h("p", null, warning), verb, isDestructive: true, submit });

export async function collect(items) {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}
