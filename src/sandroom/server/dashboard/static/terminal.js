// A terminal on one of a room's processes. The process outlives the page, and the room keeps its
// output, so the tab only has to remember which one it showed.
import { h, show } from "./dom.js";
import { action, autoRefresh, empty } from "./components.js";
import { commandOf, confirmEnd, isRunning, listProcesses, SHELL } from "./processes.js";
import { isAsleep, runsProcesses } from "./rooms.js";
import { concat } from "./sandroom/bytes.js";
import { openScreen } from "./screen.js";

const MOST_BEHIND = 1 << 20; // older output would only be drawn to scroll out of the scrollback
const MOST_OFFERED = 5;
const PASSING = ["connection_lost", "unavailable", "rate_limited"]; // so it attaches again by itself

// One write at a time, so that keys keep their order. Output can make the terminal type replies,
// so what waits for a process that is not reading is bounded.
function orderedWriter(write) {
  let waiting = "";
  let isWriting = false;
  return async (text) => {
    if (waiting.length < 1 << 20) waiting += text;
    if (isWriting) return;
    isWriting = true;
    while (waiting) {
      const keys = waiting;
      waiting = "";
      await write(keys).catch(() => {}); // the reader tells why a process has gone
    }
    isWriting = false;
  };
}

// Joins a terminal to a process until that ends. `describe` gives the process as it is now.
async function follow(terminal, process, call, describe) {
  const draw = (bytes) => new Promise((resolve) => terminal.write(bytes, resolve));
  const resize = () =>
    call("resize", { rows: terminal.rows, columns: terminal.cols }).catch(() => {});
  // Old output may hold questions to the terminal, whose answers would be typed into the shell.
  function goLive() {
    if (process.pty && isRunning(process)) {
      terminal.onData(orderedWriter((data) => call("write_input", { data })));
      terminal.onResize(resize);
      resize();
    }
    // What is being typed into a field must not go on in a shell.
    if (!document.activeElement.matches("input, select")) terminal.focus();
  }

  const liveFrom = process.output_end;
  let offset = Math.max(liveFrom - MOST_BEHIND, 0);
  let isLive = liveFrom === 0;
  if (isLive) goLive();
  for (;;) {
    const read = await call("read_output", { offset, peek: true });
    const bytes = concat(read.pieces.map(([, piece]) => piece));
    const old = Math.max(liveFrom - (read.offset - bytes.length), 0);
    if (!isLive) {
      await draw(bytes.subarray(0, old));
      isLive = read.offset >= liveFrom;
      if (isLive) goLive();
    }
    await draw(bytes.subarray(old));
    if (read.ended) return;
    offset = read.offset;
    if (bytes.length >= MOST_BEHIND) {
      offset = Math.max(offset, ((await describe())?.output_end ?? 0) - MOST_BEHIND);
    }
  }
}

// `latest` gives the room as it was last described.
export function terminalPanel(client, pageSignal, id, latest) {
  const notice = h("div.notice");
  const screen = h("div.screen.mono");
  const footer = h("div.footer");
  const view = h("div", { hidden: true }, screen, footer);
  const memory = `sandroom-terminal ${id}`;
  let attachment = null; // aborted when the terminal lets go of its process
  let trouble = null; // why the last attachment ended early

  const find = async (wanted) =>
    (await listProcesses(client, id, pageSignal)).find((process) => process.id === wanted);

  function detach() {
    attachment?.abort();
    attachment = null;
    view.hidden = true;
    notice.hidden = false;
  }

  function forget() {
    sessionStorage.removeItem(memory);
    detach();
  }

  function showFooter(process) {
    const help = process.pty ? "Shift+Tab leaves the terminal." : "It has no terminal to type in.";
    show(
      footer,
      h("span.quiet", null, h("b.mono", null, process.id), ` ${commandOf(process)} · ${help}`),
      h(
        "div.actions",
        null,
        action("New shell", start),
        action("Detach", forget),
        action("End", () => confirmEnd(client, id, process), { "aria-label": `End ${process.id}` }),
      ),
    );
  }

  async function attach(process) {
    if (pageSignal.aborted) return;
    detach();
    const { signal } = (attachment = new AbortController());
    const call = (method, params) =>
      client.call(method, { ...params, room: id, process: process.id }, { signal });
    trouble = null;
    notice.hidden = true;
    view.hidden = false;
    showFooter(process);
    try {
      const terminal = await openScreen(screen, process.pty, signal);
      await follow(terminal, process, call, () => find(process.id));
      const code = (await find(process.id))?.exit_code ?? "unknown";
      signal.throwIfAborted();
      const ending = h("span", { role: "status" }, `${process.id} ended with exit code ${code}.`);
      footer.replaceChildren(ending, action("Start a shell", start));
    } catch (error) {
      if (signal.aborted) return;
      trouble = PASSING.includes(error.code) ? null : error.message;
      detach();
    }
  }

  async function start() {
    const env = { TERM: "xterm-256color" };
    const process = await client.call("spawn", { room: id, command: SHELL, pty: true, env });
    sessionStorage.setItem(memory, process.id);
    attach({ ...process, output_end: 0 });
  }

  // Has the terminal show this process when it is next refreshed or opened.
  function choose(process) {
    detach();
    trouble = null;
    sessionStorage.setItem(memory, process);
  }

  async function wakeAndAttach() {
    const process = await find(sessionStorage.getItem(memory));
    if (process) attach(process);
    else await start();
  }

  function offer(terminals) {
    const attachButton = (process) =>
      action(`Attach to ${process.id}`, () => choose(process.id), { title: commandOf(process) });
    return empty(
      terminals.length ? "This room has terminals that are still running." : "No shell is open.",
      trouble ??
        "A shell goes on when you leave this page, and keeps the room awake until it ends.",
      h(
        "div.actions",
        null,
        terminals.slice(-MOST_OFFERED).map(attachButton),
        action("Start a shell", start, { class: "primary" }),
      ),
    );
  }

  async function render(signal) {
    if (attachment) return null;
    if (!runsProcesses(latest().enforced)) {
      return empty("An isolate has no shell.", "It runs JavaScript, and no programs.");
    }
    if (await isAsleep(client, id, signal)) {
      const button = sessionStorage.getItem(memory)
        ? action("Wake it and attach", wakeAndAttach, { class: "primary" })
        : action("Wake it and start a shell", start, { class: "primary" });
      return empty("This room is asleep.", "Using its terminal wakes it.", button);
    }
    const wanted = sessionStorage.getItem(memory);
    const processes = await listProcesses(client, id, signal);
    if (attachment || wanted !== sessionStorage.getItem(memory)) return null;
    const remembered = processes.find((process) => process.id === wanted);
    if (remembered && !trouble) return void attach(remembered);
    sessionStorage.removeItem(memory);
    return offer(processes.filter((process) => process.pty && isRunning(process)));
  }

  pageSignal.addEventListener("abort", detach);
  return {
    element: h("div", null, notice, view),
    open: (signal) => autoRefresh(notice, signal, () => render(signal)),
    choose,
    forget,
  };
}
