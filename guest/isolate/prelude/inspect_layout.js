// The typography of inspect: quoting strings, and setting finished entries in lines and columns.

const COLUMN_GAP = 2; // a comma and a space
const MOST_COLUMNS = 12;
const NAMED_ESCAPES = {
  "\b": "\\b", "\t": "\\t", "\n": "\\n", "\f": "\\f", "\r": "\\r", "\\": "\\\\",
};
// Under the u flag, the surrogate range matches only halves that have no partner.
const UNPRINTABLE = /[\0-\x1f\x7f-\x9f\\\ud800-\udfff]/gu;
const INVISIBLE = /\x1b\[[\d;]*m|[\p{Cc}\p{Cf}\p{Me}\p{Mn}]/gu;
const DOUBLE_WIDTH = new RegExp(
  "[\\u1100-\\u115f\\u2e80-\\u303e\\u3041-\\ua4cf\\uac00-\\ud7a3\\uf900-\\ufaff\\ufe30-\\ufe6f" +
    "\\uff01-\\uff60\\uffe0-\\uffe6\\u{20000}-\\u{3fffd}\\p{Emoji_Presentation}]",
  "gu",
);

function escapeCharacter(character) {
  const code = character.charCodeAt(0);
  if (code > 0xff) return `\\u${code.toString(16)}`;
  return NAMED_ESCAPES[character] ?? `\\x${code.toString(16).toUpperCase().padStart(2, "0")}`;
}

const escape = (text) => text.replace(UNPRINTABLE, escapeCharacter);

// Takes the first kind of quote that needs no escaping.
function quote(text) {
  const body = escape(text);
  if (!text.includes("'")) return `'${body}'`;
  if (!text.includes('"')) return `"${body}"`;
  if (!text.includes("`") && !text.includes("${")) return `\`${body}\``;
  return `'${body.replaceAll("'", "\\'")}'`;
}

// How many cells of a terminal the text takes.
function width(text) {
  if (!/[^ -~]/.test(text)) return text.length;
  return [...text.normalize().replace(INVISIBLE, "").replace(DOUBLE_WIDTH, "..")].length;
}

function countColumns(widths, entryCount, margin, lineWidth) {
  const cell = Math.max(...widths) + COLUMN_GAP;
  const total = widths.reduce((sum, each) => sum + each + COLUMN_GAP, 0);
  const oneDwarfsTheRest = cell > 6 + COLUMN_GAP && total / cell <= 5;
  if (oneDwarfsTheRest || cell * 3 + margin >= lineWidth) return 1;
  // Aim at a square block, for characters 2.5 times as high as wide. Uneven entries count as
  // narrower than the widest, since most columns will be.
  const typical = Math.max(cell - 3 - Math.sqrt(cell - total / entryCount), 1);
  const square = Math.round(Math.sqrt(2.5 * typical * widths.length) / typical);
  return Math.min(square, Math.floor((lineWidth - margin) / cell), MOST_COLUMNS);
}

// Sets the entries of a long list in rows. The last `loose` entries keep lines of their own.
function inColumns(entries, { loose, alignRight, margin, lineWidth }) {
  const cells = entries.slice(0, entries.length - loose);
  const widths = cells.map(width);
  const columns = countColumns(widths, entries.length, margin, lineWidth);
  if (columns <= 1) return entries;
  const widest = new Array(columns).fill(0);
  widths.forEach((each, at) => (widest[at % columns] = Math.max(widest[at % columns], each)));
  const rows = [];
  let row = "";
  cells.forEach((cell, at) => {
    const padding = " ".repeat(widest[at % columns] - widths[at]);
    if ((at + 1) % columns === 0 || at + 1 === cells.length) {
      rows.push(row + (alignRight ? padding : "") + cell);
      row = "";
    } else {
      row += alignRight ? `${padding}${cell}, ` : `${cell}, ${padding}`;
    }
  });
  return rows.concat(entries.slice(cells.length));
}

// Puts entries between brackets: on one line if that is allowed and fits, else one to a line.
function enclose(entries, { base, open, close, margin, lineWidth, mayJoin }) {
  const head = base ? `${base} ${open}` : open;
  if (mayJoin && !base.includes("\n")) {
    const line = entries.join(", ");
    const needed = margin + base.length + open.length + line.length + 12;
    if (needed <= lineWidth && !line.includes("\n")) return `${head} ${line} ${close}`;
  }
  const newline = `\n${" ".repeat(margin)}`;
  return `${head}${newline}  ${entries.join(`,${newline}  `)}${newline}${close}`;
}

Object.assign(exports, { enclose, escape, inColumns, quote, width });
