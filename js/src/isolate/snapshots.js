// The stored form of an isolate, as docs/internals/isolates.md describes it.
import released from "../../guest/released.js";
import { concat, EMPTY, fromUtf8, toHex, toUtf8 } from "../bytes.js";
import { SandroomError } from "../errors.js";
import { isSavedCell } from "./approvals.js";
import { isWellFormed } from "./files.js";
import { ownProgram } from "./guest.js";
import { PAGE, Program } from "./machine.js";
import { platform, sha256 } from "./platform.js";
import { BLOCK } from "./state.js";
import { fits } from "./values.js";

const FORMAT = 2; // 1 is written unless a cell has stopped for approval
const MAGIC = toUtf8("sandroom-isolate");
// Where each field starts. The digest covers all that follows it.
const [VERSION, DIGEST, BUILD, GUEST_SIZE, INDEX_SIZE, CONTENT] = [16, 20, 52, 84, 88, 92];
const MAX_GUEST = 16 << 20;
const MAX_INDEX = 64 << 20;
const packedGuests = new WeakMap(); // by program
const importedPrograms = new WeakMap(); // by module
const carriedPrograms = new Map(); // by digest

const unusable = (message, hint) => new SandroomError("snapshot_unusable", message, hint);
const damaged = () => unusable("The snapshot is damaged.", "Restore it from a copy.");

async function transform(stream, data, limit = Infinity) {
  let offset = 0;
  // In small pieces, since a host may inflate all of one before the limit is looked at.
  const pull = (source) =>
    offset < data.length
      ? source.enqueue(data.subarray(offset, (offset += 32768)))
      : source.close();
  const reader = new ReadableStream({ pull }).pipeThrough(stream).getReader();
  const parts = [];
  let size = 0;
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    size += part.value.length;
    if (size > limit) {
      reader.cancel().catch(() => {});
      const hint = "Raise limits.memory or limits.disk.";
      throw unusable("The snapshot holds more than the limits allow.", hint);
    }
    parts.push(part.value);
  }
  return concat(parts);
}

const pack = (data) => transform(new CompressionStream("deflate"), data);
const unpack = (data, limit) => transform(new DecompressionStream("deflate"), data, limit);

async function packedGuest(program) {
  if (!program.code) {
    throw new SandroomError(
      "unsupported",
      "This host cannot read its guest's bytes, so a snapshot cannot carry them.",
      "Leave out withGuest.",
    );
  }
  if (!packedGuests.has(program)) packedGuests.set(program, await pack(program.code()));
  return packedGuests.get(program);
}

export async function encode(state, withGuest = Boolean(state.program.code)) {
  const { program, size, blocks, files, cell } = state;
  const listed = [...files].map(([path, { data, modified }]) => [
    path,
    data && data.length,
    modified,
  ]);
  const index = toUtf8(JSON.stringify({ size, blocks: [...blocks.keys()], files: listed, cell }));
  const contents = [...files.values()].map((entry) => entry.data ?? EMPTY);
  const guest = withGuest ? await packedGuest(program) : EMPTY;
  const body = await pack(concat([index, ...blocks.values(), ...contents]));
  const data = concat([MAGIC, new Uint8Array(CONTENT - VERSION), guest, body]);
  const view = new DataView(data.buffer);
  view.setUint32(VERSION, cell ? 2 : 1, true);
  view.setUint32(GUEST_SIZE, guest.length, true);
  view.setUint32(INDEX_SIZE, index.length, true);
  data.set(program.build, BUILD);
  data.set(await sha256(data.subarray(BUILD)), DIGEST);
  return data;
}

function imported(module) {
  if (!importedPrograms.has(module)) importedPrograms.set(module, new Program(module));
  return importedPrograms.get(module);
}

async function programFor(id, packed, { trustGuest, guests }) {
  const loaded = [await ownProgram(), ...guests.map(imported)].find((program) => program.id === id);
  if (loaded) return loaded;
  const madeBy = `The snapshot was made by another guest build, ${id.slice(0, 12)}`;
  if (!platform.compiles) {
    throw unusable(
      `${madeBy}, which this host cannot compile.`,
      "Import the isolate.wasm of the version that made it, and pass it in guests.",
    );
  }
  if (!packed.length) {
    throw unusable(
      `${madeBy}, and does not carry it.`,
      "Restore it with the version that made it, and take a snapshot({ withGuest: true }).",
    );
  }
  const code = await unpack(packed, MAX_GUEST);
  const digest = toHex(await sha256(code));
  if (!trustGuest && !released.includes(digest)) {
    throw unusable(
      `${madeBy}, which this version does not know.`,
      "Upgrade Sandroom. If you made the snapshot yourself, pass trustGuest: true.",
    );
  }
  if (!carriedPrograms.has(digest)) {
    carriedPrograms.set(digest, new Program(await WebAssembly.compile(code), () => code));
  }
  return carriedPrograms.get(digest);
}

function readState(program, body, indexSize, version) {
  let offset = 0;
  function take(size) {
    if (size < 0 || offset + size > body.length) throw damaged();
    return body.subarray(offset, (offset += size));
  }
  const { size, blocks, files, cell } = JSON.parse(fromUtf8(take(indexSize)));
  const isValid =
    version === (cell ? 2 : 1) &&
    (!cell || isSavedCell(cell)) &&
    fits([size, blocks, files], "iaa") &&
    size % PAGE === 0 &&
    size >= program.pages * PAGE &&
    size <= 2 ** 31 &&
    blocks.every((number) => Number.isInteger(number) && number >= 0 && number * BLOCK < size) &&
    files.every((file) => fits(file, "sIi") && isWellFormed(file[0], file[2]));
  if (!isValid) throw damaged();
  const state = { program, size, blocks: new Map(), files: new Map(), cell };
  for (const number of blocks) state.blocks.set(number, take(BLOCK));
  for (const [path, length, modified] of files) {
    state.files.set(path, { data: length === null ? null : take(length).slice(), modified });
  }
  if (offset !== body.length) throw damaged();
  return state;
}

export async function decode(data, quota, trust) {
  if (!MAGIC.every((byte, index) => data[index] === byte)) {
    throw unusable("This is not a snapshot of an isolate.", "Pass what snapshot() gave.");
  }
  const number = (at) =>
    new DataView(data.buffer, data.byteOffset, data.length).getUint32(at, true);
  try {
    const version = number(VERSION);
    if (version > FORMAT)
      throw unusable(`The snapshot has format ${version}.`, "Upgrade Sandroom.");
    const isWhole =
      toHex(await sha256(data.subarray(BUILD))) === toHex(data.subarray(DIGEST, BUILD));
    const start = CONTENT + number(GUEST_SIZE);
    const indexSize = number(INDEX_SIZE);
    if (!isWhole || indexSize > MAX_INDEX) throw damaged();
    const id = toHex(data.subarray(BUILD, GUEST_SIZE));
    const program = await programFor(id, data.subarray(CONTENT, start), trust);
    const maxSize = program.pages * PAGE + quota.memory + quota.disk + indexSize;
    return readState(program, await unpack(data.subarray(start), maxSize), indexSize, version);
  } catch (error) {
    throw error instanceof SandroomError ? error : damaged();
  }
}
