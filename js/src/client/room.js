// The handle on a room. Options go to the server as they are, and it refuses a misspelt one.
import { asBytes, concat, toHex, toUtf8 } from "../bytes.js";
import { checkType, entriesOf, formatSize, isRecord, parseSize, show } from "../checks.js";
import { invalid, SandroomError } from "../errors.js";
import { Process, resultOf, streamDecoder } from "./process.js";
import { camelCase, snakeCase } from "./wire.js";

const CHUNK = 2 << 20;
const SMALL_FILE = 256 << 10;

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

  // Runs `work` with the name of a new transfer, which is cancelled if the work fails.
  async #inTransfer(work) {
    const transfer = toHex(crypto.getRandomValues(new Uint8Array(12)));
    try {
      return await work(transfer);
    } catch (error) {
      this.#call("cancel_transfer", { transfer }).catch(() => {});
      throw error;
    }
  }

  async readFile(path, { signal, maxSize = this.enforced.disk ?? "unlimited", ...options } = {}) {
    const most = parseSize("maxSize", maxSize);
    const read = async (params, sizeSoFar) => {
      const chunk = await this.#call("read_file", { ...options, path, ...params }, { signal });
      if (sizeSoFar + chunk.length <= most) return chunk;
      const message = `${show(path)} is larger than ${formatSize(most)}.`;
      throw new SandroomError("too_large", message, "Raise maxSize, or read it in parts.");
    };
    // Most files are small, and one plain call reads them with nothing left open.
    const start = await read({ offset: 0, length: SMALL_FILE }, 0);
    if (start.length < SMALL_FILE) return concat([start]);
    return this.#inTransfer(async (transfer) => {
      const chunks = [];
      do {
        const part = chunks.length;
        chunks.push(await read({ transfer, part, offset: 0, length: CHUNK }, part * CHUNK));
      } while (chunks.at(-1).length === CHUNK);
      return concat(chunks);
    });
  }

  async writeFile(path, contents, { signal, ...options } = {}) {
    const chunks = [...chunksOf(contents)];
    const write = (params) => this.#call("write_file", { ...options, path, ...params }, { signal });
    if (chunks.length === 1) return void (await write({ data: chunks[0][0] }));
    await this.#inTransfer(async (transfer) => {
      for (const [part, [data, isLast]] of chunks.entries()) {
        await write({ data, transfer, part, more: !isLast });
      }
    });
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
