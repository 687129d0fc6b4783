// A room's files. One is shown only as text, and saved only as bytes of no type.
import { h, show, escapeInvisible } from "./dom.js";
import { count, timestamp, size } from "./format.js";
import { action, showError, empty, errorBox, table } from "./components.js";

const MAX_LISTED = 1000;
const MAX_SHOWN = 64 << 10;
const MAX_TRANSFER = 512 << 20;
const joinPath = (folder, name) => `${folder.replace(/\/$/, "")}/${name}`;

export function filesPanel(client, signal, id) {
  const crumbs = h("div.crumbs.mono");
  const body = h("div.listing", { tabindex: -1 });
  const picker = h("input", {
    type: "file",
    multiple: true,
    hidden: true,
    onchange: () => upload().catch(showError),
  });
  const tools = h(
    "div.toolbar",
    { hidden: true },
    crumbs,
    h(
      "div.actions",
      null,
      action("Refresh", () => visit(shown)),
      action("Upload", () => picker.click()),
      picker,
    ),
  );
  const call = (method, params) => client.call(method, { ...params, room: id }, { signal });
  let shown = "/workspace"; // a file or a folder
  let folder = "/workspace"; // where uploads go
  let latestRequest = 0;

  async function upload() {
    const files = [...picker.files];
    const target = folder;
    picker.value = "";
    const room = await client.room(id);
    for (const file of files) {
      if (file.size > MAX_TRANSFER)
        throw new Error(`${file.name} is larger than ${size(MAX_TRANSFER)}.`);
      await room.writeFile(joinPath(target, file.name), await file.arrayBuffer());
    }
    await visit(target);
  }

  async function download(path) {
    const room = await client.room(id);
    const bytes = await room.readFile(path, { maxSize: MAX_TRANSFER, signal }).catch((error) => {
      if (error.code === "too_large") error.hint = "Use the SDK or the REST API, which stream it.";
      throw error;
    });
    const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
    h("a", { href, download: escapeInvisible(path.split("/").pop()) }).click();
    setTimeout(() => URL.revokeObjectURL(href), 1000);
  }

  const link = (label, path) =>
    h("button.link", { onclick: () => visit(path).then(() => body.focus()) }, label);
  const downloadButton = (path) =>
    action("Download", () => download(path), {
      "aria-label": `Download ${escapeInvisible(path.split("/").pop())}`,
    });

  async function listing(path) {
    const { items, next } = await call("list_files", { path, page_size: MAX_LISTED });
    if (!items.length) return empty("This folder is empty.");
    const row = ({ name, type, target, ...file }) => [
      name,
      [
        link(type === "directory" ? `${name}/` : name, joinPath(path, name)),
        target && h("span.quiet", null, ` → ${target}`),
      ],
      type === "file" && size(file.size),
      timestamp(file.modified),
      type === "file" && downloadButton(joinPath(path, name)),
    ];
    const foldersFirst = items.toSorted(
      (a, b) => (b.type === "directory") - (a.type === "directory"),
    );
    return [
      table(
        [
          ["Name", "mono"],
          ["Size", "number"],
          ["Modified", "tight"],
          ["", "end"],
        ],
        foldersFirst.map(row),
      ),
      next && h("p.footer.quiet", null, `Only the first ${count(MAX_LISTED)} are listed.`),
    ];
  }

  async function preview(path) {
    const bytes = await call("read_file", { path, length: MAX_SHOWN + 1 });
    const text = new TextDecoder().decode(bytes.subarray(0, MAX_SHOWN)).replaceAll("\r\n", "\n");
    const note =
      bytes.length > MAX_SHOWN
        ? `Only the first ${size(MAX_SHOWN)} are shown.`
        : size(bytes.length);
    if (!bytes.length) return empty("This file is empty.");
    if (bytes.includes(0)) return empty("This file is not text.", downloadButton(path));
    return [
      h("pre", null, text),
      h("div.footer", null, h("span.quiet", null, note), downloadButton(path)),
    ];
  }

  // Shows a folder or a file. A symlink may lead to either, so it is first tried as a folder.
  async function visit(path) {
    const request = ++latestRequest;
    let parent = path;
    const content = await listing(path)
      .catch((error) => {
        parent = path.replace(/\/[^/]*$/, "") || "/";
        if (error.code !== "not_a_directory") throw error;
        return preview(path);
      })
      .catch(errorBox);
    if (request !== latestRequest) return;
    shown = path;
    folder = parent;
    tools.hidden = false;
    const names = path.split("/").filter(Boolean);
    show(
      crumbs,
      link("/", "/"),
      names.map((name, index) => [
        index > 0 && "/",
        link(name, `/${names.slice(0, index + 1).join("/")}`),
      ]),
    );
    show(body, content);
    body.scrollTop = 0;
  }

  async function open() {
    try {
      if ((await call("get_room")).state !== "sleeping") return await visit(shown);
      tools.hidden = true;
      show(
        body,
        empty(
          "This room is asleep.",
          "Reading its files wakes it.",
          action("Wake it and browse", () => visit(shown), { class: "primary" }),
        ),
      );
    } catch (error) {
      show(body, errorBox(error));
    }
  }

  return { element: h("div", null, tools, body), open };
}
