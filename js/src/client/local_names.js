// The names of a room that this machine's disk would misread. Python has the same rules.
import { lstatSync } from "node:fs";

// Windows reads these as a path, a stream or a device, or drops their ending.
const NOT_ON_WINDOWS =
  /[\0-\x1f"*:<>?\\|]|[. ]$|^(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|$)/i;

export function hostCanHold(path) {
  return process.platform !== "win32" || !path.split("/").some((name) => NOT_ON_WINDOWS.test(name));
}

// Finds paths that are two files in a room and one here, as by default on macOS and Windows.
export class Twins {
  #first = new Map(); // by the path without its case and form

  // Gives the earlier path whose file would be replaced by saving this one.
  savedAs(path) {
    const key = path.normalize("NFD").toUpperCase().toLowerCase();
    const first = this.#first.get(key) ?? path;
    this.#first.set(key, first);
    if (first === path) return null;
    const options = { bigint: true, throwIfNoEntry: false };
    const [old, current] = [lstatSync(first, options), lstatSync(path, options)];
    return old && current && old.dev === current.dev && old.ino === current.ino ? first : null;
  }
}
