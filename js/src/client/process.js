// A process that runs in a room, and what commands give back.
import { newDecoder, toUtf8 } from "../bytes.js";
import { camelCase } from "./wire.js";

export const resultOf = (result) => ({
  ok: result.exit_code === 0 && result.stopped_by === null,
  ...camelCase(result),
  stdoutBytes: result.stdout_bytes ?? toUtf8(result.stdout),
  stderrBytes: result.stderr_bytes ?? toUtf8(result.stderr),
});

// Makes a function that decodes whole characters, however the bytes of each stream were split.
// Calling it without bytes ends that stream.
export function streamDecoder() {
  const decoders = { stdout: newDecoder(), stderr: newDecoder(), display: newDecoder() };
  return (name, bytes) => decoders[name].decode(bytes, { stream: Boolean(bytes) });
}

// Gives a cell's outputs in order, as `Cell.events` does in sandroom/api/results.py.
export function eventsOf({ order, stdoutBytes, stderrBytes, outputs, text }) {
  const printed = { stdout: stdoutBytes, stderr: stderrBytes };
  const decode = streamDecoder();
  const event = (type, fields) => ({ type, text: "", data: {}, displayId: null, wait: false, ...fields });
  order ??= [
    ...Object.entries(printed).map(([type, bytes]) => ({ type, start: 0, end: bytes.length })),
    ...outputs.map((_, start) => ({ type: "display", start, end: start + 1 })),
    { type: "result", start: 0, end: 0 },
  ];
  return order.flatMap(({ type, start, end }) => {
    if (printed[type]) {
      const piece = decode(type, printed[type].subarray(start, end));
      const whole = end === printed[type].length ? piece + decode(type) : piece;
      return whole ? [event(type, { text: whole })] : [];
    }
    if (start < end) return [event(type, { data: outputs[start] })];
    return text === null ? [] : [event(type, { data: { "text/plain": text } })];
  });
}

function warn(text) {
  if (globalThis.process?.emitWarning) globalThis.process.emitWarning(text, "SandroomWarning");
  else console.warn(text);
}

export class Process {
  #call;
  #offset = 0;
  #unread = []; // newest first
  #decode = streamDecoder();

  // `call` calls a method on the process's room.
  constructor(call, { id, pid }) {
    this.id = id;
    this.pid = pid;
    this.#call = (method, params, options) => call(method, { ...params, process: id }, options);
  }

  async *output(options) {
    let ended = false;
    while (this.#unread.length || !ended) {
      if (this.#unread.length) {
        yield this.#unread.pop();
        continue;
      }
      const read = await this.#call("read_output", { offset: this.#offset }, options);
      const size = read.pieces.reduce((sum, [, data]) => sum + data.length, 0);
      const skipped = read.offset - size - this.#offset;
      if (skipped > 0) {
        warn(`The process ${this.id} wrote ${skipped} bytes that were dropped before they were read.`);
      }
      this.#unread = read.pieces.reverse();
      this.#offset = read.offset;
      ended = read.ended;
    }
  }

  async *[Symbol.asyncIterator]() {
    for await (const piece of this.output()) {
      const text = this.#decode(...piece);
      if (text) yield text;
    }
    const rest = this.#decode("stdout") + this.#decode("stderr");
    if (rest) yield rest;
  }

  async write(data) {
    await this.#call("write_input", { data });
  }

  async closeStdin() {
    await this.#call("write_input", { end: true });
  }

  async resize(rows, columns) {
    await this.#call("resize", { rows, columns });
  }

  async kill(signal = 9) {
    await this.#call("signal", { signal });
  }

  async wait({ signal, ...options } = {}) {
    return resultOf(await this.#call("wait", options, { signal }));
  }
}
