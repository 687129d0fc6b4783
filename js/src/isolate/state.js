// An idle isolate as data: the blocks of memory that differ from a new one's, and its files.
export const BLOCK = 4096;
const WORDS = BLOCK / 4;

function differs(memory, pristine, start) {
  const end = start + WORDS;
  let at = start;
  if (start < pristine.length) while (at < end && memory[at] === pristine[at]) at++;
  else while (at < end && memory[at] === 0) at++;
  return at < end;
}

export function captureState({ memory, program }, files) {
  const [words, pristine] = [memory, program.pristine].map((bytes) => new Int32Array(bytes.buffer));
  const blocks = new Map();
  for (let number = 0; number * BLOCK < memory.length; number++) {
    if (differs(words, pristine, number * WORDS)) {
      blocks.set(number, memory.slice(number * BLOCK, (number + 1) * BLOCK));
    }
  }
  return { program, size: memory.length, blocks, files };
}

export function applyState(machine, state) {
  machine.growTo(state.size);
  const { memory } = machine;
  for (const [number, data] of state.blocks) memory.set(data, number * BLOCK);
}
