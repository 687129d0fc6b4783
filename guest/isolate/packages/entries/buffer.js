// node:buffer. The package lacks base64url, and converts text a byte at a time, so the engine's
// own codecs take over the common encodings.
const { Buffer, kMaxLength } = require("buffer");

const { from, byteLength, isEncoding } = Buffer;
const { toString, write } = Buffer.prototype;
const nameOf = (encoding = "utf8") => String(encoding).toLowerCase().replace("utf-8", "utf8");
// The package's base64 decoder takes both alphabets.
const known = (encoding) => (nameOf(encoding) === "base64url" ? "base64" : encoding);
const codecs = () => require("prelude:encoding");
const TO_TEXT = {
  __proto__: null,
  utf8: (bytes) => new (codecs().TextDecoder)("utf-8", { ignoreBOM: true }).decode(bytes),
  hex: (bytes) => bytes.toHex(),
  base64: (bytes) => bytes.toBase64(),
  base64url: (bytes) => bytes.toBase64({ alphabet: "base64url", omitPadding: true }),
};

Buffer.from = (value, encoding, length) => {
  if (typeof value !== "string") return from(value, encoding, length);
  if (nameOf(encoding) !== "utf8") return from(value, known(encoding));
  return Object.setPrototypeOf(new (codecs().TextEncoder)().encode(value), Buffer.prototype);
};
Buffer.byteLength = (value, encoding) => byteLength(value, known(encoding));
Buffer.isEncoding = (encoding) => isEncoding(known(encoding));

Buffer.prototype.toString = function (encoding, start = 0, end = this.length) {
  const convert = TO_TEXT[nameOf(encoding)];
  if (!convert) return toString.call(this, encoding, start, end);
  const bytes = new Uint8Array(this.buffer, this.byteOffset, this.length);
  return convert(bytes.subarray(Math.max(start, 0), Math.max(end, 0)));
};
Buffer.prototype.write = function (text, ...rest) {
  return write.call(this, text, ...rest.map(known));
};

module.exports = { Buffer, kMaxLength, constants: { MAX_LENGTH: kMaxLength }, atob, btoa };
