// The handle on a room. Options go to the server as they are, and it refuses a misspelt one.
import { asBytes, concat, toUtf8 } from "../bytes.js";
import { checkType, entriesOf, formatSize, isRecord, parseSize, show } from "../checks.js";
import { invalid, SandroomError } from "../errors.js";
import { Process, resultOf, streamDecoder } from "./process.js";
import { camelCase, snakeCase } from "./wire.js";

const CHUNK = 2 << 20;

const idOf = (given) => given?.id ?? given;
const inSnakeCase = (given) => (isRecord(given) ? snakeCase(given) : given);
const mapValues = (name, record, change) =>
  Object.fromEntries(entriesOf(name, record).map(([key, value]) => [key, change(value)]));

export const roomParams = ({ snapshot, network, mounts, functions, databases, ...others }) => ({
  ...others,
  snapshot: idOf(snapshot),
  network: inSnakeCase(network),
  mounts: Array.isArray(mounts) ? mounts.map(inSnakeCase) : mounts,
  functions: mapValues("functions", functions, inSnakeCase),
  databases: mapValues("databases", databases, idOf),
});

// At least one, so that an empty file is written too.
export function* chunksOf(data) {
  const bytes = typeof data === "string" ? toUtf8(data) : asBytes(data);
  if (!bytes) throw invalid(`data takes text or bytes, not ${show(data)}.`);
  for (let start = 0; start === 0 || start < bytes.length; start += CHUNK) {
    yield [bytes.subarray(start, start + CHUNK), start + CHUNK >= bytes.length];
  }
}

// For what the server has closed so long ago that it is forgotten.
export function ignoreNotFound(error) {
  if (error.code !== "not_found") throw error;
}

export class Room {
  #client;
  #call = (method, params, options) =>
    this.#client.call(method, { ...params, room: this.id }, options);

  constructor(client, { id, enforced }) {
    this.#client = client;
    this.id = id;
    this.enforced = camelCase(enforced);
  }

  async #streamed(method, params, { signal, onStdout, onStderr, ...options } = {}) {
    const [listeners, decode] = [{ stdout: onStdout, stderr: onStderr }, streamDecoder()];
    const listening = Object.keys(listeners).filter((name) => listeners[name]);
    for (const name of listening) checkType(`A listener to ${name}`, listeners[name], "function");
    const feed = (name, bytes) => {
      const text = listeners[name] && decode(name, bytes);
      if (text) listeners[name](text);
    };
    const onOutput = listening.length ? feed : undefined;
    const result = await this.#call(method, { ...options, ...params }, { signal, onOutput });
    for (const name of listening) feed(name);
    return resultOf(result);
  }

  exec(command, options) {
    return this.#streamed("exec", { command }, options);
  }

  run(code, options) {
    return this.#streamed("run_cell", { code }, options);
  }

  async interrupt() {
    await this.#call("interrupt_cell");
  }

  async spawn(command, options) {
    return new Process(this.#call, await this.#call("spawn", { ...options, command }));
  }

  async readFile(path, { signal, maxSize = this.enforced.disk ?? "unlimited", ...options } = {}) {
    const [chunks, most] = [[], parseSize("maxSize", maxSize)];
    for (let offset = 0; offset === chunks.length * CHUNK; offset += chunks.at(-1).length) {
      const params = { ...options, path, offset, length: CHUNK };
      chunks.push(await this.#call("read_file", params, { signal }));
      if (offset + chunks.at(-1).length > most) {
        const message = `${show(path)} is larger than ${formatSize(most)}.`;
        throw new SandroomError("too_large", message, "Raise maxSize, or read it in parts.");
      }
    }
    return concat(chunks);
  }

  async writeFile(path, contents, { signal, mode, ...options } = {}) {
    let append = false;
    for (const [data, isLast] of chunksOf(contents)) {
      // It stays writable until the last chunk.
      const params = { path, data, append, mode: isLast || mode == null ? mode : mode | 0o200 };
      await this.#call("write_file", { ...options, ...params }, { signal });
      append = true;
    }
  }

  async listFiles(path = ".", { signal, ...options } = {}) {
    const [files, params] = [[], { ...options, room: this.id, path, page_size: 100_000 }];
    for await (const file of this.#client.list("list_files", params, { signal })) files.push(file);
    return files;
  }

  stat(path, options) {
    return this.#call("stat", { ...options, path });
  }

  async mkdir(path, options) {
    await this.#call("make_folder", { ...options, path });
  }

  async move(path, destination, options) {
    await this.#call("move", { ...options, path, destination });
  }

  async remove(path, options) {
    await this.#call("remove", { ...options, path });
  }

  expose(port) {
    return this.#call("expose", { port });
  }

  async unexpose(port) {
    await this.#call("unexpose", { port });
  }

  snapshot({ signal, ...options } = {}) {
    return this.#call("take_snapshot", snakeCase(options), { signal });
  }

  async fork(options) {
    return new Room(this.#client, await this.#call("fork_room", {}, options));
  }

  async close() {
    await this.#call("close_room").catch(ignoreNotFound);
  }

  [Symbol.asyncDispose ?? Symbol.for("Symbol.asyncDispose")]() {
    return this.close();
  }
}
