// Brings the host of a URL to its canonical form. Every function gives null for a bad one.

const { decode, encode } = require("url_percent");

const NOT_IN_HOST = /[\0\t\n\r #/:<>?@[\\\]^|]/;
const NOT_IN_DOMAIN = /[\0-\x20#%/:<>?@[\\\]^|\x7f]/;
const INTERNATIONAL = /[^\0-\x7f]|(^|\.)xn--/i;
const ENDS_IN_NUMBER = /(?:^|\.)(?:\d+|0x[\da-f]*)\.?$/;
const DOTTED_QUAD = /(?<=:)(?:(?:0|[1-9]\d{0,2})\.){3}(?:0|[1-9]\d{0,2})$/;

function ipv4Number(text) {
  if (/^0x[\da-f]*$/.test(text)) return parseInt(`0${text.slice(2)}`, 16);
  if (/^0[0-7]*$/.test(text)) return parseInt(text, 8);
  return /^[1-9]\d*$/.test(text) ? Number(text) : NaN;
}

// The last number fills all the bytes that the others leave.
function ipv4(text) {
  const bytes = text.replace(/\.$/, "").split(".").map(ipv4Number);
  const last = bytes.pop();
  const left = 4 - bytes.length;
  if (left < 1 || !bytes.every((byte) => byte < 256) || !(last < 256 ** left)) return null;
  for (let shift = 8 * (left - 1); shift >= 0; shift -= 8) bytes.push((last >>> shift) & 0xff);
  return bytes.join(".");
}

function quadAsGroups(quad) {
  const [a, b, c, d] = quad.split(".").map(Number);
  if (Math.max(a, b, c, d) > 255) return quad; // its dots get it refused
  return `${(a * 256 + b).toString(16)}:${(c * 256 + d).toString(16)}`;
}

function ipv6(text) {
  const halves = text.replace(DOTTED_QUAD, quadAsGroups).split("::");
  const [before, after = []] = halves.map((half) => (half ? half.split(":") : []));
  const missing = 8 - before.length - after.length;
  if (halves.length > 2 || (halves.length === 2 ? missing < 1 : missing !== 0)) return null;
  const groups = [...before, ...new Array(missing).fill("0"), ...after];
  if (!groups.every((group) => /^[\da-f]{1,4}$/i.test(group))) return null;
  const full = `:${groups.map((group) => parseInt(group, 16).toString(16)).join(":")}:`;
  for (let zeros = 8; zeros > 1; zeros--) {
    const run = `${":0".repeat(zeros)}:`;
    const at = full.indexOf(run);
    if (at >= 0) return `[${full.slice(0, at).slice(1)}::${full.slice(at + run.length, -1)}]`;
  }
  return `[${full.slice(1, -1)}]`;
}

function domain(text) {
  const name = INTERNATIONAL.test(text)
    ? require("bundles").load("idna").toASCII(text, { checkBidi: true, checkJoiners: true })
    : text.toLowerCase();
  if (!name || NOT_IN_DOMAIN.test(name)) return null;
  return ENDS_IN_NUMBER.test(name) ? ipv4(name) : name;
}

exports.parseHost = (text, isSpecial) => {
  if (text.startsWith("[")) return text.endsWith("]") ? ipv6(text.slice(1, -1)) : null;
  if (isSpecial) return domain(decode(text));
  return NOT_IN_HOST.test(text) ? null : encode.opaque(text);
};
