// Punycode (RFC 3492) for one label of a domain name, without its "xn--".

const DIGITS = "abcdefghijklmnopqrstuvwxyz0123456789";
const BASE = DIGITS.length;
const FIRST_BIAS = 72;
const FIRST_CODE = 0x80;

// A digit below the threshold of its place ends a number.
const threshold = (place, bias) => Math.min(Math.max(BASE * (place + 1) - bias, 1), 26);

function nextBias(delta, length, isFirst) {
  let scaled = Math.floor(delta / (isFirst ? 700 : 2));
  scaled += Math.floor(scaled / length);
  let bias = 0;
  for (; scaled > 455; bias += BASE) scaled = Math.floor(scaled / (BASE - 1));
  return bias + Math.floor((BASE * scaled) / (scaled + 38));
}

function spell(number, bias) {
  let text = "";
  for (let place = 0; ; place++) {
    const least = threshold(place, bias);
    if (number < least) return text + DIGITS[number];
    text += DIGITS[least + ((number - least) % (BASE - least))];
    number = Math.floor((number - least) / (BASE - least));
  }
}

exports.encode = (label) => {
  const codes = Array.from(label, (character) => character.codePointAt(0));
  const ascii = label.replace(/[^\0-\x7f]/g, "");
  const others = [...new Set(codes)].filter((code) => code >= FIRST_CODE).sort((a, b) => a - b);
  let text = ascii && `${ascii}-`;
  let [placed, from, delta, bias] = [ascii.length, FIRST_CODE, 0, FIRST_BIAS];
  for (const wanted of others) {
    delta += (wanted - from) * (placed + 1);
    for (const code of codes) {
      if (code < wanted) delta++;
      if (code !== wanted) continue;
      text += spell(delta, bias);
      bias = nextBias(delta, placed + 1, placed === ascii.length);
      placed++;
      delta = 0;
    }
    delta++;
    from = wanted + 1;
  }
  return text;
};

// Gives null for text that is not Punycode.
exports.decode = (text) => {
  const dash = text.lastIndexOf("-");
  const characters = dash > 0 ? [...text.slice(0, dash)] : [];
  let [code, position, bias] = [FIRST_CODE, 0, FIRST_BIAS];
  for (let at = dash > 0 ? dash + 1 : 0; at < text.length; ) {
    let delta = 0;
    for (let place = 0, weight = 1; ; place++) {
      const digit = at < text.length ? DIGITS.indexOf(text[at++]) : -1;
      delta += digit * weight;
      if (digit < 0 || delta >= 2 ** 31) return null;
      if (digit < threshold(place, bias)) break;
      weight *= BASE - threshold(place, bias);
    }
    const length = characters.length + 1;
    bias = nextBias(delta, length, position === 0);
    code += Math.floor((position + delta) / length);
    position = (position + delta) % length;
    if (code > 0x10ffff) return null;
    characters.splice(position++, 0, String.fromCodePoint(code));
  }
  return characters.join("");
};
