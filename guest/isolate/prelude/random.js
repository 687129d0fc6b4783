// Math.random and crypto. With a seed both come from one sfc32 stream, which is not secret.
const { ask } = require("core");

let seed, a, b, c, counter;

function next() {
  const result = (a + b + counter++) | 0;
  counter |= 0;
  a = b ^ (b >>> 9);
  b = (c + (c << 3)) | 0;
  c = (((c << 21) | (c >>> 11)) + result) | 0;
  return result;
}

const entropy = (size) => Uint8Array.fromBase64(ask("entropy", size));

function reseed(granted) {
  seed = granted;
  a = b = c = 0;
  counter = 1;
  for (const byte of seed === null ? entropy(16) : native.encode(seed)) {
    a ^= byte + 1;
    for (let round = 0; round < 4; round++) next();
  }
  for (let round = 0; round < 12; round++) next();
}

reseed(ask("seed"));

exports.restored = () => {
  const granted = ask("seed");
  if (granted === null || granted !== seed) reseed(granted);
};

exports.fraction = () => ((next() >>> 5) * 2 ** 26 + (next() >>> 6)) / 2 ** 53;

function getRandomValues(array) {
  if (!/^(Big)?(Int|Uint)\d+(Clamped)?Array$/.test(native.className(array))) {
    throw new DOMException("The argument must be a typed array of integers", "TypeMismatchError");
  }
  if (array.byteLength > 65536) {
    throw new DOMException("At most 65,536 bytes can be drawn at once", "QuotaExceededError");
  }
  const bytes = new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
  bytes.set(seed === null ? entropy(bytes.length) : bytes.map(next));
  return array;
}

function randomUUID() {
  const bytes = getRandomValues(new Uint8Array(16));
  bytes[6] = (bytes[6] & 0x0f) | 0x40;
  bytes[8] = (bytes[8] & 0x3f) | 0x80;
  return bytes.toHex().replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}

exports.crypto = { getRandomValues, randomUUID };
