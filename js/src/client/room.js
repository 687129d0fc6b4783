// The handle on a room. Options go to the server in snake_case, and it refuses a misspelt one.
import { checkType, entriesOf, isRecord, known, parseSize, show } from "../checks.js";
import { SandroomError } from "../errors.js";
import { encodeInput } from "../tagged.js";
import { answering } from "./approvals.js";
import { Changes } from "./changes.js";
import { chunksOf, ReadBudget, readWhole, writeChunks } from "./files.js";
import { asyncDispose, ignoreNotFound } from "./handles.js";
import { Process, eventsOf, resultOf, streamDecoder } from "./process.js";
import { ShellSession } from "./shell.js";
import { Watch } from "./watch.js";
import { camelCase, snakeCase } from "./wire.js";

const PAGE_SIZE = 100_000;

// node.js replaces `load`. Bundlers for other runtimes thus never meet an import of node:fs.
export const localFiles = {
  load() {
    const hint = "Use writeFile() and readFile().";
    throw new SandroomError("unsupported", "This runtime has no local files.", hint);
  },
};

const newName = () => `s-${Math.random().toString(36).slice(2)}`;
const idOf = (given) => given?.id ?? given;
const inSnakeCase = (given) => (isRecord(given) ? snakeCase(given) : given);
const mapValues = (name, record, change) =>
  Object.fromEntries(entriesOf(name, record).map(([key, value]) => [key, change(value)]));

export const roomParams = ({ snapshot, network, mounts, functions, databases, ...others }) => ({
  ...snakeCase(others),
  snapshot: idOf(snapshot),
  network: inSnakeCase(network),
  mounts: Array.isArray(mounts) ? mounts.map(inSnakeCase) : mounts,
  functions: mapValues("functions", functions, inSnakeCase),
  databases: mapValues("databases", databases, idOf),
});

// The server describes each mount as SOURCE:TARGET:MODE.
const writableSources = (mounts = []) =>
  mounts
    .filter((mount) => mount.endsWith(":rw"))
    .map((mount) => mount.replace(/:\/(?!.*:\/).*/s, ""));

export async function connectRoom(client, id, options) {
  const { secrets, functions } = known("room", options, ["secrets", "functions"]);
  const info = await client.call("get_room", { room: id });
  if (!(info.kept || info.lease || secrets || functions)) return new Room(client, info);
  const params = { room: id, secrets, functions: mapValues("functions", functions, inSnakeCase) };
  return new Room(client, await client.call("connect_room", params));
}

export class Room {
  #client;
  #isKept;
  #writableMounts;
  #call = (method, params = {}, options = {}) =>
    this.#client.call(method, { ...snakeCase(params), room: this.id }, options);

  constructor(client, { id, enforced, origin, doors, kept }) {
    this.#isKept = kept;
    this.#client = client;
    this.#writableMounts = writableSources(doors.mounts);
    this.id = id;
    this.enforced = camelCase(enforced);
    this.origin = origin;
  }

  async #list(method, { signal, ...options } = {}) {
    const params = { ...snakeCase(options), room: this.id, page_size: PAGE_SIZE };
    const items = [];
    for await (const item of this.#client.list(method, params, { signal })) items.push(item);
    return items;
  }

  async state() {
    try {
      return (await this.#call("get_room")).state;
    } catch (error) {
      if (error.code === "not_found" || error.code === "room_closed") return "closed";
      throw error;
    }
  }

  async #streamed(method, params, { signal, onStdout, onStderr, ...options } = {}, onDisplay, onCall) {
    const listeners = { stdout: onStdout, stderr: onStderr };
    const decode = streamDecoder();
    const listening = Object.keys(listeners).filter((name) => listeners[name]);
    for (const name of listening) checkType(`A listener to ${name}`, listeners[name], "function");
    const feed = (name, bytes) => {
      if (name === "approval") return onCall(bytes);
      if (name === "display") return onDisplay?.(camelCase(JSON.parse(decode(name, bytes))));
      const text = listeners[name] && decode(name, bytes);
      if (text) listeners[name](text);
    };
    const onOutput = listening.length || onDisplay || onCall ? feed : undefined;
    const result = await this.#call(method, { ...options, ...params }, { signal, onOutput });
    for (const name of listening) feed(name);
    const done = resultOf(result);
    if (!done.outputs) return done;
    return { ...done, events: eventsOf(done), background: (done.background ?? []).map(camelCase) };
  }

  exec(command, options) {
    return this.#answering("exec", { command }, options);
  }

