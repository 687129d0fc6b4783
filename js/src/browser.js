// The entry point for browsers, in a page or a worker.
import { SandroomError } from "./errors.js";
import { platform } from "./isolate/platform.js";

let code;

async function guestModule() {
  const url = new URL("../guest/isolate.wasm", import.meta.url);
  const response = await fetch(url);
  if (!response.ok) {
    throw new SandroomError(
      "wall_unavailable",
      `${url} answered with status ${response.status}.`,
      "Serve the package's guest/ folder beside its src/ folder.",
    );
  }
  code = new Uint8Array(await response.arrayBuffer());
  return WebAssembly.compile(code);
}

// The guest cannot wait for a promise, so the request is synchronous, as the cell itself is. A page
// may then only ask for text, and this charset keeps each byte in the low half of a character.
function bundle(name) {
  const request = new XMLHttpRequest();
  request.open("GET", new URL(`../guest/bundles/${name}`, import.meta.url), false);
  request.overrideMimeType("text/plain; charset=x-user-defined");
  request.send();
  if (request.status !== 200) throw new Error(`the server answered with status ${request.status}`);
  const text = request.responseText;
  return new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
}

Object.assign(platform, { guestModule, guestCode: () => code, bundle });

export * from "./api.js";
