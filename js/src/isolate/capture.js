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
    if (data.length > space) [data, this.truncated] = [data.subarray(0, space), true];
    this.kept = extend(this.kept, data);
    const text = this.#onText && (this.#decoder ??= newDecoder()).decode(data, { stream: true });
    if (text) (0, this.#onText)(text);
  }
}
