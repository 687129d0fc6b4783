// A time zone's offset at a given time, and its name in a locale.
import { readData } from "./data.js";
import { fill } from "./date_patterns.js";
import { cached, refuse } from "./locales.js";

const UTC = {
  id: "UTC",
  ends: [],
  offsets: [0],
  kinds: "s",
  metazones: [],
  doubts: [],
  last: null,
};
const readIds = cached(() => readData("zones"));
const readZone = cached((id) => ({ id, ...readData(`zone.${id.replaceAll("/", ".")}`) }));
const readNames = cached((locale) => readData(`zone-names.${locale}`));

export function findZone(name) {
  if (name === "UTC") return UTC;
  const ids = readIds();
  const id = Object.hasOwn(ids, name.toLowerCase())
    ? ids[name.toLowerCase()]
    : refuse(`the time zone ${name}`);
  return id === "UTC" ? UTC : readZone(id);
}

const describe = (zone, time) => `${zone.id} in ${new Date(time).getUTCFullYear()}`;

// The number of the zone's period that holds this time. Its `ends` are in seconds.
function periodAt(zone, time) {
  if (zone.last !== null && time >= zone.last * 1000)
    refuse(`the time zone ${describe(zone, time)}`);
  let [low, high] = [0, zone.ends.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (time < zone.ends[middle] * 1000) high = middle;
    else low = middle + 1;
  }
  return low;
}

// In seconds east of Greenwich.
export const offsetAt = (zone, time) => zone.offsets[periodAt(zone, time)];

// Such as "GMT+9", or in the long form "GMT+09:00".
function offsetName({ gmtFormat, hourFormat }, offset, isLong) {
  const size = Math.abs(offset);
  const [hours, minutes, seconds] = [
    Math.floor(size / 3600),
    Math.floor(size / 60) % 60,
    size % 60,
  ];
  const [, before, separator, after] = /^(.*?)H+(.*?)mm(.*)$/.exec(
    hourFormat.split(";")[offset < 0 ? 1 : 0],
  );
  const shown = seconds
    ? [hours, minutes, seconds]
    : minutes || isLong
      ? [hours, minutes]
      : [hours];
  const digits = shown.map((part, at) => `${part}`.padStart(at || isLong ? 2 : 1, "0"));
  return fill(gmtFormat, before + digits.join(separator) + (shown.length > 1 ? after : ""));
}

// `token` is z or zzzz for the zone's name, and O or OOOO for its offset.
export function zoneName(locale, zone, time, token) {
  const names = readNames(locale);
  const period = periodAt(zone, time);
  const isLong = token.length === 4;
  if (token[0] === "z") {
    if (zone.doubts.some(([from, to]) => from <= time && time < to))
      refuse(`the name of ${describe(zone, time)}`);
    const metazone = zone.metazones.find(([, from, to]) => from <= time && time < to)?.[0];
    const width = isLong ? "long" : "short";
    const known = { ...names.zones[metazone]?.[width], ...names.zones[zone.id]?.[width] };
    const kind = zone.kinds[period];
    if (kind === "?" && (known.s || known.d)) refuse(`the name of ${describe(zone, time)}`);
    if (known[kind]) return known[kind];
  }
  return offsetName(names, zone.offsets[period], isLong);
}
