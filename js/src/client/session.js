// One session with a server, on a WebSocket that is made again when it drops.
import { toHex } from "../bytes.js";
import { SandroomError } from "../errors.js";
import { LINGER, ReplayBuffer } from "./replay_buffer.js";
import { errorFrom, readFrame, writeFrame } from "./wire.js";

const OPEN = 1; // a WebSocket's readyState
// The WebSocket's close codes.
const NORMAL = 1000;
const TIMED_OUT = 4000;
const UNAUTHORIZED = 4401;
const BUFFER_FULL = 4429;

const OUTCOME_UNKNOWN = "A call that was under way may or may not have run.";
// A page cannot send a WebSocket's own ping. This request cancels nothing, but gets a reply.
const PING = writeFrame({ id: "ping", method: "rpc.cancel", params: { id: "ping" } });

export const connectionLost = (
  message,
  hint = "Check that `sandroom serve` is running at that URL.",
) => new SandroomError("connection_lost", message, hint);

export class Session {
  #opening;
  replayBuffer = new ReplayBuffer();
  opened = new Promise((resolve, reject) => (this.#opening = { resolve, reject }));
  #server;
  #listener;
  #id = toHex(crypto.getRandomValues(new Uint8Array(16)));
  #heartbeatSeconds;
  #socket = null; // set once the server's first message has come
  #disconnect;
  #hasEnded = false;

  // `listener` has receive(frame), status(name) and end(error, whether a new session may work).
  // With `waits`, a server that is away at the start is waited for, as it is after a drop.
  constructor(server, waits, listener) {
    this.#server = server;
    this.#listener = listener;
    this.#heartbeatSeconds = server.heartbeat;
    this.opened.catch(() => {});
    this.#stayConnected(waits ? Date.now() + LINGER * 1000 : 0).catch((error) => this.end(error));
  }

  // Returns the frame's position in the session.
  send(frame) {
    const position = this.replayBuffer.put(frame);
    this.#flush();
    return position;
  }

  end(error, mayStartAgain = false) {
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    this.#disconnect?.(NORMAL);
    this.#opening.reject(error);
    this.#listener.end(error, mayStartAgain);
  }

  #flush() {
    while (this.#socket?.readyState === OPEN) {
      const frame = this.replayBuffer.take();
      if (!frame) return;
      this.#socket.send(frame);
    }
  }

  #receive(socket, data) {
    const frame = readFrame(data);
    const { method, params } = frame.message;
    if (!this.#socket) {
      this.replayBuffer.resume(params.received);
      this.#socket = socket;
      this.#opening.resolve();
      this.#listener.status("connected");
    } else if (method === "rpc.ack") {
      this.replayBuffer.acknowledge(params.received);
    } else {
      this.#heartbeatSeconds = this.#server.heartbeat;
      this.replayBuffer.count(data);
      this.#listener.receive(frame);
    }
    this.#flush();
  }

  // Resolves when the connection is over, with its code and whether the server had accepted it.
  #connect(query, receive = (socket, data) => this.#receive(socket, data)) {
    const { WebSocket, url, token } = this.#server;
    const address = `ws${url.slice(4)}/rpc?binary=1&states=1&tags=1&session=${this.#id}${query}`;
    const socket = new WebSocket(address, ["sandroom", `bearer.${token}`]);
    socket.binaryType = "arraybuffer";
    return new Promise((resolve) => {
      let isLive = true;
      let wasAccepted = false;
      let missedBeats = 0;
      const disconnect = (code, shouldClose = true) => {
        if (!isLive) return;
        isLive = false;
        this.#socket = null;
        clearInterval(watchdog);
        resolve({ code, wasAccepted });
        if (shouldClose) socket.close(code);
      };
      const watchdog = setInterval(() => {
        if (++missedBeats === 2 && this.#socket) this.send(PING);
        if (missedBeats < 3) return;
        this.#heartbeatSeconds *= 2; // or a large message on a slow link would never get through
        disconnect(TIMED_OUT);
      }, this.#heartbeatSeconds * 1000);
      this.#disconnect = disconnect;
      socket.addEventListener("close", ({ code }) => disconnect(code, false));
      // Not every host follows a failed handshake with a "close".
      socket.addEventListener("error", () =>
        setTimeout(disconnect, wasAccepted ? 100 : 0, null, false),
      );
      socket.addEventListener("message", ({ data }) => {
        wasAccepted = true;
        missedBeats = 0;
        try {
          if (isLive) receive(socket, data);
        } catch (error) {
          this.end(connectionLost(`That is no Sandroom server: ${error.message}.`));
        }
      });
    });
  }

  // A WebSocket never tells why it was refused, but the same path does over HTTP.
  async #whyRefused() {
    const { url, token } = this.#server;
    const request = { headers: { Authorization: `Bearer ${token}` }, redirect: "manual" };
    try {
      const reply = await fetch(`${url}/rpc`, { ...request, signal: AbortSignal.timeout(5000) });
      const { error } = await reply.json();
      if (error.code !== "invalid_request") return errorFrom(error);
      return connectionLost(
        "The server refused the WebSocket.",
        "The tenant may be past its rate or its count of sessions. A proxy must pass WebSockets on.",
      );
    } catch {
      return connectionLost(
        `No Sandroom server answers at ${url}.`,
        "Check that `sandroom serve` is running there. A page of another origin needs its --origin.",
      );
    }
  }

  // The server lets an id start a new session only if it no longer has the old one.
  async #hasServerForgotten() {
    return (await this.#connect("", () => this.#disconnect(NORMAL))).wasAccepted;
  }

  async #stayConnected(waitsUntil) {
    for (let droppedAt = null; !this.#hasEnded;) {
      const resuming = droppedAt === null ? "" : `&received=${this.replayBuffer.received}`;
      const { code, wasAccepted } = await this.#connect(resuming);
      if (this.#hasEnded) return;
      if (wasAccepted) {
        droppedAt = Date.now();
        this.#listener.status("reconnecting");
      }
      if (code === BUFFER_FULL)
        throw connectionLost(`Too much from the server was unread. ${OUTCOME_UNKNOWN}`);
      if (!wasAccepted || code === UNAUTHORIZED) {
        const reason = await this.#whyRefused();
        if (droppedAt === null && reason.code === "connection_lost" && Date.now() < waitsUntil) {
          await new Promise((resolve) => setTimeout(resolve, 250));
          continue;
        }
        if (droppedAt === null || reason.code === "unauthorized") throw reason;
        if (!this.#hasEnded && (await this.#hasServerForgotten())) {
          return this.end(
            connectionLost(`The server has restarted, or ended the session. ${OUTCOME_UNKNOWN}`),
            true,
          );
        }
      }
      const downtime = Date.now() - droppedAt;
      if (downtime > LINGER * 1000)
        throw connectionLost(`The connection to the server was lost. ${OUTCOME_UNKNOWN}`);
      await new Promise((resolve) => setTimeout(resolve, Math.min(20 + downtime / 2, 1000)));
    }
  }
}
