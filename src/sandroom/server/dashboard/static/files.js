// A room's files. One is shown only as text, and saved only as bytes of no type.
import { h, show, escapeInvisible } from "./dom.js";
import { count, plural, timestamp, size } from "./format.js";
import { action, collect, showError, empty, errorBox, roomLink, table } from "./components.js";
import { isAsleep } from "./rooms.js";
import { ReadBudget, readWhole } from "./sandroom/client/files.js";
import { joinPath, upload, uploadEvents } from "./uploads.js";

const HOME = "/workspace";
const ROWS_AT_FIRST = 2000; // a browser takes seconds to lay out many more
const MAX_SHOWN = 64 << 10;
const MAX_DOWNLOAD = 512 << 20;
const COLUMNS = [
  ["Name", "mono"],
  ["Size", "number"],
  ["Modified", "tight"],
  ["", "end"],
];
const namesIn = (path) => path.split("/").filter(Boolean);

// JSON escapes the surrogates that stand for bytes of a name that is not UTF-8.
const encodeName = (name) => encodeURIComponent(JSON.stringify(name).slice(1, -1));

function decodeName(text) {
  try {
    return JSON.parse(`"${decodeURIComponent(text)}"`);
  } catch {
    return text;
  }
}

export function filesPanel(client, id) {
  const crumbs = h("div.crumbs.mono", { role: "navigation", "aria-label": "Path" });
  const body = h("div.listing.files", { tabindex: -1 });
  const footer = h("div.footer", { hidden: true });
  const filter = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter by name",
    oninput: () => showEntries(),
  });
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: onPick });
  const tools = h(
    "div.toolbar",
    { hidden: true },
    crumbs,
    h(
      "div.actions",
      null,
      filter,
      action("Refresh", load),
      action("Upload", () => picker.click()),
      picker,
    ),
  );
  let shown = HOME; // a file or a folder
  let folder = HOME; // where uploads go
  let entries = null; // of the folder that is shown
  let mostRows = ROWS_AT_FIRST;
  let loading = null;

  function onPick() {
    const files = [...picker.files];
    picker.value = "";
    upload(client, id, folder, files).catch(showError);
  }

  function onDrag(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page to show the file
    if (event.type === "drop" && !tools.hidden) {
      upload(client, id, folder, [...event.dataTransfer.files]).catch(showError);
    }
  }

  async function download(path) {
    const call = (method, params) => client.call(method, { ...params, room: id });
    const budget = new ReadBudget(MAX_DOWNLOAD);
    const bytes = await readWhole(call, { path }, { budget }).catch((error) => {
      if (error.code === "too_large") error.hint = "Use the SDK or the REST API, which stream it.";
      throw error;
    });
    const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
    h("a", { href, download: escapeInvisible(path.split("/").pop()) }).click();
    setTimeout(() => URL.revokeObjectURL(href), 1000);
  }

  const hrefOf = (path) => roomLink(id, `files/${namesIn(path).map(encodeName).join("/")}`);
  const link = (label, path) => h("a", { href: hrefOf(path) }, label);
  const downloadButton = (path) =>
    action("Download", () => download(path), {
      "aria-label": `Download ${escapeInvisible(path.split("/").pop())}`,
    });

  function present(content, ...notes) {
    show(body, content);
    show(footer, notes);
    footer.hidden = !notes.length;
  }

  const row = ({ name, type, target, ...file }) => [
    name,
    [
      link(type === "directory" ? `${name}/` : name, joinPath(shown, name)),
      target && h("span.quiet", null, ` → ${target}`),
    ],
    type === "file" && size(file.size),
    timestamp(file.modified),
    type === "file" && downloadButton(joinPath(shown, name)),
  ];

  function showEntries() {
    if (!entries) return;
    if (!entries.length)
      return present(empty("This folder is empty.", "Drop files here to upload."));
    const wanted = filter.value.toLowerCase();
    const found = entries.filter(({ name }) => name.toLowerCase().includes(wanted));
    const rows = found.slice(0, mostRows);
    const part = rows.length < entries.length && `${count(rows.length)} of `;
    function showMore() {
      mostRows *= 2;
      showEntries();
    }
    present(
      rows.length ? table(COLUMNS, rows.map(row)) : empty("No name here has that in it."),
      h("span.quiet", { role: "status" }, part, plural(entries.length, "item")),
      rows.length < found.length && action("Show more", showMore),
    );
  }

  function showContents(bytes) {
    if (!bytes.length) return present(empty("This file is empty."));
    if (bytes.includes(0)) return present(empty("This file is not text.", downloadButton(shown)));
    const text = new TextDecoder().decode(bytes.subarray(0, MAX_SHOWN)).replaceAll("\r\n", "\n");
    const note =
      bytes.length > MAX_SHOWN
        ? `Only the first ${size(MAX_SHOWN)} are shown.`
        : size(bytes.length);
    present(h("pre", null, text), h("span.quiet", null, note), downloadButton(shown));
  }

  // A symlink may lead to a folder or to a file, so a path is first tried as a folder.
  async function load() {
    loading?.abort();
    const { signal } = (loading = new AbortController());
    const params = { room: id, path: shown };
    try {
      const items = await collect(client.list("list_files", params, { signal })).catch((error) => {
        if (error.code !== "not_a_directory") throw error;
      });
      signal.throwIfAborted();
      entries = items?.sort((a, b) => (b.type === "directory") - (a.type === "directory"));
      if (entries) showEntries();
      else
        showContents(
          await client.call("read_file", { ...params, length: MAX_SHOWN + 1 }, { signal }),
        );
    } catch (error) {
      if (signal.aborted) return;
      entries = null;
      present(errorBox(error));
    }
    const names = namesIn(shown);
    folder = entries ? shown : `/${names.slice(0, -1).join("/")}`;
    filter.hidden = !entries;
    tools.hidden = false;
    show(
      crumbs,
      h("a", { href: hrefOf("/"), "aria-label": "Root folder" }, "/"),
      names.map((name, index) => [
        index > 0 && "/",
        link(name, names.slice(0, index + 1).join("/")),
      ]),
    );
  }

  // `names` are those of the URL. With none, it shows what it showed last.
  async function open(signal, names) {
    const path = names.length ? `/${names.filter(Boolean).map(decodeName).join("/")}` : shown;
    if (path !== shown) {
      [shown, entries, mostRows, filter.value] = [path, null, ROWS_AT_FIRST, ""];
      if (body.contains(document.activeElement)) body.focus(); // the link is about to go
      present(h("p.loading", null, "Loading…"));
    }
    signal.addEventListener("abort", () => loading?.abort());
    uploadEvents.addEventListener("end", () => tools.hidden || load(), { signal });
    const mustAsk = await isAsleep(client, id, signal).catch(() => false); // `load` shows why not
    if (signal.aborted) return;
    if (!mustAsk) return load();
    tools.hidden = true;
    const wake = action("Wake it and browse", load, { class: "primary" });
    present(empty("This room is asleep.", "Reading its files wakes it.", wake));
  }

  return { element: h("div", { ondragover: onDrag, ondrop: onDrag }, tools, body, footer), open };
}
