// The calls that are under way. If their session ends, the next call starts another.
import { checkType, entriesOf, known } from "../checks.js";
import { untagFields } from "../tagged.js";
import { Functions } from "./functions.js";
import { Grants } from "./grants.js";
import { parseExactly } from "./json.js";
import { Leases } from "./leases.js";
import METHODS from "./methods.js";
import { connectionLost, Session } from "./session.js";
import { errorFrom, restoreBytes, writeFrame } from "./wire.js";

const closed = () => connectionLost("The client was closed.", "Connect again.");
const GONE = ["not_found", "room_closed", "room_lost"];
// The position of a call that cannot have run, and waits: for a server that is restarting, or for
// its room's secrets to be given again.
const UNSENT = Infinity;

export class Calls {
  #server;
  #onStatus;
  #session = null;
  #pending = new Map();
  #functions = new Functions();
  #grants = new Grants();
  #leases = new Leases((room) =>
    this.call("renew_lease", { room }).catch((error) => {
      if (GONE.includes(error.code)) this.#leases.forget(room);
    }),
  );
  #giving = new Map(); // by room: resolves once it has been given its secrets and functions again
  #lastId = 0;
  #isClosed = false;
  #hasSeenRestart = false;

  constructor(server, onStatus) {
    this.#server = server;
    this.#onStatus = onStatus;
  }

  get session() {
    if (!this.#session) {
      this.#session = new Session(this.#server, this.#hasSeenRestart, {
        receive: (frame) => this.#receive(frame),
        status: (name) => this.#report(name),
        end: (error, mayStartAgain) => this.#end(error, mayStartAgain),
      });
      for (const [room, method, params] of this.#grants.again()) {
        const answered = this.#giveAgain(this.#session, room, method, params);
        const all = Promise.all([this.#giving.get(room), answered]).then(() => {
          if (this.#giving.get(room) === all) this.#giving.delete(room);
        });
        this.#giving.set(room, all);
      }
    }
    return this.#session;
  }

  async #giveAgain(session, room, method, params) {
    while (session === this.#session) {
      try {
        return await this.#call(method, params, {}, true);
      } catch (error) {
        if (GONE.includes(error.code)) this.#grants.forget(room);
        if (!["busy", "rate_limited"].includes(error.code)) return;
        await new Promise((resolve) => setTimeout(resolve, error.retryAfter * 1000));
      }
    }
  }

  close() {
    this.#isClosed = true;
    this.#leases.forgetAll();
    this.#session?.end(closed());
  }

  call(method, params, options) {
    return this.#call(method, params, options, false);
  }

  async #call(method, params, options, givesAgain) {
    const { signal, onOutput } = known("A call's options", options, ["signal", "onOutput"]);
    checkType("The method", method, "string");
    params = Object.fromEntries(entriesOf("params", params));
    if (onOutput) {
      checkType("onOutput", onOutput, "function");
      params.stream_output = true;
    }
    if (this.#isClosed) throw closed();
    signal?.throwIfAborted();

    const call = { id: ++this.#lastId, params, onOutput, keys: [], ...METHODS[method] };
    Object.assign(call, { method, givesAgain, asGiven: { ...params } });
    const abort = () => this.#abandon(call, signal.reason);
    try {
      this.#frame(call);
      return await new Promise((resolve, reject) => {
        signal?.addEventListener("abort", abort);
        this.#start(Object.assign(call, { resolve, reject }));
      });
    } catch (error) {
      this.#functions.release(call.keys);
      throw error;
    } finally {
      signal?.removeEventListener("abort", abort);
    }
  }

  #frame(call) {
    const { id, method, params, asGiven, keys } = call;
    if (asGiven.functions) params.functions = this.#functions.grant(asGiven.functions, keys);
    call.frame = writeFrame({ id, method, params });
  }

  #start(call) {
    const { session } = this;
    const giving = !call.givesAgain && this.#giving.get(call.params.room ?? call.params.agent);
    this.#pending.set(call.id, call);
    call.position = giving ? UNSENT : session.send(call.frame);
    if (!giving) return;
    giving.then(() => {
      if (session === this.#session && this.#pending.has(call.id)) this.#start(call);
    });
  }

  #abandon(call, reason) {
    if (call.isAbandoned || !this.#pending.has(call.id)) return;
    call.isAbandoned = true;
    call.reject(reason);
    if (call.mustFinish) return;
    if (call.position === UNSENT) return void this.#pending.delete(call.id);
    this.session.send(writeFrame({ method: "rpc.cancel", params: { id: call.id } }));
  }

  // Undoes a call that succeeded after its caller gave up, since nobody would close what it opened.
  #undo({ undo: [method, paths], params }, result) {
    const follow = (path) => path.reduce((value, key) => value?.[key], { params, result });
    const found = Object.entries(paths).map(([name, path]) => [name, follow(path)]);
    if (found.every(([, value]) => value)) {
      this.call(method, Object.fromEntries(found)).catch(() => {});
    }
  }

  #receive({ message, text, attached }) {
    const { id, method, params, error } = message;
    const call = this.#pending.get(method ? params.id : id);
    if (method === "function.call") {
      const session = this.#session;
      this.#functions.answer(parseExactly(text)).then((reply) => session.send(reply));
    } else if (method === "function.release") {
      this.#functions.release([params.function]);
    } else if (method === "room.state") {
      if (params.state === "closed") {
        this.#grants.forget(params.room);
        this.#leases.forget(params.room);
      }
    } else if (method === "output" && call && !call.isAbandoned) {
      try {
        call.onOutput(params.stream, restoreBytes(params.data, "bytes", attached));
      } catch (thrown) {
        this.#abandon(call, thrown);
      }
    } else if (call && error?.data.reason === "restarting") {
      call.position = UNSENT;
    } else if (call && !method) {
      if (!error) {
        this.#grants.note(call.method, call.asGiven, message.result);
        this.#leases.note(call.method, message.result);
      }
      const result = call.holdsAnyJson ? untagFields(parseExactly(text).result) : message.result;
      if (error) call.reject(errorFrom(error.data));
      else if (!call.isAbandoned) call.resolve(restoreBytes(result, call.bytes, attached));
      else if (call.undo) this.#undo(call, result);
      this.#pending.delete(id);
    }
  }

  #report(status) {
    if (this.#onStatus) queueMicrotask(() => this.#onStatus(status));
  }

  // A call that was never written cannot have run, so it is safe to send in a new session.
  #end(error, mayStartAgain) {
    const calls = [...this.#pending.values()];
    const { everWritten } = this.#session.replayBuffer;
    const canRetry = (call) =>
      mayStartAgain && !call.isAbandoned && !call.givesAgain && call.position > everWritten;
    this.#session = null;
    this.#hasSeenRestart = mayStartAgain;
    this.#pending.clear();
    this.#giving.clear();
    // A server that has refused a call may have released its host functions, so it gets new keys.
    this.#functions.releaseAll();
    for (const call of calls) if (canRetry(call) && call.keys.length) this.#frame(call);
    this.#report("disconnected");
    // Another client may be the first to use those rooms, so this one does not wait for a call.
    if (mayStartAgain && !this.#grants.again().next().done) void this.session;
    for (const call of calls) {
      if (canRetry(call)) this.#start(call);
      else call.reject(error);
    }
  }
}
