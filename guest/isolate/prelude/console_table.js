// Draws the box of console.table.

const { inspect } = require("inspect");
const { width } = require("inspect_layout");

function cell(value) {
  const isRecord = typeof value === "object" && value !== null && !Array.isArray(value);
  const depth = isRecord && Object.keys(value).length > 2 ? -1 : 0;
  return inspect(value, { depth, maxArrayLength: 3, breakLength: Infinity });
}

// Each column is its heading followed by its cells, and may have holes.
function draw(columns) {
  const widest = (most, text) => Math.max(most, width(text));
  const widths = columns.map((column) => column.reduce(widest, 0));
  const rule = (left, middle, right) =>
    left + widths.map((each) => "─".repeat(each + 2)).join(middle) + right;
  const padded = (text = "", to) => text + " ".repeat(to - width(text));
  const [heading, ...rows] = columns[0].map((_, row) => {
    const cells = columns.map((column, at) => padded(column[row], widths[at]));
    return `│ ${cells.join(" │ ")} │`;
  });
  const lines = [rule("┌", "┬", "┐"), heading, rule("├", "┼", "┤"), ...rows, rule("└", "┴", "┘")];
  return lines.join("\n");
}

function collectionColumns(data, isMap) {
  const values = [...data.values()].map(cell);
  return [
    ["(iteration index)", ...values.map((_, at) => String(at))],
    ...(isMap ? [["Key", ...[...data.keys()].map(cell)]] : []),
    ["Values", ...values],
  ];
}

function recordColumns(data, wanted) {
  const labels = Object.keys(data);
  const named = Object.create(null);
  const primitives = ["Values"];
  labels.forEach((label, at) => {
    const row = data[label];
    const isPrimitive = Object(row) !== row;
    if (isPrimitive && !wanted) primitives[at + 1] = cell(row);
    for (const key of wanted ?? (isPrimitive ? [] : Object.keys(row))) {
      named[key] ??= [String(key)];
      if (!isPrimitive && Object.hasOwn(row, key)) named[key][at + 1] = cell(row[key]);
    }
  });
  const columns = [["(index)", ...labels], ...Object.values(named)];
  return primitives.length > 1 ? [...columns, primitives] : columns;
}

exports.table = (data, wanted) => {
  const kind = native.className(data);
  if (kind === "Map" || kind === "Set") return draw(collectionColumns(data, kind === "Map"));
  return draw(recordColumns(data, wanted));
};
