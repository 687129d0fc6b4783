// TextEncoder and TextDecoder, for UTF-8, UTF-16LE and windows-1252.

const REPLACEMENT = "\ufffd";
const CHUNK = 8192; // few enough to pass as arguments, and to redo when one byte of them is bad
const NO_BYTES = new Uint8Array(0);
const WINDOWS_1252_FROM_0X80 = "€\x81‚ƒ„…†‡ˆ‰Š‹Œ\x8dŽ\x8f\x90‘’“”•–—˜™š›œ\x9džŸ";

const isContinuation = (byte) => (byte & 0xc0) === 0x80;

function fromCodeUnits(units) {
  const pieces = [];
  for (let at = 0; at < units.length; at += CHUNK) {
    pieces.push(String.fromCharCode.apply(null, units.subarray(at, at + CHUNK)));
  }
  return pieces.join("");
}

// How long a UTF-8 sequence with this first byte is; 0 if none starts so.
function sequenceLength(lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  return lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
}

// How many bytes from `start` could begin one character, and at least 1. The limits on the second
// byte rule out overlong forms, surrogates, and code points beyond U+10FFFF.
function plausibleLength(bytes, start) {
  const lead = bytes[start];
  const wanted = sequenceLength(lead);
  const lowest = lead === 0xe0 ? 0xa0 : lead === 0xf0 ? 0x90 : 0x80;
  const highest = lead === 0xed ? 0x9f : lead === 0xf4 ? 0x8f : 0xbf;
  if (wanted < 2 || !(bytes[start + 1] >= lowest && bytes[start + 1] <= highest)) return 1;
  let length = 2;
  while (length < wanted && isContinuation(bytes[start + length])) length++;
  return length;
}

function unfinishedUtf8(bytes) {
  for (let count = 1; count <= Math.min(3, bytes.length); count++) {
    const start = bytes.length - count;
    if (sequenceLength(bytes[start]) > count && plausibleLength(bytes, start) === count) {
      return count;
    }
  }
  return 0;
}

// The engine's decoder lets surrogates through and replaces bad bytes by rules of its own, so
// its result counts only if it shows no trace of either.
function decodeIfClean(bytes) {
  const text = native.decode(bytes);
  if (text.includes(REPLACEMENT) || !text.isWellFormed()) return null;
  return native.encode(text).length === bytes.length ? text : null;
}

function decodeWithRepairs(bytes, onError) {
  let text = "";
  let validFrom = 0;
  for (let at = 0; at < bytes.length; ) {
    if (bytes[at] < 0x80) {
      at++;
      continue;
    }
    const length = plausibleLength(bytes, at);
    if (length !== sequenceLength(bytes[at])) {
      if (validFrom < at) text += native.decode(bytes.subarray(validFrom, at));
      text += onError();
      validFrom = at + length;
    }
    at += length;
  }
  return text + native.decode(bytes.subarray(validFrom));
}

function decodeUtf8(bytes, onError) {
  const whole = decodeIfClean(bytes);
  if (whole !== null) return whole;
  const pieces = [];
  for (let start = 0, end; start < bytes.length; start = end) {
    end = start + CHUNK;
    if (end < bytes.length) end -= unfinishedUtf8(bytes.subarray(start, end));
    const chunk = bytes.subarray(start, end);
    pieces.push(decodeIfClean(chunk) ?? decodeWithRepairs(chunk, onError));
  }
  return pieces.join("");
}

function unfinishedUtf16(bytes) {
  const odd = bytes.length % 2;
  const endsInLeadSurrogate = (bytes[bytes.length - odd - 1] & 0xfc) === 0xd8;
  return endsInLeadSurrogate ? odd + 2 : odd;
}

function decodeUtf16(bytes, onError) {
  // Copied, since the view may start at an odd address. WebAssembly is little-endian.
  const text = fromCodeUnits(new Uint16Array(bytes.slice().buffer));
  if (!text.isWellFormed()) onError();
  return text.toWellFormed();
}

function decodeWindows1252(bytes) {
  const remap = (character) => WINDOWS_1252_FROM_0X80[character.charCodeAt(0) - 0x80];
  return fromCodeUnits(bytes).replace(/[\x80-\x9f]/g, remap);
}

