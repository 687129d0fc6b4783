// This end of sandroom/api/replay_buffer.py: it counts what came, and keeps what is not known to have gone.

export const LINGER = 60; // seconds for which the server keeps a session with no connection
const [ACK_AFTER_MESSAGES, ACK_AFTER_BYTES] = [64, 1 << 20];

export class Mailbox {
  received = 0;
  everWritten = 0;
  #kept = [];
  #acknowledged = 0;
  #written = 0;
  #told = 0;
  #untoldBytes = 0;

  // Gives its position, from 1.
  put(frame) {
    return this.#acknowledged + this.#kept.push(frame);
  }

  // The next to write. An acknowledgement that is due comes first, and is not counted.
  take() {
    const { received } = this;
    if (received - this.#told >= ACK_AFTER_MESSAGES || this.#untoldBytes >= ACK_AFTER_BYTES) {
      [this.#told, this.#untoldBytes] = [received, 0];
      return JSON.stringify({ jsonrpc: "2.0", method: "rpc.ack", params: { received } });
    }
    const frame = this.#kept[this.#written - this.#acknowledged];
    if (frame) this.everWritten = Math.max(this.everWritten, ++this.#written);
    return frame;
  }

  count(frame) {
    this.received++;
    this.#untoldBytes += frame.length ?? frame.byteLength;
  }

  acknowledge(count) {
    if (!(Number.isInteger(count) && this.#acknowledged <= count && count <= this.everWritten)) {
      throw new RangeError(`${count} is not a count of messages that were sent`);
    }
    this.#kept.splice(0, count - this.#acknowledged);
    this.#acknowledged = count;
    this.#written = Math.max(this.#written, count);
  }

  resume(count) {
    this.acknowledge(count);
    this.#written = count;
  }
}
