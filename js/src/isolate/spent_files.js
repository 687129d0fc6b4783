// Under Node, the record that lets only one copy of a cell run each call: an empty file for each,
// where sandroom/walls/isolate/approvals.py has it too.
import { existsSync } from "node:fs";
import { mkdir, open, readdir, rm, stat, writeFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { SandroomError } from "../errors.js";

// The same place as Python's platformdirs gives.
function home() {
  const { SANDROOM_HOME, XDG_DATA_HOME, LOCALAPPDATA } = process.env;
  if (SANDROOM_HOME) return resolve(SANDROOM_HOME.replace(/^~(?=$|[\\/])/, homedir()));
  if (process.platform === "win32") {
    return join(LOCALAPPDATA ?? join(homedir(), "AppData", "Local"), "sandroom", "sandroom");
  }
  const usual = process.platform === "darwin" ? "Library/Application Support" : ".local/share";
  return join(XDG_DATA_HOME?.trim() || join(homedir(), usual), "sandroom");
}

const folder = () => join(home(), "spent-calls-v1");

export const isSpent = (id) => existsSync(join(folder(), id));

const DAY = 86_400_000;
const KEPT = 400 * DAY; // a call can be approved for a year, and clocks differ

// Removes the records of calls that are too old to be approved, at most once a day.
async function prune() {
  const marker = join(folder(), ".pruned");
  const age = async (path) => Date.now() - (await stat(path)).mtimeMs;
  if (existsSync(marker) && Math.abs(await age(marker)) < DAY) return;
  await writeFile(marker, "");
  for (const name of await readdir(folder())) {
    if ((await age(join(folder(), name))) > KEPT) await rm(join(folder(), name));
  }
}

// Records a call's id, and says whether this was the first time.
export async function spend(id) {
  await prune().catch(() => {}); // there is no folder yet, or another process is pruning
  try {
    await mkdir(folder(), { recursive: true, mode: 0o700 });
    await (await open(join(folder(), id), "wx")).close();
    if (process.platform !== "win32") {
      const opened = await open(folder());
      await opened.sync().finally(() => opened.close());
    }
    return true;
  } catch (error) {
    if (error.code === "EEXIST" && error.syscall === "open") return false;
    throw new SandroomError(
      "store_failed",
      `The approval cannot be recorded, so nothing ran: ${error.message}.`,
      "Check that SANDROOM_HOME is writable and that its disk has space.",
    );
  }
}
