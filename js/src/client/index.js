// sandroom/client: the RPC client of `sandroom serve`.
import { checkType, known, parseSeconds } from "../checks.js";
import { invalid, SandroomError } from "../errors.js";
import { Calls } from "./calls.js";
import { Database } from "./database.js";
import { asyncDispose } from "./handles.js";
import { connectRoom, localFiles, Room, roomParams } from "./room.js";
import { Stack } from "./stack.js";
import { snakeCase } from "./wire.js";

export { callKey } from "../call_key.js";
export { FunctionError, SandroomError } from "../errors.js";

class Client {
  #calls;

  constructor(calls) {
    this.#calls = calls;
  }

  call(method, params, options) {
    return this.#calls.call(method, params, options);
  }

  async *list(method, params, options) {
    let cursor = params?.cursor;
    do {
      const page = await this.call(method, { ...params, cursor }, options);
      if (!page?.items) throw invalid(`${method} gives no list.`, "Use call() for it.");
      yield* page.items;
      cursor = page.next;
    } while (cursor);
  }

  async createRoom({ signal, ...options } = {}) {
    if (Object.values(options.modules ?? {}).some((source) => source instanceof URL)) {
      options.modules = await (await localFiles.load()).readLocalModules(options.modules);
    }
    return new Room(this, await this.call("create_room", roomParams(options), { signal }));
  }

  room(id, options) {
    return connectRoom(this, id, options);
  }

  async createDatabase({ signal, ...options } = {}) {
    return new Database(this, await this.call("create_database", snakeCase(options), { signal }));
  }

  async database(id) {
    return new Database(this, await this.call("get_database", { database: id }));
  }

  async createStack(project, { signal, ...options } = {}) {
    const params = { ...roomParams(options), project };
    return new Stack(this, await this.call("create_stack", params, { signal }));
  }

  async #all(method, { signal, ...options } = {}) {
    const found = [];
    for await (const each of this.list(method, snakeCase(options), { signal })) found.push(each);
    return found;
  }

  events(options) {
    return this.#all("list_events", options);
  }

  async closedRooms({ signal, limit = Infinity, ...options } = {}) {
    const found = [];
    for await (const room of this.list("list_closed_rooms", snakeCase(options), { signal })) {
      if (found.length >= limit) break;
      found.push(room);
    }
    return found;
  }

  keptVolumes() {
    return this.#all("list_volumes");
  }

  removeVolumes(project) {
    return this.call("remove_volumes", { project });
  }

  async stack(id) {
    return new Stack(this, await this.call("get_stack", { stack: id }));
  }

  async close() {
    this.#calls.close();
  }

  [asyncDispose]() {
    return this.close();
  }
}

function baseOf(url) {
  const parsed = URL.canParse(url) && new URL(url);
  if (!/^https?:$/.test(parsed.protocol) || parsed.username || parsed.search || parsed.hash) {
    throw invalid("That is not a server's URL.", 'Use one such as "http://127.0.0.1:8700".');
  }
  return parsed.origin + parsed.pathname.replace(/\/+$/, "");
}

export async function connect(url, token, options) {
  const given = known("connect", options, ["WebSocket", "heartbeat", "onStatus"]);
  const { WebSocket = globalThis.WebSocket, heartbeat = 10, onStatus } = given;
  if (typeof WebSocket !== "function") {
    throw new SandroomError(
      "unsupported",
      "This runtime has no WebSocket.",
      'Use Node 22, or node --experimental-websocket, or pass { WebSocket } from the "ws" package.',
    );
  }
  if (onStatus) checkType("onStatus", onStatus, "function");
  // The token is checked here, because a WebSocket's error for a bad subprotocol would quote it.
  if (typeof token !== "string" || !/^[\w-]+$/.test(token.trim())) {
    const hint = "Pass the one that `sandroom token create` printed.";
    throw new SandroomError("unauthorized", "That is not a token.", hint);
  }
  const seconds = Math.min(parseSeconds("heartbeat", heartbeat), 86400);
  const server = { url: baseOf(url), token: token.trim(), WebSocket, heartbeat: seconds };
  const calls = new Calls(server, onStatus);
  await calls.session.opened;
  return new Client(calls);
}
