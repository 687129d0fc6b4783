// Makes writes to stdout and stderr synchronous, so that all of a cell's output precedes its reply.
// They also keep no state, which an interrupt in the middle of a stream's own `write` would corrupt.
"use strict";
const { writeSync } = require("node:fs");
const { isBackground } = require("./activity.cjs");
const { toJson } = require("./results.cjs");

const MARKER = "\x1e\x1bsandroom\x1f"; // of an event; rooms/features/cell_messages.py reads them
const PIECE = 4000; // bytes, so that no other writer of the pipe can come between a line's parts

let events = 0;
let batch; // `console` passes the same callback each time, and a loop must not queue millions of ticks

function callLater(callback) {
  if (batch?.callback === callback) return batch.count++;
  const own = { callback, count: 1 };
  process.nextTick(() => {
    batch = undefined;
    while (own.count--) callback(null);
  });
  batch = own;
}

function writeAll(fd, bytes) {
  for (let done = 0; done < bytes.byteLength; ) {
    try {
      done += writeSync(fd, bytes, done);
    } catch (error) {
      if (error.code !== "EAGAIN") throw error; // a child process can make the pipe non-blocking
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1);
    }
  }
}

const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;

function sendEvent(event) {
  const [json, id] = [toJson(event).replace(/[^ -~]/g, escape), ++events];
  for (let at = 0; at < json.length; at += PIECE) {
    const separator = at + PIECE < json.length ? "+" : " ";
    writeAll(1, Buffer.from(`${MARKER}${id}${separator}${json.slice(at, at + PIECE)}\n`));
  }
}

for (const type of ["stdout", "stderr"]) {
  const stream = process[type];
  stream._handle?.setBlocking?.(true);
  stream.write = (chunk, encoding, callback) => {
    if (typeof encoding === "function") [encoding, callback] = [undefined, encoding];
    const bytes = ArrayBuffer.isView(chunk) ? chunk : Buffer.from(chunk, encoding);
    const isText = typeof chunk === "string" && (encoding ?? "utf8") === "utf8";
    if (isBackground()) sendEvent({ type, text: Buffer.from(bytes).toString(), background: true });
    else if (type === "stderr" && isText) sendEvent({ type, text: chunk }); // which keeps its order with stdout
    else writeAll(stream.fd, bytes);
    if (callback) callLater(callback);
    return true;
  };
}
