// Where an isolate's files are kept: a flat map with a quota, which outlasts a lost guest.
// The rules of a file system are in guest/isolate/prelude/files.js.
import { EMPTY, extend, fromBase64, toBase64, toUtf8 } from "../bytes.js";
import { malformed } from "./machine.js";
import { fits } from "./values.js";

const ENTRY_COST = 256;
const FOLDERS = ["/", "/tmp", "/workspace"];
const SHORT_ENOUGH = /^.{1,4096}$/su; // in code points, as Python counts
const PATH = /^(\/|(\/(?!\.\.?(\/|$))[^/\0\p{Surrogate}]+)+)$/u;

// Checks an entry, so that a compromised guest cannot get a name like `../x` into a listing.
export const isWellFormed = (path, modified = 0) =>
  typeof path === "string" &&
  SHORT_ENOUGH.test(path) &&
  PATH.test(path) &&
  Math.abs(modified) <= 2 ** 53;

const cost = (path, entry) =>
  entry ? ENTRY_COST + toUtf8(path).length + (entry.data?.length ?? 0) : 0;

export const initialFolders = (modified) =>
  new Map(FOLDERS.map((path) => [path, { data: null, modified }]));

export class FileStore {
  #entries; // path: { data, modified }, where a folder's data is null
  #quota;
  used = 0;

  constructor(quota, entries) {
    this.#entries = entries;
    this.#quota = quota;
    for (const [path, entry] of entries) this.used += cost(path, entry);
  }

  copy() {
    const copied = ([path, { data, modified }]) => [path, { data: data && data.slice(), modified }];
    return new Map(Array.from(this.#entries, copied));
  }

  contents(path) {
    return this.#entries.get(path)?.data;
  }

  #reserve(growth) {
    if (growth > 0 && this.used + growth > this.#quota) return false;
    this.used += growth;
    return true;
  }

  stat(path) {
    const entry = this.#entries.get(path);
    return entry && [entry.data && entry.data.length, entry.modified];
  }

  read(path, offset, length) {
    return toBase64((this.#entries.get(path)?.data ?? EMPTY).subarray(offset, offset + length));
  }

  list(prefix) {
    return [...this.#entries.keys()].filter((path) => path.startsWith(prefix));
  }

  // If there is `contents`, it is stored in place of the data in `text`.
  write(path, text, append, modified, contents) {
    if (!isWellFormed(path, modified)) throw malformed();
    const old = this.#entries.get(path);
    const data = text === null ? null : (contents ?? fromBase64(text));
    const adds = append && old?.data && data;
    if (!this.#reserve(adds ? data.length : cost(path, { data }) - cost(path, old))) return false;
    this.#entries.set(path, { data: adds ? extend(old.data, data) : data, modified });
    return true;
  }

  move(pairs) {
    if (!pairs.every((pair) => fits(pair, "ss") && pair.every((path) => isWellFormed(path))))
      throw malformed();
    const moves = new Map(pairs.filter(([source]) => this.#entries.has(source)));
    let growth = 0;
    for (const [source, target] of moves) growth += toUtf8(target).length - toUtf8(source).length;
    if (!this.#reserve(growth)) return false;
    for (const [source, target] of moves) {
      const entry = this.#entries.get(source);
      this.#entries.delete(source);
      this.used -= cost(target, this.#entries.get(target));
      this.#entries.set(target, entry);
    }
    return true;
  }

  remove(path) {
    this.used -= cost(path, this.#entries.get(path));
    this.#entries.delete(path);
  }
}
