// Streams files and folders between this machine and a room, under Node.
//
// `room` has `call` and `listFiles`. Every name and size that it reports is hostile.
import { randomUUID } from "node:crypto";
import * as fsSync from "node:fs";
import * as fs from "node:fs/promises";
import { basename, dirname, isAbsolute, join, parse, posix, relative, sep } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { concat } from "../bytes.js";
import { checkType, show } from "../checks.js";
import { fileError, invalid, SandroomError } from "../errors.js";
import { CHUNK, readChunks, SMALL_FILE, writeChunks } from "./files.js";
import { hostCanHold, Twins } from "./local_names.js";
import { read as readUrls } from "../isolate/module_files.js";
import { readModules } from "../isolate/modules.js";

const MAX_FILES = 100_000;
// Small files travel in batches. They are read and written with synchronous calls, which cost a
// fraction of the others, so a batch is also the longest that the event loop waits.
const BATCH_ENTRIES = 256;
const BATCH_BYTES = 2 << 20;
const MAX_LINKS = 40;
const MAX_NAMED = 20;
const LOCAL_HINT = "This is a path on the client's machine.";
const UNFIT_NAME = "It is not a name that Windows can hold.";
const SEPARATOR = sep === "/" ? "/" : /[\\/]/;

const appendFile = promisify(fsSync.appendFile);

function localPath(path) {
  const text =
    path instanceof URL ? fileURLToPath(path) : checkType("A local path", path, "string");
  if (!text || text.includes("\0")) throw invalid(`${show(text)} is not a path.`);
  return text;
}

async function withLocalErrors(work) {
  try {
    return await work();
  } catch (error) {
    throw error?.syscall ? fileError(error.code, error.dest ?? error.path, LOCAL_HINT) : error;
  }
}

function listOf(paths) {
  const shown = paths.slice(0, MAX_NAMED).map((path) => JSON.stringify(path));
  const rest = paths.length - shown.length;
  return shown.join(", ") + (rest ? ` and ${rest} more` : "");
}

function warnOfSkipped(rule, paths) {
  if (paths.length)
    process.emitWarning(`${rule}, and left out ${listOf(paths)}.`, "SandroomWarning");
}

const modeInRoom = (stats) => (stats.mode & 0o100 ? 0o755 : 0o644);

