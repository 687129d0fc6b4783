// Uploads to a room. They outlive their page, and each file arrives whole or not at all.
import { h, show } from "./dom.js";
import { count, plural, size } from "./format.js";
import { openDialog, showError, showNotice } from "./components.js";
import { writeChunks } from "./sandroom/client/files.js";

const CHUNK = 1 << 20;
const MOST_NAMED = 8;
const batches = new Set(); // those under way, each { room, folder, files, controller }

export const uploadEvents = new EventTarget(); // has "end", after each batch
export const joinPath = (folder, name) => `${folder.replace(/\/$/, "")}/${name}`;
export const cancelUploads = () => batches.forEach(({ controller }) => controller.abort());

addEventListener("beforeunload", (event) => batches.size && event.preventDefault());

async function* chunksOf(file) {
  for (let start = 0; start < file.size; start += CHUNK) {
    yield new Uint8Array(await file.slice(start, start + CHUNK).arrayBuffer());
  }
}

async function exists(client, room, path) {
  try {
    return Boolean(await client.call("stat", { room, path }));
  } catch (error) {
    if (error.code === "file_not_found") return false;
    throw error;
  }
}

// `replacing` has those of the files that may replace one.
async function send(client, room, folder, files, replacing = new Set()) {
  const batch = { room, folder, files, controller: new AbortController() };
  const { signal } = batch.controller;
  const total = files.reduce((sum, file) => sum + file.size, 0);
  const row = h("div.card.upload", { role: "group", "aria-label": "Upload" });
  let sent = 0;
  let done = 0;

  function draw() {
    const place = files.length > 1 && ` · file ${count(done + 1)} of ${count(files.length)}`;
    show(
      row,
      h("strong", null, files[done].name),
      h("progress", { value: sent, max: total || 1, "aria-label": "Uploaded so far" }),
      h("span.quiet", null, `${size(sent)} of ${size(total)}`, place),
      h("button", { onclick: () => batch.controller.abort() }, "Cancel upload"),
    );
  }

  // No call is cut short, so that it is always known whether a file has been replaced.
  async function call(method, params) {
    if (method === "write_file") {
      // The file changes with its last part, which can be long after its name was found free.
      const mustBeNew = !params.more && !replacing.has(files[done]);
      if (mustBeNew && (await exists(client, room, params.path))) {
        throw new Error(`${params.path} has appeared meanwhile. Upload again to replace it.`);
      }
      signal.throwIfAborted();
    }
    await client.call(method, { ...params, room });
    sent += params.data?.length ?? 0;
    if (params.more) draw();
  }

  batches.add(batch);
  document.querySelector("#uploads").append(row);
  try {
    for (; done < files.length; done++) {
      draw();
      await writeChunks(
        call,
        { path: joinPath(folder, files[done].name) },
        {},
        chunksOf(files[done]),
      );
    }
    showNotice(`Uploaded ${files.length > 1 ? plural(done, "file") : files[0].name} to ${folder}.`);
  } catch (error) {
    const hint = `The upload stopped at ${files[done].name}, after ${plural(done, "whole file")}.`;
    if (signal.aborted) showNotice("Cancelled. ", hint);
    else showError({ code: error.code, message: error.message, hint });
  }
  batches.delete(batch);
  row.remove();
  uploadEvents.dispatchEvent(new Event("end"));
}

async function isTaken(client, room, folder, name) {
  const isSending = (batch) =>
    batch.room === room &&
    batch.folder === folder &&
    batch.files.some((file) => file.name === name);
  return [...batches].some(isSending) || exists(client, room, joinPath(folder, name));
}

// Uploads files to a folder, and asks first if that would replace any.
export async function upload(client, room, folder, files) {
  const taken = [];
  const fresh = [];
  for (const file of files) {
    ((await isTaken(client, room, folder, file.name)) ? taken : fresh).push(file);
  }
  if (!taken.length) return void (files.length && send(client, room, folder, files));
  openDialog({
    title: `Replace ${plural(taken.length, "file")}?`,
    body: [
      h("p", null, h("code", null, folder), " already has:"),
      h(
        "ul.names.mono",
        null,
        taken.slice(0, MOST_NAMED).map(({ name }) => h("li", null, name)),
        taken.length > MOST_NAMED && h("li", null, `and ${count(taken.length - MOST_NAMED)} more`),
      ),
    ],
    verb: "Replace",
    otherVerb: fresh.length > 0 && "Upload only the others",
    isDestructive: true,
    submit: ({ other }) => void send(client, room, folder, other ? fresh : files, new Set(taken)),
  });
}
