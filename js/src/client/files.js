// Reads and writes a room's files in chunks. `call` is a function that calls a method on the room.
import { asBytes, concat, toHex, toUtf8 } from "../bytes.js";
import { formatSize, show } from "../checks.js";
import { invalid, SandroomError } from "../errors.js";

export const CHUNK = 2 << 20;
export const SMALL_FILE = 256 << 10;
const MOST_ALLOCATED = 2 ** 31 - 1; // ahead of the data, on the room's word

// Splits text or bytes into chunks. Empty data gives one empty chunk.
export function chunksOf(data) {
  const bytes = typeof data === "string" ? toUtf8(data) : asBytes(data);
  if (!bytes) throw invalid(`data takes text or bytes, not ${show(data)}.`);
  const chunks = [];
  for (let start = 0; start === 0 || start < bytes.length; start += CHUNK) {
    chunks.push(bytes.subarray(start, start + CHUNK));
  }
  return chunks;
}

// Caps the bytes that are read, because a sparse file can be far larger than the room's disk.
export class ReadBudget {
  #limit;
  #spent = 0;

  constructor(limit) {
    this.#limit = limit;
  }

  get left() {
    return this.#limit - this.#spent;
  }

  check(size, path) {
    if (this.#spent + size <= this.#limit) return;
    const message = `${show(path)} is larger than ${formatSize(this.#limit)}.`;
    throw new SandroomError("too_large", message, "Raise maxSize, or read it in parts.");
  }

  spend(size, path) {
    this.check(size, path);
    this.#spent += size;
  }
}

// The calls of one transfer read or write one version of a file between them.
const newTransferId = () => toHex(crypto.getRandomValues(new Uint8Array(12)));

function cancelTransfer(call, transfer) {
  call("cancel_transfer", { transfer }).catch(() => {}); // it must not hide the first failure
}

// Passes each chunk of a file to `onChunk`, and awaits it. `params` are those of read_file.
export async function readChunks(call, params, { signal, budget }, onChunk) {
  const read = (more) => call("read_file", { ...params, offset: 0, ...more }, { signal });
  const deliver = (chunk) => {
    budget.spend(chunk.length, params.path);
    return onChunk(chunk);
  };
  // Most files are small, and one plain call reads them with nothing left open.
  const start = await read({ length: SMALL_FILE });
  if (start.length < SMALL_FILE) return void (await deliver(start));
  const transfer = newTransferId();
  try {
    for (let part = 0; ; part++) {
      const chunk = await read({ transfer, part, length: CHUNK });
      await deliver(chunk);
      if (chunk.length < CHUNK) return;
    }
  } catch (error) {
    cancelTransfer(call, transfer);
    throw error;
  }
}

// A large file goes straight into one array of its stated size, since joining chunks would take
// twice that. Only what the size did not foresee, as through a symlink, has to be joined.
export async function readWhole(call, params, options) {
  const { signal, budget } = options;
  const extra = [];
  let whole;
  let size = 0;
  const statedSize = async () => {
    const info = await call("stat", { path: params.path, user: params.user }, { signal });
    return Math.min(info.size, budget.left + CHUNK, MOST_ALLOCATED);
  };
  await readChunks(call, params, options, async (chunk) => {
    whole ??= new Uint8Array(chunk.length < CHUNK ? chunk.length : await statedSize().catch(() => 0));
    if (extra.length || size + chunk.length > whole.length) return void extra.push(chunk);
    whole.set(chunk, size);
    size += chunk.length;
  });
  return size === whole.length && !extra.length ? whole : concat([whole.subarray(0, size), ...extra]);
}

// Writes all of the chunks or none. They may come from an async iterable.
export async function writeChunks(call, params, { signal }, chunks) {
  const write = (more) => call("write_file", { ...params, ...more }, { signal });
  let transfer; // a file of one chunk needs none
  let part = 0;
  let previous; // held back until it is known whether it is the last
  try {
    for await (const chunk of chunks) {
      if (previous) {
        transfer ??= newTransferId();
        await write({ data: previous, transfer, part: part++, more: true });
      }
      previous = chunk;
    }
    await write({ data: previous ?? "", transfer, part });
  } catch (error) {
    if (transfer) cancelTransfer(call, transfer);
    throw error;
  }
}
