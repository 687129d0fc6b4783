// One stream of a cell's output, capped.
import { EMPTY, extend, newDecoder } from "../bytes.js";

export class Capture {
  kept = EMPTY;
  truncated = false;
  #limit;
  #onText;
  #decoder;

  constructor(limit, onText) {
    this.#limit = limit;
    this.#onText = onText;
  }

  write(data) {
    const space = this.#limit - this.kept.length;
    if (data.length > space) {
      data = data.subarray(0, space);
      this.truncated = true;
    }
    this.kept = extend(this.kept, data);
    const onText = this.#onText; // called as a plain function, so that it gets no `this`
    if (!onText) return;
    this.#decoder ??= newDecoder();
    const text = this.#decoder.decode(data, { stream: true });
    if (text) onText(text);
  }
}
