// Lets a session go on after a dropped connection, with nothing lost or repeated. It counts the
// messages received, and keeps those sent until the server acknowledges them.
// sandroom/api/replay_buffer.py is the other end.

export const LINGER = 60; // seconds for which the server keeps a session with no connection
const ACK_AFTER_MESSAGES = 64;
const ACK_AFTER_BYTES = 1 << 20;

export class ReplayBuffer {
  received = 0;
  everWritten = 0; // the last position that was written to any connection
  #unacknowledged = [];
  #acknowledged = 0;
  #written = 0;
  #reported = 0;
  #unreportedBytes = 0;

  // Queues a frame, and returns its position, counted from 1.
  put(frame) {
    return this.#acknowledged + this.#unacknowledged.push(frame);
  }

  // Returns the next frame to write. An acknowledgement that is due comes first, and is not counted.
  take() {
    const { received } = this;
    if (
      received - this.#reported >= ACK_AFTER_MESSAGES ||
      this.#unreportedBytes >= ACK_AFTER_BYTES
    ) {
      this.#reported = received;
      this.#unreportedBytes = 0;
      return JSON.stringify({ jsonrpc: "2.0", method: "rpc.ack", params: { received } });
    }
    const frame = this.#unacknowledged[this.#written - this.#acknowledged];
    if (frame) this.everWritten = Math.max(this.everWritten, ++this.#written);
    return frame;
  }

  count(frame) {
    this.received++;
    this.#unreportedBytes += frame.length ?? frame.byteLength;
  }

  acknowledge(count) {
    if (!(Number.isInteger(count) && this.#acknowledged <= count && count <= this.everWritten)) {
      throw new RangeError(`${count} is not a count of messages that were sent`);
    }
    this.#unacknowledged.splice(0, count - this.#acknowledged);
    this.#acknowledged = count;
    this.#written = Math.max(this.#written, count);
  }

  // On a new connection, writing starts again after the `count` that the server has.
  resume(count) {
    this.acknowledge(count);
    this.#written = count;
  }
}