// `unfinished` counts the last bytes that more input could complete; `decode` gets the rest.
const ENCODINGS = [
  {
    name: "utf-8",
    labels: "utf8 unicode-1-1-utf-8 unicode11utf8 unicode20utf8 x-unicode20utf8",
    unfinished: unfinishedUtf8,
    decode: decodeUtf8,
  },
  {
    name: "utf-16le",
    labels: "utf-16 ucs-2 unicode unicodefeff csunicode iso-10646-ucs-2",
    unfinished: unfinishedUtf16,
    decode: decodeUtf16,
  },
  {
    name: "windows-1252",
    labels:
      "latin1 l1 ascii us-ascii ansi_x3.4-1968 cp1252 x-cp1252 cp819 ibm819 csisolatin1 " +
      "iso-8859-1 iso8859-1 iso88591 iso_8859-1 iso_8859-1:1987 iso-ir-100",
    unfinished: () => 0,
    decode: decodeWindows1252,
  },
];

function bytesOf(input) {
  if (ArrayBuffer.isView(input)) {
    const { buffer } = input;
    return buffer.detached ? NO_BYTES : new Uint8Array(buffer, input.byteOffset, input.byteLength);
  }
  if (native.className(input).endsWith("ArrayBuffer")) {
    return input.detached ? NO_BYTES : new Uint8Array(input);
  }
  throw new TypeError('The "input" argument must be an ArrayBuffer or a view of one');
}

function joined(first, second) {
  if (first.length === 0) return second;
  const both = new Uint8Array(first.length + second.length);
  both.set(first);
  both.set(second, first.length);
  return both;
}

class TextEncoder {
  get encoding() {
    return "utf-8";
  }

  encode(input = "") {
    return native.encode(`${input}`.toWellFormed());
  }

  encodeInto(source, destination) {
    if (typeof source !== "string" || native.className(destination) !== "Uint8Array") {
      throw new TypeError("encodeInto takes a string and a Uint8Array");
    }
    // A code unit takes at least a byte. One more keeps a pair at the edge in one piece.
    const bytes = native.encode(source.slice(0, destination.length + 1).toWellFormed());
    let written = Math.min(bytes.length, destination.length);
    while (isContinuation(bytes[written])) written--;
    const fitting = bytes.subarray(0, written);
    destination.set(fitting);
    return { read: native.decode(fitting).length, written };
  }

  get [Symbol.toStringTag]() {
    return "TextEncoder";
  }
}

class TextDecoder {
  #encoding;
  #fatal;
  #ignoreBOM;
  #pending = NO_BYTES;
  #midStream = false;

  constructor(label = "utf-8", options = undefined) {
    const wanted = `${label}`.replace(/^[\t\n\f\r ]+|[\t\n\f\r ]+$/g, "").toLowerCase();
    const matches = ({ name, labels }) => name === wanted || labels.split(" ").includes(wanted);
    this.#encoding = ENCODINGS.find(matches);
    if (!this.#encoding) throw new RangeError(`The "${label}" encoding is not supported`);
    this.#fatal = Boolean(options?.fatal);
    this.#ignoreBOM = Boolean(options?.ignoreBOM);
  }

  get encoding() {
    return this.#encoding.name;
  }

  get fatal() {
    return this.#fatal;
  }

  get ignoreBOM() {
    return this.#ignoreBOM;
  }

  decode(input = NO_BYTES, options = undefined) {
    const bytes = joined(this.#pending, bytesOf(input));
    const mayHaveMark = !this.#midStream && !this.#ignoreBOM;
    this.#pending = NO_BYTES; // before decoding, so that an error leaves a fresh decoder
    this.#midStream = false;
    const end = bytes.length - this.#encoding.unfinished(bytes);
    let text = this.#encoding.decode(bytes.subarray(0, end), () => this.#invalid());
    if (options?.stream) {
      this.#pending = bytes.slice(end);
      this.#midStream = !mayHaveMark || text !== "";
    } else if (end < bytes.length) {
      text += this.#invalid();
    }
    return mayHaveMark && text.startsWith("\ufeff") ? text.slice(1) : text;
  }

  #invalid() {
    if (!this.#fatal) return REPLACEMENT;
    throw new TypeError(`The encoded data was not valid for encoding ${this.encoding}`);
  }

  get [Symbol.toStringTag]() {
    return "TextDecoder";
  }
}

Object.assign(exports, { TextDecoder, TextEncoder });
