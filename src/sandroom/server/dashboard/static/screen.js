// The terminal emulator, set up for the page's security policy and for output that is not trusted.
const HYPERLINK = 8; // the operating system command with which output could offer a link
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

// Draws a terminal in `element` until the signal. Without a pty, it only shows output.
export async function openScreen(element, hasPty, signal) {
  const { FitAddon, Terminal } = await import("./xterm/xterm.js");
  signal.throwIfAborted();
  const terminal = new Terminal({
    theme: THEME,
    fontFamily: getComputedStyle(element).fontFamily,
    fontSize: 13,
    lineHeight: 1.15,
    scrollback: 5000,
    convertEol: !hasPty,
    disableStdin: !hasPty,
  });
  const fitter = new FitAddon();
  const fit = () => element.offsetWidth && fitter.fit();
  terminal.loadAddon(fitter);
  terminal.parser.registerOscHandler(HYPERLINK, () => true);
  terminal.attachCustomKeyEventHandler(
    ({ key, shiftKey }) => key !== "Tab" || (hasPty && !shiftKey),
  );
  terminal.open(element);
  fit();
  const observer = new ResizeObserver(fit);
  observer.observe(element);
  signal.addEventListener("abort", () => {
    observer.disconnect();
    terminal.dispose();
  });
  return terminal;
}
