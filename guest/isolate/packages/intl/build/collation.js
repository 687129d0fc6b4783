// The order of characters, from CLDR: the root table in blocks, and what each locale changes.
import { existsSync } from "node:fs";
import { FIRST_HAN, PLAIN } from "../collation_weights.js";
import { LOCALES } from "../locales.js";
import { quote, Tailoring } from "./collation_rules.js";
import { readText } from "./files.js";

const COMMON = "cldr/3rdparty/cldr/common";
const UPPER_CASE = [0x08, 0x09, 0x0a, 0x0b, 0x0c, 0x0e, 0x11, 0x12, 0x1d]; // tertiary weights
const RULES_FILES = { "fr-CA": "fr_CA", nb: "no", "zh-Hant": "zh" };
const RULES_TYPES = { zh: "pinyin", "zh-Hant": "stroke" };
const SCRIPTS = { Kana: "Hira" }; // the two share their weights
const hex = (text) => parseInt(text, 16);
const unescaped = (_, code, char) => char ?? String.fromCharCode(hex(code));
// The ideographs of the first plane. The rest are rare, and three times as many.
const commonHan = (text) => text.replace(/[^\u3400-\u4dbf\u4e00-\u9fff]/g, "");

function readRoot() {
  const entries = new Map();
  let lastPunctuation = 0;
  for (const [, codes, weights] of readText(`${COMMON}/uca/allkeys_CLDR.txt`).matchAll(
    /^([\dA-F ]+?) +; (\S+)/gm,
  )) {
    const text = String.fromCodePoint(...codes.split(" ").map(hex));
    const elements = [...weights.matchAll(/([.*])(\w+)\.(\w+)\.(\w+)/g)].map(
      ([, mark, ...parts]) => {
        const [primary, secondary, tertiary] = parts.map(hex);
        if (mark === "*") lastPunctuation = Math.max(lastPunctuation, primary);
        return [primary, secondary, tertiary, primary && UPPER_CASE.includes(tertiary) ? 2 : 0];
      },
    );
    // Those left out sort as ideographs do, or have a special meaning to ICU.
    const isOrdinary = text !== "\ufffe" && elements.every(([primary]) => primary < 0xfb00);
    if (isOrdinary && text === text.normalize("NFD")) entries.set(text, elements);
  }
  return { entries, lastPunctuation };
}

function radicalOrder() {
  const radicals = [
    ...readText(`${COMMON}/uca/FractionalUCA.txt`).matchAll(/^\[radical .*:(.*)\]/gm),
  ];
  const range = (_, first, last) => {
    const [from, to] = [first.codePointAt(0), last.codePointAt(0)];
    return Array.from({ length: to - from + 1 }, (_, at) => String.fromCodePoint(from + at)).join(
      "",
    );
  };
  return commonHan(radicals.map((match) => match[1].replace(/(.)-(.)/gu, range)).join(""));
}

// The rules, without comments or spaces.
function rulesOf(file, type) {
  const path = `${COMMON}/collation/${file}.xml`;
  if (!existsSync(`node_modules/${path}`)) return "";
  const element = new RegExp(
    `<collation\\s+type=.${type}["'](?![^>]*alt=)[^]*?</collation\\s*>`,
  ).exec(readText(path));
  return (/CDATA\[([^]*?)\]\]>/.exec(element)?.[1] ?? "")
    .replace(/#.*|[ \t\n\u200e\u200f]|''|'([^']+)'|(\\u\w{4}|\\.)/g, (match, quoted, escaped) =>
      quote(
        (match === "''" ? "'" : (quoted ?? escaped ?? "")).replace(/\\u(\w{4})|\\(.)/g, unescaped),
      ),
    )
    .replace(/\[import(\w+)-u-co-([\w-]+)\]/g, (_, other, otherType) => rulesOf(other, otherType));
}

// The form that collation_elements.js reads.
function byFirstCharacter(entries) {
  const grouped = {};
  for (const [key, elements] of entries) {
    const [, prefix, first, rest] = /^(?:(.+)\|)?(.)(.*)$/su.exec(key);
    (grouped[first] ??= []).push(prefix ? [rest, elements, prefix] : [rest, elements]);
  }
  return grouped;
}

// The primary weights of a script, with room for a locale's own at both ends. Only the first
// plane counts, since the rest would depend on the Unicode version of the Node that builds.
function rangeOf(script, root) {
  if (script === "Hani") return [FIRST_HAN - 0.5, 2 * FIRST_HAN];
  const letter = new RegExp(`^\\p{Script=${SCRIPTS[script] ?? script}}$`, "u");
  const primaries = [...root]
    .filter(([text]) => text.length === 1 && letter.test(text))
    .map(([, [[primary]]]) => primary);
  const letters = primaries.filter((primary) => primary >= root.get("a")[0][0]);
  return [Math.min(...letters) - 0.5, Math.max(...letters) + 0.5];
}

function* localeFiles(locale, { entries: root, lastPunctuation }) {
  const rules = rulesOf(
    RULES_FILES[locale] ?? locale.split("-")[0],
    RULES_TYPES[locale] ?? "standard",
  );
  const chains = rules
    .replace(/\[(?!before|last|first)\w+(\[.*?\])?\]/g, "")
    .split("&")
    .slice(1);
  const han = commonHan(chains.find((chain) => chain.startsWith("[lastregular]")) ?? "");
  const hanElements = (text) =>
    han.includes(text) && text.length === 1
      ? [[FIRST_HAN + han.indexOf(text), ...PLAIN]]
      : undefined;
  const tailoring = new Tailoring((text) => root.get(text) ?? hanElements(text));
  // Korean's rules only place ideographs, each beside its sound. They are left out, and refused.
  for (const chain of locale === "ko" ? [] : chains)
    if (!chain.startsWith("[lastregular]")) tailoring.apply(chain);
  const scripts = /\[reorder(\w+)\]/.exec(rules)?.[1].match(/.{4}/g) ?? [];
  if (han) yield [`collation.han.${locale}.json`, JSON.stringify(han)];
  yield [
    `collation.${locale}.json`,
    {
      entries: byFirstCharacter(tailoring.entries),
      han: locale === "ko" ? [] : han ? [locale, "root"] : ["root"],
      scripts: scripts.map((script) => rangeOf(script, root)),
      caseFirst: /\[caseFirst(\w+)\]/.exec(rules)?.[1] ?? "false",
      backwards: rules.includes("[backwards2]"),
      lastPunctuation,
      zero: root.get("0")[0][0],
      firstLetter: root.get("a")[0][0],
    },
  ];
}

export function* collationFiles() {
  const root = readRoot();
  const blocks = {};
  for (const [char, entries] of Object.entries(byFirstCharacter(root.entries))) {
    const code = char.codePointAt(0);
    // Beyond the first plane, only emoji, mathematical letters and the tags of flags are kept.
    const isKept = code < 0x10000 || (code >= 0x1d400 && code < 0x1d800) || code >= 0x1f000;
    if (isKept) (blocks[code >> 8] ??= {})[char] = entries;
  }
  for (const number in blocks) yield [`collation.block.${number}.json`, blocks[number]];
  yield ["collation.han.root.json", JSON.stringify(radicalOrder())];
  for (const locale in LOCALES) yield* localeFiles(locale, root);
}
