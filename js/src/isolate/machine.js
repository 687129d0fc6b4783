// One WebAssembly instance, its mailbox and its fuel.
// It meters as sandroom/walls/isolate/machine.py does.
import { toHex } from "../bytes.js";
import { SandroomError } from "../errors.js";

export const PAGE = 65536;
const [KIND, FUEL, STOP, SIZE, DATA, PAGES, BUILD] = [0, 1, 2, 3, 4, 5, 6]; // words of the mailbox
// Why the guest called the host, and what the host tells it to do. guest/isolate/shim.h has both.
const [READS, WRITES, OUT_OF_MEMORY] = [2, 3, 4];
const [CONTINUE, UNWIND] = [0, 1];
const GAS_SLICE = 2_000_000; // gas between two looks at the clock
// Free gas for a stopped guest to unwind its stack. If a built-in needs more, the guest traps and
// its variables are lost. The smaller amount is for a guest that ran out of gas.
const GRACE = 1_000_000;
const LONG_GRACE = 20_000_000;

export const now = () => performance.now() / 1000;

// The instance trapped, or broke the protocol, and cannot be used again.
export class Crashed extends Error {}
export const malformed = () => new Crashed("it sent a malformed message");

// The budget of one run.
export class Meter {
  used = 0;
  stop = null;
  raised = null; // [error], if the caller's callback threw while the guest was running

  constructor(gas, deadline) {
    this.gas = gas;
    this.deadline = deadline;
  }

  check() {
    if (!this.stop && this.used > this.gas) this.stop = "gas";
    else if (!this.stop && now() >= this.deadline) this.stop = "timeout";
    return this.stop;
  }
}

// One function serves all instances, since one for each would cost memory.
let currentHandler;
const IMPORTS = { sandroom: { host: () => currentHandler() } };

function instantiate(module) {
  try {
    return new WebAssembly.Instance(module, IMPORTS).exports;
  } catch (error) {
    if (error instanceof WebAssembly.LinkError || error instanceof TypeError) throw error;
    throw new SandroomError(
      "too_many_rooms",
      `This process cannot hold another isolate: ${error.message}`,
      "Close some. Each takes several GiB of address space.",
    );
  }
}

// A guest module, and what is the same for all its instances.
export class Program {
  constructor(module, code) {
    const exports = instantiate(module);
    this.module = module;
    this.code = code; // () => its bytes, on a host that has them
    this.mailbox = exports.mailbox();
    this.pristine = new Uint8Array(exports.memory.buffer).slice();
    this.pages = this.pristine.length / PAGE;
    this.build = this.pristine.subarray(this.mailbox + 4 * BUILD, this.mailbox + 4 * BUILD + 32);
    this.id = toHex(this.build);
  }
}

export class Machine {
  isRunning = false;
  #exports;
  #enter;

  constructor(program) {
    this.program = program;
    this.#exports = instantiate(program.module);
    // It never suspends. This only gives it a stack of its own, since a worker's is too small.
    this.#enter = WebAssembly.promising?.(this.#exports.enter) ?? this.#exports.enter;
  }

  get usable() {
    return this.#exports !== null;
  }

  // This view is valid only until the memory grows.
  get memory() {
    return new Uint8Array(this.#exports.memory.buffer);
  }

  growTo(size) {
    try {
      this.#exports.memory.grow((size - this.memory.length) / PAGE);
    } catch (error) {
      const message = `The host has no memory for the isolate: ${error.message}`;
      throw new SandroomError("too_many_rooms", message, "Close some isolates.");
    }
  }

  // Makes the function to call each time the guest calls the host, and once more at the end.
  // `unread` is the message that the guest will read next. `pages` caps its memory.
  #makeHandler(unread, meter, pages, answer) {
    const { memory } = this.#exports;
    const mailbox = () => new Int32Array(memory.buffer, this.program.mailbox, BUILD);
    const slice = () => Math.min(GAS_SLICE, meter.gas - meter.used);
    let box = mailbox();
    let granted = slice();
    let unwinding = false;
    box[FUEL] = granted;
    box[SIZE] = unread.length;
    box[PAGES] = pages;

    function data(size) {
      const offset = box[DATA] >>> 0;
      if (offset + size > memory.buffer.byteLength)
        throw new Crashed("it pointed outside its memory");
      return new Uint8Array(memory.buffer, offset, size);
    }

    return () => {
      if (!box.length) box = mailbox(); // the memory has grown
      const kind = box[KIND];
      box[KIND] = 0;
      if (!unwinding) meter.used += granted - box[FUEL];
      if (kind === OUT_OF_MEMORY) {
        meter.stop ??= "memory";
      } else if (!unwinding && !meter.check() && kind === READS) {
        data(unread.length).set(unread);
      } else if (!meter.stop && kind === WRITES) {
        unread = answer(data(box[SIZE] >>> 0));
        box[SIZE] = unread.length;
      }
      if (!meter.stop && !unwinding) {
        box[FUEL] = granted = slice();
        box[STOP] = CONTINUE;
      } else if (!unwinding && kind !== OUT_OF_MEMORY) {
        box[FUEL] = meter.stop === "gas" ? GRACE : LONG_GRACE;
        box[STOP] = UNWIND;
        unwinding = true;
      } else if (kind === READS || kind === WRITES) {
        box[STOP] = UNWIND;
      }
    };
  }

  #call(handler, enter) {
    const outer = currentHandler;
    try {
      currentHandler = handler;
      this.isRunning = true;
      return enter();
    } finally {
      currentHandler = outer;
      this.isRunning = false;
    }
  }

  // Runs the guest until it returns. `answer` gets each message that it writes.
  async enter(message, meter, pages, answer) {
    const handler = this.#makeHandler(message, meter, pages, answer);
    try {
      await this.#call(handler, this.#enter);
    } catch (error) {
      this.close();
      throw new Crashed(error.message.slice(-200));
    }
    handler(); // counts the last of the gas
  }

  // As `enter`, but on the caller's stack, so that it can serve another guest's message.
  enterNow(message, meter, pages, answer) {
    try {
      this.#call(this.#makeHandler(message, meter, pages, answer), this.#exports.enter);
    } catch (error) {
      this.close();
      throw error instanceof SandroomError ? error : new Crashed(error.message.slice(-200));
    }
  }

  close() {
    this.#exports = this.#enter = null;
  }
}
