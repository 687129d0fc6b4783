// The handle on a session: one bash in a room. session.js is the RPC session, which is unrelated.
import { asyncDispose } from "./handles.js";

export class ShellSession {
  #call;
  #streamed;

  // `call` and `streamed` call a method on the session's room.
  constructor(call, streamed, name) {
    this.name = name;
    this.#call = call;
    this.#streamed = streamed;
  }

  exec(command, options) {
    return this.#streamed("exec_in_shell", { command, context: this.name }, options);
  }

  async interrupt() {
    await this.#call("interrupt_cell", { context: this.name });
  }

  async close() {
    try {
      await this.#call("close_context", { name: this.name });
    } catch (error) {
      if (error.code !== "not_found" && error.code !== "room_closed") throw error;
    }
  }

  [asyncDispose]() {
    return this.close();
  }
}
