// A shell in a room. It starts when it is asked for, and is hung up when the page is left.
import { h, show } from "./dom.js";
import { action, showError, empty } from "./components.js";
import { runsProcesses } from "./rooms.js";

const SIGHUP = 1;
const HYPERLINK = 8; // the operating system command with which output could offer a link
const SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];
const THEME = {
  background: "#16171b",
  foreground: "#e4e2dd",
  cursor: "#e9a94f",
  blue: "#6ea8f0",
  brightBlue: "#8fbcf5",
  red: "#f07a70",
};

// The build has xterm.js use this in place of <style>, which the page's policy forbids.
class AdoptedStyle extends HTMLElement {
  #sheet = new CSSStyleSheet();

  set textContent(css) {
    this.#sheet.replaceSync(css);
  }

  connectedCallback() {
    document.adoptedStyleSheets.push(this.#sheet);
  }

  disconnectedCallback() {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter(
      (each) => each !== this.#sheet,
    );
  }
}
customElements.define("adopted-style", AdoptedStyle);

async function openTerminal(screen) {
  const { FitAddon, Terminal } = await import("./xterm/xterm.js");
  const fontFamily = getComputedStyle(screen).fontFamily;
  const terminal = new Terminal({
    theme: THEME,
    fontFamily,
    fontSize: 13,
    lineHeight: 1.15,
    scrollback: 5000,
  });
  const fitter = new FitAddon();
  terminal.loadAddon(fitter);
  terminal.parser.registerOscHandler(HYPERLINK, () => true);
  terminal.attachCustomKeyEventHandler(({ key, shiftKey }) => !(key === "Tab" && shiftKey));
  terminal.open(screen);
  fitter.fit();
  const observer = new ResizeObserver(() => screen.offsetWidth && fitter.fit());
  observer.observe(screen);
  const close = () => {
    observer.disconnect();
    terminal.dispose();
  };
  return { terminal, close };
}

// One write at a time, so that keys keep their order. Output can make the terminal type replies,
// so what waits for a process that is not reading is bounded.
function orderedWriter(shell) {
  let waiting = "";
  let isWriting = false;
  return async (text) => {
    if (waiting.length < 1 << 20) waiting += text;
    if (isWriting) return;
    isWriting = true;
    while (waiting) {
      const keys = waiting;
      waiting = "";
      await shell.write(keys).catch(() => {}); // the reader tells why a shell has gone
    }
    isWriting = false;
  };
}

export function terminalPanel(client, signal, id) {
  const notice = h("div.notice");
  const screen = h("div.screen.mono", { hidden: true });
  const footer = h("div.footer", { hidden: true });
  let opened = null;

  async function runShell(shell, terminal) {
    const hangUp = () => shell.kill(SIGHUP).catch(() => {});
    const listeners = [
      terminal.onData(orderedWriter(shell)),
      terminal.onResize(({ rows, cols }) => shell.resize(rows, cols).catch(() => {})),
    ];
    if (signal.aborted) hangUp();
    else signal.addEventListener("abort", hangUp);
    try {
      for await (const [, bytes] of shell.output({ signal })) {
        await new Promise((resolve) => terminal.write(bytes, resolve));
      }
      return `The shell ended with exit code ${(await shell.wait()).exitCode}.`;
    } catch (error) {
      if (!signal.aborted) hangUp();
      return error.message;
    } finally {
      signal.removeEventListener("abort", hangUp);
      for (const listener of listeners) listener.dispose();
    }
  }

  async function start() {
    const room = await client.room(id);
    const shell = await room.spawn(SHELL, {
      pty: true,
      backpressure: true,
      env: { TERM: "xterm-256color" },
    });
    notice.hidden = true;
    screen.hidden = false;
    footer.hidden = false;
    show(
      footer,
      h(
        "span.quiet",
        null,
        "Shift+Tab leaves the terminal. The room stays awake while it is open.",
      ),
    );
    opened?.close();
    opened = await openTerminal(screen);
    const { terminal } = opened;
    terminal.focus();
    shell.resize(terminal.rows, terminal.cols).catch(() => {});
    runShell(shell, terminal).then(
      (ending) => show(footer, h("span", null, ending), action("Start a shell", start)),
      showError,
    );
  }

  function describe({ state, enforced }) {
    if (!runsProcesses(enforced)) {
      return show(
        notice,
        empty("An isolate has no shell.", "It runs JavaScript, and no programs."),
      );
    }
    const [title, verb] =
      state === "sleeping"
        ? ["This room is asleep.", "Wake it and start a shell"]
        : ["No shell is open.", "Start a shell"];
    show(
      notice,
      empty(
        title,
        "A shell runs behind the room's wall, within its limits.",
        action(verb, start, { class: "primary" }),
      ),
    );
  }

  signal.addEventListener("abort", () => opened?.close());
  return { element: h("div", null, notice, screen, footer), describe };
}
