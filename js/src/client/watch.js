// The handle on a watched folder.
import { asyncDispose } from "./handles.js";

export class Watch {
  #call;
  #unread = []; // newest first
  #isClosed = false;

  // `call` calls a method on the watch's room.
  constructor(call, id) {
    this.#call = (method, params) => call(method, { ...params, watch: id });
  }

  async get(options) {
    if (!this.#unread.length && !this.#isClosed) {
      const events = await this.#call("read_watch", options);
      this.#unread = events.reverse().concat(this.#unread);
    }
    return this.#unread.pop() ?? null;
  }

  async *[Symbol.asyncIterator]() {
    for (let event = await this.get(); event; event = await this.get()) yield event;
  }

  async close() {
    this.#isClosed = true;
    try {
      await this.#call("stop_watch");
    } catch (error) {
      if (error.code !== "room_closed") throw error;
    }
  }

  [asyncDispose]() {
    return this.close();
  }
}
