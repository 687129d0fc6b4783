// One session with a server, on a WebSocket that is made again when it drops.
import { toHex } from "../bytes.js";
import { SandroomError } from "../errors.js";
import { LINGER, Mailbox } from "./mailbox.js";
import { errorFrom, readFrame, writeFrame } from "./wire.js";

const [NORMAL, SILENT, UNAUTHORIZED, OVERFULL] = [1000, 4000, 4401, 4429];
const UNSURE = "A call that was under way may or may not have run.";
// It cancels nothing, and is answered. A page cannot send a WebSocket's own ping.
const PING = writeFrame({ id: "ping", method: "rpc.cancel", params: { id: "ping" } });

export const lost = (message, hint = "Check that `sandroom serve` is running at that URL.") =>
  new SandroomError("connection_lost", message, hint);

export class Session {
  #opening;
  mailbox = new Mailbox();
  opened = new Promise((resolve, reject) => (this.#opening = { resolve, reject }));
  #server;
  #listener;
  #name = toHex(crypto.getRandomValues(new Uint8Array(16)));
  #patience;
  #socket = null; // once it has been greeted
  #hangUp;
  #isOver = false;

  // `listener` has receive(frame), status(name) and end(error, whether a new session may work).
  constructor(server, listener) {
    this.#server = server;
    this.#listener = listener;
    this.#patience = server.heartbeat;
    this.opened.catch(() => {});
    this.#stayConnected().catch((error) => this.end(error));
  }

  // Gives the frame's position.
  post(frame) {
    const position = this.mailbox.put(frame);
    this.#flush();
    return position;
  }

  end(error, mayStartAgain = false) {
    if (this.#isOver) return;
    this.#isOver = true;
    this.#hangUp?.(NORMAL);
    this.#opening.reject(error);
    this.#listener.end(error, mayStartAgain);
  }

  #flush() {
    for (let frame; this.#socket?.readyState === 1 && (frame = this.mailbox.take());) {
      this.#socket.send(frame);
    }
  }

  #receive(socket, data) {
    const frame = readFrame(data);
    const { method, params } = frame.message;
    if (!this.#socket) {
      this.mailbox.resume(params.received);
      this.#socket = socket;
      this.#opening.resolve();
      this.#listener.status("connected");
    } else if (method === "rpc.ack") {
      this.mailbox.acknowledge(params.received);
    } else {
      this.#patience = this.#server.heartbeat;
      this.mailbox.count(data);
      this.#listener.receive(frame);
    }
    this.#flush();
  }

  // Resolves when the connection is over, with its code and whether the server had greeted it.
  #connect(query, receive = (socket, data) => this.#receive(socket, data)) {
    const { WebSocket, url, token } = this.#server;
    const address = `ws${url.slice(4)}/rpc?binary=1&session=${this.#name}${query}`;
    const socket = new WebSocket(address, ["sandroom", `bearer.${token}`]);
    socket.binaryType = "arraybuffer";
    return new Promise((resolve) => {
      let [isLive, wasGreeted, silences] = [true, false, 0];
      const hangUp = (code, isOurs = true) => {
        if (!isLive) return;
        [isLive, this.#socket] = [false, null];
        clearInterval(watchdog);
        resolve({ code, wasGreeted });
        if (isOurs) socket.close(code);
      };
      const watchdog = setInterval(() => {
        if (++silences === 2 && this.#socket) this.post(PING);
        if (silences < 3) return;
        this.#patience *= 2; // or a large message on a slow link would never get through
        hangUp(SILENT);
      }, this.#patience * 1000);
      this.#hangUp = hangUp;
      socket.addEventListener("close", ({ code }) => hangUp(code, false));
      // Not every host follows a failed handshake with a "close".
      socket.addEventListener("error", () => setTimeout(hangUp, wasGreeted ? 100 : 0, null, false));
      socket.addEventListener("message", ({ data }) => {
        [wasGreeted, silences] = [true, 0];
        try {
          if (isLive) receive(socket, data);
        } catch (error) {
          this.end(lost(`That is no Sandroom server: ${error.message}.`));
        }
      });
    });
  }

  // A WebSocket never tells why it was refused, but the same path does over HTTP.
  async #refusal() {
    const { url, token } = this.#server;
    const request = { headers: { Authorization: `Bearer ${token}` }, redirect: "manual" };
    try {
      const reply = await fetch(`${url}/rpc`, { ...request, signal: AbortSignal.timeout(5000) });
      const { error } = await reply.json();
      if (error.code !== "invalid_request") return errorFrom(error);
      return lost(
        "The server refused the WebSocket.",
        "The tenant may be past its rate or its count of sessions. A proxy must pass WebSockets on.",
      );
    } catch {
      return lost(
        `No Sandroom server answers at ${url}.`,
        "Check that `sandroom serve` is running there. A page of another origin needs its --origin.",
      );
    }
  }

  // Only if the session is gone does the server let its name start a new one.
  async #isForgotten() {
    return (await this.#connect("", () => this.#hangUp(NORMAL))).wasGreeted;
  }

  async #stayConnected() {
    for (let dropped = null; !this.#isOver;) {
      const resuming = dropped === null ? "" : `&received=${this.mailbox.received}`;
      const { code, wasGreeted } = await this.#connect(resuming);
      if (this.#isOver) return;
      if (wasGreeted) {
        dropped = Date.now();
        this.#listener.status("reconnecting");
      }
      if (code === OVERFULL) throw lost(`Too much from the server was unread. ${UNSURE}`);
      if (!wasGreeted || code === UNAUTHORIZED) {
        const refusal = await this.#refusal();
        if (dropped === null || refusal.code === "unauthorized") throw refusal;
        if (!this.#isOver && (await this.#isForgotten())) {
          return this.end(lost(`The server has restarted, or ended the session. ${UNSURE}`), true);
        }
      }
      const away = Date.now() - dropped;
      if (away > LINGER * 1000) throw lost(`The connection to the server was lost. ${UNSURE}`);
      await new Promise((resolve) => setTimeout(resolve, Math.min(20 + away / 2, 1000)));
    }
  }
}
