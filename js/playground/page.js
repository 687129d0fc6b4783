// The playground's page. All that comes from the isolate is shown as text.
import examples from "./examples.js";

const $ = (id) => document.getElementById(id);
let worker;

function print(text, className) {
  const last = $("output").lastChild;
  if (last?.className === className) return last.append(text);
  const span = Object.assign(document.createElement("span"), { className, textContent: text });
  $("output").append(span);
}

function setStatus(text, isBusy = false) {
  $("status").textContent = text;
  for (const id of ["run", "save", "open"]) $(id).disabled = isBusy;
}

const replies = {
  output: print,
  run(cell) {
    if (cell.text) print(cell.text, "value");
    if (cell.error) print(cell.error.traceback, "error");
    const parts = [
      cell.stoppedBy ? `Stopped by the ${cell.stoppedBy} limit` : `Exit code ${cell.exitCode}`,
      `${cell.gasUsed.toLocaleString("en")} gas`,
      `${Math.round(cell.seconds * 1000)} ms`,
      cell.truncated && "output cut short",
      cell.stateLost && "variables lost",
    ];
    setStatus(parts.filter(Boolean).join(" · "));
  },
  save(snapshot) {
    const href = URL.createObjectURL(new Blob([snapshot]));
    Object.assign(document.createElement("a"), { href, download: "isolate.snapshot" }).click();
    URL.revokeObjectURL(href);
    setStatus(`Saved ${Math.ceil(snapshot.length / 1024)} KiB`);
  },
  open: (name) => setStatus(`Restored ${name}`),
  failed(message) {
    print(message, "error");
    setStatus("Failed");
  },
};

function send(action, value) {
  if (!worker) {
    worker = new Worker("worker.js", { type: "module" });
    worker.onmessage = ({ data: [kind, ...values] }) => replies[kind](...values);
    worker.onerror = () => {
      reset();
      replies.failed("The worker did not start. In a checkout, run `npm run prepack` first.");
    };
  }
  $("output").replaceChildren();
  setStatus("Running", true);
  const settings = { gas: $("gas").value, memory: $("memory").value, seed: $("seed").value };
  worker.postMessage([action, settings, value]);
}

function reset() {
  if (worker) worker.onmessage = null;
  worker?.terminate();
  worker = null;
  $("output").replaceChildren();
  setStatus("Ready");
}

$("example").append(...Object.keys(examples).map((name) => new Option(name)));
$("example").onchange = () => ($("code").value = examples[$("example").value]);
$("example").onchange();
$("form").onsubmit = (event) => {
  event.preventDefault();
  send("run", $("code").value);
};
$("code").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("run").click();
};
$("reset").onclick = reset;
$("save").onclick = () => send("save");
$("open").onclick = () => $("file").click();
$("file").onchange = () => {
  if ($("file").files.length) send("open", $("file").files[0]);
  $("file").value = "";
};
