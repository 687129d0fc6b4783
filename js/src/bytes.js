// Byte arrays, alike on every host.
const { Buffer } = globalThis; // Node's, which is far faster than its atob
const encoder = new TextEncoder();

export const EMPTY = new Uint8Array(0);
export const newDecoder = () => new TextDecoder("utf-8", { ignoreBOM: true });
const decoder = newDecoder();

export const toUtf8 = (text) => encoder.encode(text);
export const fromUtf8 = (bytes) => decoder.decode(bytes);
export const toHex = (bytes) => Array.from(bytes, (b) => b.toString(16).padStart(2, "0")).join("");

// A view of the same bytes, or undefined for what is not binary.
export function asBytes(value) {
  if (value instanceof ArrayBuffer) return new Uint8Array(value);
  if (ArrayBuffer.isView(value))
    return new Uint8Array(value.buffer, value.byteOffset, value.byteLength);
}

export function toBase64(bytes) {
  if (bytes.toBase64) return bytes.toBase64();
  if (Buffer) return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length).toString("base64");
  let text = "";
  for (let start = 0; start < bytes.length; start += 1024) {
    text += String.fromCharCode(...bytes.subarray(start, start + 1024));
  }
  return btoa(text);
}

// The result has a buffer to itself.
export function fromBase64(text) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(text);
  if (Buffer) return new Uint8Array(Buffer.from(text, "base64"));
  const characters = atob(text);
  return new Uint8Array(characters.length).map((_, index) => characters.charCodeAt(index));
}

export function concat(parts) {
  const whole = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let offset = 0;
  for (const part of parts) {
    whole.set(part, offset);
    offset += part.length;
  }
  return whole;
}

// Appends in amortised time. `bytes` must start its buffer, and own the rest of it.
export function extend(bytes, more) {
  const size = bytes.length + more.length;
  let { buffer } = bytes;
  if (size > buffer.byteLength) {
    buffer = new ArrayBuffer(size + Math.floor(bytes.length / 2));
    new Uint8Array(buffer).set(bytes);
  }
  const longer = new Uint8Array(buffer, 0, size);
  longer.set(more, bytes.length);
  return longer;
}

// As Python orders strings. JavaScript's own order puts U+10000 before U+FFFF.
export function byCodePoint(a, b) {
  let at = 0;
  while (at < a.length && a[at] === b[at]) at++;
  return (a.codePointAt(at) ?? -1) - (b.codePointAt(at) ?? -1);
}
