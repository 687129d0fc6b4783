// Streams files and folders between this machine and a room, under Node.
//
// `room` has `call` and `listFiles`. Every name and size that it reports is hostile.
import { randomUUID } from "node:crypto";
import { createReadStream } from "node:fs";
import * as fs from "node:fs/promises";
import { basename, dirname, isAbsolute, join, parse, posix, relative, sep } from "node:path";
import { fileURLToPath } from "node:url";
import { checkType, show } from "../checks.js";
import { fileError, invalid, SandroomError } from "../errors.js";
import { CHUNK, readChunks, writeChunks } from "./files.js";
import { read as readUrls } from "../isolate/module_files.js";
import { readModules } from "../isolate/modules.js";

const MAX_FILES = 100_000;
const MAX_LINKS = 40;
const MAX_NAMED = 20;
const LOCAL_HINT = "This is a path on the client's machine.";
const SEPARATOR = sep === "/" ? "/" : /[\\/]/;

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

export function upload(room, source, target, { user, signal }) {
  const skipped = [];

  // A symlink inside a folder goes in as a symlink, so it brings nothing along.
  async function send(from, stats, path) {
    if (stats.isDirectory()) {
      await room.call("make_folder", { path, user }, { signal });
      for (const name of (await fs.readdir(from)).sort()) {
        const child = `${from}${sep}${name}`;
        const found = await fs.lstat(child);
        if (found.isFile() || found.isDirectory() || found.isSymbolicLink()) {
          await send(child, found, `${path}/${name}`);
        } else {
          skipped.push(child);
        }
      }
    } else if (stats.isSymbolicLink()) {
      const link = { path, user, target: await fs.readlink(from), replace: true };
      await room.call("make_link", link, { signal });
    } else {
      const params = { path, user, mode: stats.mode & 0o100 ? 0o755 : 0o644, keep_mode: true };
      const chunks = createReadStream(from, { highWaterMark: CHUNK });
      await writeChunks(room.call, params, { signal }, chunks);
    }
  }

  return withLocalErrors(async () => {
    const from = localPath(source);
    const ownName = basename(isAbsolute(from) ? join(from) : join(process.cwd(), from));
    await send(from, await fs.stat(from), checkType("target", target ?? ownName, "string"));
    warnOfSkipped("upload() takes files, folders and symlinks", skipped);
  });
}

function nullIfMissing(error) {
  if (error.code !== "ENOENT") throw error;
  return null;
}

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
        const stats = await fs.lstat(next).catch(nullIfMissing);
        if (!stats?.isSymbolicLink()) resolved = next;
        else if (++links > MAX_LINKS) throw fileError("ELOOP", path, LOCAL_HINT);
        else await walk(await fs.readlink(next));
      }
    };
    await walk(path);
    return resolved;
  }

  // Joins a name from the room to `root`, and makes the folders between them.
  async pathBelow(root, name) {
    const names = name.split("/");
    const isPlain = (each) => !["", ".", ".."].includes(each) && basename(each) === each;
    if (!names.every(isPlain) || name.includes("\0")) {
      throw fileError("EINVAL", name, "The room listed a name that is not a plain relative path.");
    }
    let path = root;
    for (const each of names) {
      if (path !== root) await makeFolder(path);
      path = join(path, each);
      this.#check(path);
    }
    return path;
  }
}

async function makeFolder(path) {
  const stats = await fs.lstat(path).catch(nullIfMissing);
  if (!stats) await fs.mkdir(path);
  else if (!stats.isDirectory()) throw fileError("ENOTDIR", path, LOCAL_HINT);
}

// A replaced file keeps its owner and permissions, except that it may become executable.
async function inherit(file, old, mode) {
  const becomesExecutable = mode & 0o100 && !(old.mode & 0o100);
  await file.chmod((old.mode & 0o777) | (becomesExecutable ? (old.mode >> 2) & 0o111 : 0));
  // Only root can give a file away, but others may keep its group.
  await file.chown(-1, old.gid).catch(() => {});
  await file.chown(old.uid, -1).catch(() => {});
}

// The file appears at `path` only once `fill` has written all of it.
async function writeAtomically(path, mode, fill) {
  const old = await fs.lstat(path).catch(nullIfMissing);
  if (old?.isDirectory()) throw fileError("EISDIR", path, LOCAL_HINT);
  if (old && !old.isFile() && !old.isSymbolicLink()) {
    throw invalid(`${show(path)} is not a regular file.`, "Use readFile(), and write the bytes.");
  }
  const partial = join(dirname(path), `.sandroom-partial-${randomUUID()}`);
  const file = await fs.open(partial, "wx", old?.isFile() ? 0o600 : (mode & 0o755) | 0o600);
  try {
    try {
      if (old?.isFile()) await inherit(file, old, mode);
      await fill((chunk) => file.appendFile(chunk));
    } finally {
      await file.close();
    }
    await fs.rename(partial, path);
  } catch (error) {
    await fs.rm(partial, { force: true });
    throw error;
  }
}

class Download {
  #room;
  #destination;
  #options;
  #denied = []; // the paths in the room that the user may not read

  constructor(room, destination, options) {
    this.#room = room;
    this.#destination = destination;
    this.#options = options;
  }

  #save(source, path, mode) {
    const params = { path: source, user: this.#options.user };
    const fill = (write) => readChunks(this.#room.call, params, this.#options, write);
    return writeAtomically(path, mode, fill);
  }

  // Says whether `work` succeeded. One unreadable path in the room does not stop the others.
  async #unlessDenied(path, work) {
    try {
      await work();
      return true;
    } catch (error) {
      if (!(error instanceof SandroomError && error.code === "permission_denied")) throw error;
      this.#denied.push(path);
      return false;
    }
  }

  async file(source, info, target) {
    let path = await this.#destination.resolve(target);
    const stats = await fs.lstat(path).catch(nullIfMissing);
    if (stats?.isDirectory())
      path = await this.#destination.pathBelow(path, posix.basename(source));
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
    for (const { type, name, path: from, mode } of entries) {
      if (type !== "file" && type !== "directory") {
        skipped.push(from);
        continue;
      }
      const path = await this.#destination.pathBelow(root, name);
      if (type === "directory") await makeFolder(path);
      else if (await this.#unlessDenied(from, () => this.#save(from, path, mode))) saved.push(path);
    }
    warnOfSkipped("download() takes files and folders", skipped);
    if (this.#denied.length) {
      const hint = `${saved.length} files were saved, but not ${listOf(this.#denied)}.`;
      throw fileError("EACCES", this.#denied[0], hint);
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
