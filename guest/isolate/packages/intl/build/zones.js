// Each time zone's offsets, from moment-timezone's copy of the tz database, and its names, from CLDR.
import moment from "moment-timezone";
import { LOCALES } from "../locales.js";
import { datesOf } from "./dates.js";
import { readJson, supplemental } from "./files.js";

const LAST = Date.UTC(2100, 0); // a zone that still changes its offset then is known until then
const END_OF_NAMES = Date.UTC(9999, 11, 31, 23, 59);
const YEAR = 365 * 864e5;

// CLDR nests the parts of a zone's name.
function* flattened(tree, isLeaf, prefix = "") {
  for (const [name, value] of Object.entries(tree)) {
    if (isLeaf(value)) yield [prefix + name, value];
    else yield* flattened(value, isLeaf, `${prefix}${name}/`);
  }
}

// Whether a period is standard time ("s") or daylight time ("d"), which the source does not say.
// Where the offsets leave a doubt it is "?", and the zone's name is then refused.
function kindOf({ offsets, untils }, at) {
  const [before, offset, after] = [at - 1, at, at + 1].map((index) => -offsets[index]);
  const length = untils[at] - untils[at - 1];
  if (at === untils.length - 1)
    return offset > before && untils[at - 1] > Date.UTC(2025, 0) ? "?" : "s";
  if (untils[at] < 0) return "?";
  if (offset > before && before === after && length < YEAR) return "d";
  return offset < before && offset < after ? "s" : "?";
}

// The times around a change of rules, when the sources may disagree with ICU about the zone's name.
function doubtsOf({ name, offsets, untils }, metazones) {
  if (name === "Antarctica/Casey") return [[0, END_OF_NAMES]]; // ICU names it by newer data
  const changes = metazones.flatMap(([, from, to]) => [from, to]).filter((time) => time > 0);
  if (offsets.at(-1) < offsets.at(-2)) changes.push(untils.at(-2)); // summer time that stayed
  return [...new Set(changes)].map((time) => [time - YEAR, time + YEAR]);
}

function zoneData(zone, uses = []) {
  const ends = zone.untils.filter((end) => end < LAST);
  const periods = Array.from({ length: ends.length + 1 }, (_, at) => at);
  const time = (text, otherwise) => (text ? Date.parse(`${text.replace(" ", "T")}Z`) : otherwise);
  const metazones = uses.map(({ usesMetazone: use }) => [
    use._mzone,
    time(use._from, 0),
    time(use._to, END_OF_NAMES),
  ]);
  return {
    ends: ends.map((end) => Math.round(end / 1000)),
    offsets: periods.map((at) => Math.round(-60 * zone.offsets[at])),
    kinds: periods.map((at) => kindOf(zone, at)).join(""),
    metazones,
    doubts: doubtsOf(zone, metazones),
    last: zone.untils.length > periods.length ? LAST / 1000 : null,
  };
}

function zoneNames(locale) {
  const { gmtFormat, hourFormat, zone, metazone } = datesOf("timeZoneNames", locale).timeZoneNames;
  const kinds = (names) => names && { s: names.standard, d: names.daylight };
  const zones = {};
  for (const [id, { long, short }] of [
    ...flattened(zone, (value) => value._type),
    ...Object.entries(metazone),
  ]) {
    if (long || short)
      zones[id === "Etc/UTC" ? "UTC" : id] = { long: kinds(long), short: kinds(short) };
  }
  return { gmtFormat, hourFormat, zones };
}

export function* zoneFiles() {
  const metazones = new Map(
    flattened(supplemental("metaZones").metazoneInfo.timezone, Array.isArray),
  );
  const ids = {}; // from every name of a zone, in lower case, to the one that CLDR prefers
  for (const { _alias: aliases } of Object.values(
    readJson("cldr-bcp47/bcp47/timezone").keyword.u.tz,
  )) {
    const names = aliases?.split(" ") ?? [];
    const id = ["Etc/UTC", "Etc/GMT"].includes(names[0]) ? "UTC" : names[0];
    const zone = id?.match(/\/|UTC/) && moment.tz.zone(id);
    if (!zone) continue;
    for (const name of names) ids[name.toLowerCase()] = id;
    if (id !== "UTC")
      yield [`zone.${id.replaceAll("/", ".")}.json`, zoneData(zone, metazones.get(id))];
  }
  yield ["zones.json", ids];
  for (const locale in LOCALES) yield [`zone-names.${locale}.json`, zoneNames(locale)];
}
