// The handle on a compose project that is running.
import { SandroomError } from "../errors.js";
import { asyncDispose, ignoreNotFound } from "./handles.js";
import { streamDecoder } from "./process.js";
import { Room } from "./room.js";
import { camelCase, snakeCase } from "./wire.js";

const statusOf = ({ room, ports, ...status }) => ({ ...camelCase(status), room: room.id, ports });

export class Stack {
  #call;
  #rooms;

  constructor(client, { id, name, services, warnings }) {
    this.#call = (method, { signal, ...params } = {}) =>
      client.call(method, { ...snakeCase(params), stack: id }, { signal });
    this.#rooms = new Map(services.map((each) => [each.name, new Room(client, each.room)]));
    Object.assign(this, { id, name, warnings });
  }

  service(name) {
    if (this.#rooms.has(name)) return this.#rooms.get(name);
    const hint = `Choose from: ${[...this.#rooms.keys()].join(", ")}.`;
    throw new SandroomError("not_found", `The stack has no service "${name}".`, hint);
  }

  async ps() {
    return (await this.#call("get_stack")).services.map(statusOf);
  }

  async *logs(service, { follow = false, ...options } = {}) {
    const decode = streamDecoder();
    let read = { offset: 0 };
    do {
      const params = { ...options, service, offset: read.offset, wait: follow };
      read = await this.#call("read_service_logs", params);
      const text = read.pieces.map((piece) => decode(...piece)).join("");
      if (text) yield text;
    } while (read.pieces.length && !read.ended);
    const rest = decode("stdout") + decode("stderr");
    if (rest) yield rest;
  }

  async stop(service, options) {
    return statusOf(await this.#call("stop_service", { ...options, service }));
  }

  async restart(service, options) {
    return statusOf(await this.#call("restart_service", { ...options, service }));
  }

  async setNetwork(network) {
    await this.#call("set_stack_network", { network: snakeCase(network) });
  }

  async close(options) {
    await this.#call("close_stack", options).catch(ignoreNotFound);
  }

  [asyncDispose]() {
    return this.close();
  }
}
