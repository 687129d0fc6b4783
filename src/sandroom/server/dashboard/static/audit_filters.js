// The form that searches the audit trail. Its filters are a URL's query, with times in UTC.
import { field, toggleGroup } from "./components.js";
import { h } from "./dom.js";
import { isoTime, now } from "./format.js";
import { midnight } from "./periods.js";

// The types of event that each button asks for. A type stands for those under it too.
const KINDS = {
  All: "",
  Denied: "network.denied,function.denied,approval.denied",
  Commands: "exec,run,process",
  Network: "network",
  Files: "file",
};
const TIMES = {
  "Last hour": () => [now() - 3600, null],
  Today: () => [midnight(), null],
  Yesterday: () => [midnight(-1), midnight()],
  "Any time": () => [null, null],
};
const ROOM_ID = /^rm-[0-9a-f]+$/;

export const kindButtons = (type, choose) =>
  toggleGroup(
    "Kind of event",
    Object.keys(KINDS),
    Object.keys(KINDS).find((name) => KINDS[name] === type),
    (name) => choose(KINDS[name]),
  );

function secondsIn(query, name) {
  if (!query.get(name)) return undefined;
  const time = Date.parse(query.get(name));
  if (Number.isNaN(time)) throw new Error(`The address has no valid time as '${name}'.`);
  return Math.max(time / 1000, 0);
}

// Gives the parameters of list_events.
export function searchOf(query) {
  const room = query.get("room")?.trim() || undefined;
  return {
    [ROOM_ID.test(room) ? "room" : "room_name"]: room,
    type: query.get("type") || undefined,
    text: query.get("text") || undefined,
    since: secondsIn(query, "since"),
    until: secondsIn(query, "until"),
  };
}

// The value of a datetime-local input, which is in the viewer's time zone.
function localTime(milliseconds) {
  const offset = new Date(milliseconds).getTimezoneOffset() * 60_000;
  return new Date(milliseconds - offset).toJSON()?.slice(0, 16) ?? "";
}

export function searchForm(query, search) {
  const words = (name, placeholder) =>
    h("input", { name, placeholder, type: "search", value: query.get(name), maxlength: 1000 });
  const time = (name) =>
    h("input", { name, type: "datetime-local", value: localTime(Date.parse(query.get(name))) });
  const [room, type] = [words("room", "name or id"), words("type", "exec, network…")];
  const text = words("text", "a host, a command, a path…");
  const times = [time("since"), time("until")];

  function submit() {
    const filters = [
      ...[room, type, text].map(({ name, value }) => [name, value]),
      ...times.map(({ name, value }) => [name, value && isoTime(Date.parse(value) / 1000)]),
    ];
    const name = Object.keys(KINDS).find((name) => KINDS[name] === type.value);
    for (const button of kinds.children) button.ariaPressed = button.textContent === name;
    search(new URLSearchParams(filters.filter(([, value]) => value)));
  }
  const kinds = kindButtons(type.value, (types) => {
    type.value = types;
    submit();
  });
  function setTimes(name) {
    for (const [index, time] of TIMES[name]().entries()) {
      times[index].value = time ? localTime(time * 1000) : "";
    }
    submit();
  }
  const shortcuts = Object.keys(TIMES).map((name) =>
    h("button", { onclick: () => setTimes(name) }, name),
  );
  function onsubmit(event) {
    event.preventDefault();
    submit();
  }
  return h(
    "search.card",
    null,
    h(
      "form.filters",
      { onsubmit, spellcheck: "false", autocomplete: "off" },
      [field("Text", text), field("Room", room), field("Type", type)],
      [field("From", times[0]), field("Before", times[1])],
      h("button.primary", null, "Search"),
    ),
    h("div.shortcuts", null, kinds, h("div", { role: "group", "aria-label": "When" }, shortcuts)),
  );
}