// Opens what was listed as a regular file, and may since be a symlink or a FIFO.
function openListed(path) {
  const { O_RDONLY, O_NOFOLLOW = 0, O_NONBLOCK = 0 } = fsSync.constants;
  return fsSync.openSync(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
}

// Gives null for a file that is large, or has not the size that was listed.
function readSmall(path, size) {
  if (size > SMALL_FILE) return null;
  const fd = openListed(path);
  try {
    const data = Buffer.allocUnsafe(size + 1);
    return fsSync.readSync(fd, data) === size ? data.subarray(0, size) : null;
  } finally {
    fsSync.closeSync(fd);
  }
}

class Upload {
  #room;
  #user;
  #signal;
  #entries = [];
  #contents = [];
  #size = 0;
  skipped = [];

  constructor(room, { user, signal }) {
    this.#room = room;
    this.#user = user;
    this.#signal = signal;
  }

  async flush() {
    if (!this.#entries.length) return;
    const batch = { user: this.#user, entries: this.#entries, data: concat(this.#contents) };
    [this.#entries, this.#contents, this.#size] = [[], [], 0];
    await this.#room.call("write_files", batch, { signal: this.#signal });
  }

  async #add(entry, data) {
    this.#entries.push(entry);
    if (data) this.#contents.push(data);
    this.#size += data?.length ?? 0;
    if (this.#entries.length >= BATCH_ENTRIES || this.#size >= BATCH_BYTES) await this.flush();
  }

  // Without `fd`, it opens `from`, and follows a symlink.
  stream(from, stats, path, fd) {
    const params = { path, user: this.#user, mode: modeInRoom(stats), keep_mode: true };
    const chunks = fsSync.createReadStream(from, { fd, highWaterMark: CHUNK });
    return writeChunks(this.#room.call, params, { signal: this.#signal }, chunks);
  }

  async #file(from, stats, path) {
    const data = readSmall(from, stats.size);
    if (data) return this.#add({ path, size: data.length, mode: modeInRoom(stats) }, data);
    await this.flush();
    await this.stream(from, stats, path, openListed(from));
  }

  // A symlink inside a folder goes in as a symlink, so it brings nothing along.
  async folder(from, path) {
    await this.#add({ path, type: "directory" });
    for (const name of (await fs.readdir(from)).sort()) {
      const [child, to] = [`${from}${sep}${name}`, `${path}/${name}`];
      const stats = fsSync.lstatSync(child);
      if (stats.isFile()) {
        await this.#file(child, stats, to);
      } else if (stats.isDirectory()) {
        await this.folder(child, to);
      } else if (stats.isSymbolicLink()) {
        await this.#add({ path: to, type: "symlink", target: fsSync.readlinkSync(child) });
      } else {
        this.skipped.push(child);
      }
    }
  }
}

export function upload(room, source, target, options) {
  return withLocalErrors(async () => {
    const from = localPath(source);
    const ownName = basename(isAbsolute(from) ? join(from) : join(process.cwd(), from));
    const [stats, job] = [await fs.stat(from), new Upload(room, options)];
    const path = checkType("target", target ?? ownName, "string");
    await (stats.isDirectory() ? job.folder(from, path) : job.stream(from, stats, path));
    await job.flush();
    warnOfSkipped("upload() takes files, folders and symlinks", job.skipped);
  });
}

const statIfThere = (path) => fsSync.lstatSync(path, { throwIfNoEntry: false });

// Where a download may write. No symlink is followed below the path that the caller named.
//
// Node has no openat(), so a room that can write to the same folder could swap in a symlink between
// a check and its use. A path that enters one of the room's writable mounts is therefore refused.
class Destination {
  #writable;

  static async outside(writableMounts) {
    const destination = new Destination();
    // A mount that this machine does not have is on the server's.
    const found = writableMounts.map((mount) => fs.realpath(mount).catch(() => null));
    destination.#writable = (await Promise.all(found)).filter(Boolean);
    return destination;
  }

  #check(path) {
    for (const mount of this.#writable) {
      const below = relative(mount, path);
      if (below.split(sep)[0] !== ".." && !isAbsolute(below)) {
        throw invalid(`The room can write to ${show(mount)}.`, "Download to another folder.");
      }
    }
  }

  // Follows the symlinks in a path that the caller named, which need not exist yet.
  async resolve(path) {
    let resolved = process.cwd();
    let links = 0;
    const walk = async (text) => {
      const { root } = parse(text);
      resolved = root || resolved;
      for (const name of text.slice(root.length).split(SEPARATOR)) {
        const next = join(resolved, name);
        this.#check(next);
        const stats = statIfThere(next);
        if (!stats?.isSymbolicLink()) resolved = next;
        else if (++links > MAX_LINKS) throw fileError("ELOOP", path, LOCAL_HINT);
        else await walk(await fs.readlink(next));
      }
    };
    await walk(path);
    return resolved;
  }

  // Joins a name from the room to `root`, and makes the folders between them.
  pathBelow(root, name) {
    if (!hostCanHold(name)) throw fileError("EINVAL", name, UNFIT_NAME);
    const names = name.split("/");
    const isPlain = (each) => !["", ".", ".."].includes(each) && basename(each) === each;
    if (!names.every(isPlain) || name.includes("\0")) {
      throw fileError("EINVAL", name, "The room listed a name that is not a plain relative path.");
    }
    let path = root;
    for (const each of names) {
      if (path !== root) makeFolder(path);
      path = join(path, each);
      this.#check(path);
    }
    return path;
  }
}

function makeFolder(path) {
  const stats = statIfThere(path);
  if (!stats) fsSync.mkdirSync(path);
  else if (!stats.isDirectory()) throw fileError("ENOTDIR", path, LOCAL_HINT);
}

// A replaced file keeps its owner and permissions, except that it may become executable.
function inherit(fd, old, mode) {
  const becomesExecutable = mode & 0o100 && !(old.mode & 0o100);
  fsSync.fchmodSync(fd, (old.mode & 0o777) | (becomesExecutable ? (old.mode >> 2) & 0o111 : 0));
  try {
    fsSync.fchownSync(fd, old.uid, old.gid);
  } catch {
    try {
      fsSync.fchownSync(fd, -1, old.gid); // only root can give a file away
    } catch {} // and others may keep only a group that they are in
  }
}

// The file appears at `path` only once `fill` has written all of it to the descriptor.
async function writeAtomically(path, mode, fill) {
  const old = statIfThere(path);
  if (old?.isDirectory()) throw fileError("EISDIR", path, LOCAL_HINT);
  if (old && !old.isFile() && !old.isSymbolicLink()) {
    throw invalid(`${show(path)} is not a regular file.`, "Use readFile(), and write the bytes.");
  }
  const partial = join(dirname(path), `.sandroom-partial-${randomUUID()}`);
  const fd = fsSync.openSync(partial, "wx", old?.isFile() ? 0o600 : (mode & 0o755) | 0o600);
  try {
    try {
      if (old?.isFile()) inherit(fd, old, mode);
      await fill(fd);
    } finally {
      fsSync.closeSync(fd);
    }
    fsSync.renameSync(partial, path);
  } catch (error) {
    await fs.rm(partial, { force: true });
    throw error;
  }
}

const isSmall = (entry) => entry.type === "file" && entry.size <= SMALL_FILE;

// Splits a listing into runs whose small files can be read in one call.
function* runsOf(entries) {
  let [run, size] = [[], 0];
  for (const entry of entries) {
    run.push(entry);
    size += isSmall(entry) ? entry.size : 0;
    if (run.length >= BATCH_ENTRIES || size >= BATCH_BYTES) {
      yield run;
      [run, size] = [[], 0];
    }
  }
  if (run.length) yield run;
}

class Download {
  #room;
  #destination;
  #options;
  #failures = []; // for paths in the room that were not saved, while the others were

  constructor(room, destination, options) {
    this.#room = room;
    this.#destination = destination;
    this.#options = options;
  }

  // `contents` are the file's, if a batch has brought them.
  #save(source, path, mode, contents) {
    const params = { path: source, user: this.#options.user };
    if (contents) this.#options.budget.spend(contents.length, source);
    return writeAtomically(path, mode, (fd) =>
      contents
        ? fsSync.writeFileSync(fd, contents)
        : readChunks(this.#room.call, params, this.#options, (chunk) => appendFile(fd, chunk)),
    );
  }

  // Yields each entry, and a file's contents unless it needs calls of its own.
  async *#withSmallContents(entries) {
    const { user, signal } = this.#options;
    for (const run of runsOf(entries)) {
      const paths = run.filter(isSmall).map((entry) => entry.path);
      const contents = new Map();
      if (paths.length) {
        const { sizes, data } = await this.#room.call("read_files", { paths, user }, { signal });
        let end = 0;
        sizes.forEach((size, index) => {
          if (size !== null) contents.set(paths[index], data.subarray(end, (end += size)));
        });
      }
      for (const entry of run) yield [entry, contents.get(entry.path)];
    }
  }

  // Says whether `work` succeeded. One unreadable path in the room does not stop the others.
  async #unlessDenied(path, work) {
    try {
      await work();
      return true;
    } catch (error) {
      if (!(error instanceof SandroomError && error.code === "permission_denied")) throw error;
      this.#failures.push({ errno: "EACCES", path });
      return false;
    }
  }

  async file(source, info, target) {
    let path = await this.#destination.resolve(target);
    if (statIfThere(path)?.isDirectory())
      path = this.#destination.pathBelow(path, posix.basename(source));
    await fs.mkdir(dirname(path), { recursive: true });
    await this.#save(source, path, info.type === "file" ? info.mode : 0o644);
    return [path];
  }

  // A recursive listing shows a folder that the user may not read as an empty one.
  async #findDeniedFolders(listed) {
    const { user, signal } = this.#options;
    const parents = new Set(listed.map((entry) => posix.dirname(entry.name)));
    for (const { type, name, mode, path } of listed) {
      const isOpenToAll = (mode & 0o555) === 0o555;
      if (type === "directory" && !parents.has(name) && !isOpenToAll) {
        await this.#unlessDenied(path, () => this.#room.listFiles(path, { user, signal }));
      }
    }
  }

  async folder(source, target) {
    const { user, signal, budget, only = () => true } = this.#options;
    const listed = await this.#room.listFiles(source, { user, signal, recursive: true });
    const entries = listed.filter((entry) => only(entry));
    if (entries.length > MAX_FILES) throw fileError("E2BIG", source, "Pack them first.");
    const files = entries.filter((entry) => entry.type === "file");
    const totalSize = files.reduce((sum, file) => sum + file.size, 0);
    budget.check(totalSize, source);

    const root = await this.#destination.resolve(target);
    await fs.mkdir(root, { recursive: true });
    await this.#findDeniedFolders(listed);
    const saved = [];
    const skipped = [];
    const twins = new Twins();
    for await (const [entry, contents] of this.#withSmallContents(entries)) {
      const { type, name, path: from, mode } = entry;
      if (type !== "file" && type !== "directory") {
        skipped.push(from);
        continue;
      }
      if (!hostCanHold(name)) {
        this.#failures.push({ errno: "EINVAL", path: from, cause: UNFIT_NAME });
        continue;
      }
      const path = this.#destination.pathBelow(root, name);
      const twin = type === "file" && twins.savedAs(path);
      if (twin) {
        const cause = `This machine's disk takes it for ${show(twin)}.`;
        this.#failures.push({ errno: "EEXIST", path: from, cause });
        continue;
      }
      const save = () => this.#save(from, path, mode, contents);
      if (type === "directory") makeFolder(path);
      else if (await this.#unlessDenied(from, save)) saved.push(path);
    }
    warnOfSkipped("download() takes files and folders", skipped);
    if (this.#failures.length) {
      const [{ errno, path, cause }] = this.#failures;
      const paths = listOf(this.#failures.map((failure) => failure.path));
      const outcome = `${saved.length} files were saved, but not ${paths}.`;
      throw fileError(errno, path, cause ? `${cause} ${outcome}` : outcome);
    }
    return saved;
  }
}

// Resolves to the real paths of the files that it wrote.
export function download(room, source, target, options) {
  return withLocalErrors(async () => {
    const { user, signal, writableMounts } = options;
    const path = localPath(target);
    const job = new Download(room, await Destination.outside(writableMounts), options);
    const info = await room.call("stat", { path: source, user }, { signal });
    return info.type === "directory" ? job.folder(source, path) : job.file(source, info, path);
  });
}

export async function readLocalModules(modules) {
  return Object.fromEntries(await readModules(modules, readUrls));
}
