// Strips TypeScript's types with sucrase, in a guest of its own that runs no cells. That guest's
// whole memory is overwritten before each use, so one source leaves nothing for the next.
import { readBundle } from "./bundles.js";
import { loadedProgram } from "./guest.js";
import { Crashed, Machine, malformed, Meter, PAGE } from "./machine.js";
import { dumps, loads } from "./values.js";

// As in sandroom/walls/isolate/typescript.py, which explains them.
const LEAST_MEMORY = 32 << 20;
const GAS = 50_000_000;
const GAS_PER_BYTE = 3000;
const TOO_COMPLEX = "This TypeScript is too large or too deeply nested to compile";

let warmMemory; // of a guest that has loaded sucrase
let idle;

export const isTypeScript = (name) => /\.[mc]?ts$/.test(name);

// Has gas of its own, and stops when `parent` does.
class ChildMeter extends Meter {
  #parent;

  constructor(gas, parent) {
    super(gas, Infinity);
    this.#parent = parent;
  }

  check() {
    this.stop ??= this.#parent.check();
    return super.check();
  }
}

// Gives the guest's result, or undefined if it was stopped.
function ask(machine, message, meter, memory) {
  let result;
  const answer = (data) => {
    const [kind, value] = loads(data);
    if (kind === "bundle") return readBundle(value);
    if (kind !== "done") throw malformed();
    result = value;
    return dumps(null);
  };
  try {
    machine.enterNow(message, meter, Math.floor((machine.memory.length + memory) / PAGE), answer);
  } catch (error) {
    if (!(error instanceof Crashed)) throw error;
    return undefined;
  }
  return meter.stop ? undefined : result;
}

function warmMachine(program) {
  if (!warmMemory) {
    const machine = new Machine(program);
    ask(machine, dumps(["strip", "", false]), new Meter(Infinity, Infinity), LEAST_MEMORY);
    warmMemory = machine.memory.slice();
  }
  const machine = idle ?? new Machine(program);
  idle = undefined;
  machine.growTo(warmMemory.length);
  machine.memory.set(warmMemory);
  return machine;
}

// Gives JavaScript with the same lines. For a source that does not compile, it throws. The work
// stops with `meter`, but is not charged to it, and may take `memory` bytes.
export function stripTypes(code, meter, memory, isModule = false) {
  const machine = warmMachine(loadedProgram());
  const message = dumps(["strip", code, isModule]);
  const ownMeter = new ChildMeter(GAS + GAS_PER_BYTE * message.length, meter);
  const result = ask(machine, message, ownMeter, Math.max(memory, LEAST_MEMORY));
  if (typeof result?.code !== "string") {
    return `throw new RangeError("${TOO_COMPLEX}");\n// This TypeScript does not compile.`;
  }
  if (machine.memory.length === warmMemory.length) idle = machine;
  return result.code;
}