  async session(options) {
    const { name = newName(), ...given } = known("session", options, ["name", "cwd", "env", "user"]);
    await this.#call("open_context", { ...given, name, language: "bash" });
    return new ShellSession(this.#call, this.#streamed.bind(this), name);
  }

  async run(code, { inputs, onDisplay, ...options } = {}) {
    if (onDisplay) checkType("onDisplay", onDisplay, "function");
    const entries = entriesOf("inputs", inputs).map((entry) => [entry[0], encodeInput(entry)]);
    const given = entries.length ? { inputs: Object.fromEntries(entries), is_tagged: true } : {};
    if (onDisplay) given.stream_displays = true;
    return this.#answering("run_cell", { code, ...given }, options, onDisplay);
  }

  describe(language) {
    return this.#call("describe_functions", { language });
  }

  pending(options) {
    return this.#list("list_approvals", options);
  }

  async approve(call, options) {
    await this.#call("approve_call", { ...options, call });
  }

  async deny(call, reason, options) {
    await this.#call("deny_call", { ...options, call, reason });
  }

  resume(options) {
    return this.#streamed("resume_cell", {}, options);
  }

  // Streams as #streamed does, and has `onApproval` answer the calls that need it meanwhile.
  async #answering(method, params, { onApproval, ...options } = {}, onDisplay) {
    if (onApproval === undefined) return this.#streamed(method, params, options, onDisplay);
    checkType("onApproval", onApproval, "function");
    const { signal, onCall } = answering(this, onApproval, options.signal);
    const asked = { ...params, stream_approvals: true };
    return this.#streamed(method, asked, { ...options, signal }, onDisplay, onCall);
  }

  async interrupt() {
    await this.#call("interrupt_cell");
  }

  async spawn(command, options) {
    return new Process(this.#call, await this.#call("spawn", { ...options, command }));
  }

  async processes() {
    return (await this.#list("list_processes")).map(camelCase);
  }

  async attach(id) {
    const info = (await this.processes()).find((process) => process.id === id);
    if (info) return new Process(this.#call, info);
    const message = `The room has no process ${show(id)}.`;
    throw new SandroomError("not_found", message, "processes() lists those that it has.");
  }

  #readBudget(maxSize) {
    return new ReadBudget(parseSize("maxSize", maxSize ?? this.enforced.disk ?? "unlimited"));
  }

  async readFile(path, { signal, maxSize, ...options } = {}) {
    const budget = this.#readBudget(maxSize);
    return readWhole(this.#call, { ...options, path }, { signal, budget });
  }

  async writeFile(path, contents, { signal, ...options } = {}) {
    await writeChunks(this.#call, { ...options, path }, { signal }, chunksOf(contents));
  }

  listFiles(path = ".", options = {}) {
    return this.#list("list_files", { ...options, path });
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

  async watch(path = ".", options = {}) {
    return new Watch(this.#call, await this.#call("start_watch", { ...options, path }));
  }

  async upload(source, target, options) {
    const given = known("upload", options, ["user", "signal"]);
    const { upload } = await localFiles.load();
    await upload({ call: this.#call }, source, target, given);
  }

  async download(source, target, options) {
    const { maxSize, ...given } = known("download", options, ["only", "user", "maxSize", "signal"]);
    if (given.only) checkType("only", given.only, "function");
    const limits = { budget: this.#readBudget(maxSize), writableMounts: this.#writableMounts };
    const room = { call: this.#call, listFiles: this.listFiles.bind(this) };
    const { download } = await localFiles.load();
    return download(room, source, target, { ...given, ...limits });
  }

  async changes(target) {
    return new Changes(this.#call, await this.#call("read_changes", { target }));
  }

  async setNetwork(network, options) {
    await this.#call("set_network", { ...options, network: inSnakeCase(network) });
  }

  async setSecret(name, secret) {
    // The server takes null as a revocation, which a caller's slip must not become.
    await this.#call("set_secret", { name, secret: secret ?? undefined });
  }

  async revokeSecret(name) {
    await this.#call("set_secret", { name, secret: null });
  }

  expose(port) {
    return this.#call("expose", { port });
  }

  async ports() {
    const found = await this.#call("list_ports");
    return Object.fromEntries(found.map(({ port, url }) => [port, url]));
  }

  async unexpose(port) {
    await this.#call("unexpose", { port });
  }

  events(options) {
    return this.#list("list_events", options);
  }

  actions(options) {
    return this.#list("list_actions", options);
  }

  async usage() {
    return camelCase(await this.#call("get_usage"));
  }

  versions() {
    return this.#call("get_versions");
  }

  snapshot({ signal, ...options } = {}) {
    return this.#call("take_snapshot", options, { signal });
  }

  async restore(snapshot, { signal, ...options } = {}) {
    const params = { ...options, snapshot: idOf(snapshot) };
    this.origin = (await this.#call("restore_room", params, { signal })).origin;
  }

  async fork(options) {
    return new Room(this.#client, await this.#call("fork_room", {}, options));
  }

  async setLifetime(lifetime) {
    await this.#call("set_lifetime", { lifetime });
  }

  async sleep(options) {
    await this.#call("sleep_room", options);
  }

  async close() {
    await this.#call("close_room").catch(ignoreNotFound);
  }

  async [asyncDispose]() {
    if (!this.#isKept) await this.close();
  }
}
