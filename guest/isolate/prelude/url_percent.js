// Percent-encoding, with the set of characters that each part of a URL escapes.

const escapeAscii = (character) => `%${character.charCodeAt(0).toString(16).toUpperCase()}`;

// encodeURIComponent does the work, save for the few characters that it leaves alone.
const escapeRun = (run) => encodeURIComponent(run).replace(/[!'()~]/g, escapeAscii);

function encoderOf(punctuation) {
  const unsafe = new RegExp(`[\\0-\\x1f\\x7f-\\uffff${punctuation}]+`, "g");
  return (text) => text.replace(unsafe, escapeRun);
}

function decodeRun(run) {
  const bytes = Uint8Array.from(run.slice(1).split("%"), (pair) => parseInt(pair, 16));
  const { TextDecoder } = require("encoding");
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
}

// All of these take well-formed strings.
exports.encode = {
  opaque: encoderOf(""),
  fragment: encoderOf(' "<>`'),
  query: encoderOf(' "#<>'),
  specialQuery: encoderOf(" \"#<>'"),
  path: encoderOf(' "#<>?`{}'),
  userinfo: encoderOf(' "#<>?`{}/:;=@[\\\\\\]^|'),
  form: (text) => escapeRun(text).replaceAll("%20", "+"),
};

// Keeps a stray "%" as it is, and replaces bytes that are not UTF-8.
exports.decode = (text) => {
  try {
    return decodeURIComponent(text);
  } catch {
    return text.replace(/(?:%[\da-f]{2})+/gi, decodeRun);
  }
};
