// The processes that were spawned in a room, to attach to or to end.
import { h } from "./dom.js";
import { clip, size } from "./format.js";
import { action, autoRefresh, collect, confirmRemoval, empty, table } from "./components.js";
import { isAsleep } from "./rooms.js";

export const SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];
const COLUMNS = [
  ["Process", "tight"],
  ["Command", "wide"],
  ["State", "tight"],
  ["Output", "number"],
  ["", "end"],
];

export const isRunning = (process) => process.exit_code === null;

export function commandOf({ command }) {
  const text = [command].flat().join(" ");
  return text === SHELL.join(" ") ? "shell" : clip(text, 300);
}

export const listProcesses = (client, room, signal) =>
  collect(client.list("list_processes", { room }, { signal }));

export const confirmEnd = (client, room, process) =>
  confirmRemoval(
    `End ${process.id}?`,
    [h("code", null, commandOf(process)), " is killed, with everything that it started."],
    "End process",
    () => client.call("signal", { room, process: process.id }),
  );

// `attach` shows a process in the terminal.
export function processesPanel(client, id, attach) {
  const element = h("div.listing");

  function row(process) {
    const verb = isRunning(process) && process.pty ? "Attach" : "Output";
    return [
      process.id,
      [h("span.name.mono", null, process.id), h("span.quiet", null, ` pid ${process.pid}`)],
      h("code", null, commandOf(process)),
      isRunning(process)
        ? h("span.state", { "data-state": "running" }, "running")
        : h("span.state", null, `exit code ${process.exit_code}`),
      size(process.output_end),
      h(
        "div.actions",
        null,
        action(verb, () => attach(process.id), { "aria-label": `${verb} ${process.id}` }),
        isRunning(process) &&
          action("End", () => confirmEnd(client, id, process), {
            "aria-label": `End ${process.id}`,
          }),
      ),
    ];
  }

  function open(signal) {
    let mayWake = false;
    autoRefresh(element, signal, async () => {
      if (!(await isAsleep(client, id, signal))) mayWake = false;
      else if (!mayWake) {
        return empty(
          "This room is asleep.",
          "If it sleeps on disk, listing its processes starts it.",
          action("List its processes", () => (mayWake = true), { class: "primary" }),
        );
      }
      const processes = (await listProcesses(client, id, signal)).reverse();
      if (!processes.length) {
        return empty("Nothing has been spawned.", "Shells and background commands appear here.");
      }
      return table(COLUMNS, processes.sort((a, b) => isRunning(b) - isRunning(a)).map(row));
    });
  }

  return { element, open };
}
