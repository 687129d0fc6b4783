// Saves a table as a CSV file.
import { escapeInvisible, h } from "./dom.js";

// A spreadsheet would run text that begins like a formula, even in quotes.
const FORMULA = /^\s*[=+\-@＝＋－＠]/;

function cell(value) {
  if (typeof value !== "string") return `${value ?? ""}`;
  const text = escapeInvisible(value).replaceAll('"', '""');
  return `"${FORMULA.test(text) ? "'" : ""}${text}"`;
}

export function saveCsv(name, rows) {
  const lines = rows.map((row) => `${row.map(cell).join(",")}\r\n`);
  // Without the byte order mark, Excel does not read the file as UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
