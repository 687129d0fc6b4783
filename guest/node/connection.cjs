// Sends calls to the host's port for functions, one JSON line each way.
// As a worker thread, it does so for a main thread that blocks until the answer is there.
"use strict";
const net = require("node:net");
const { isMainThread, workerData } = require("node:worker_threads");

const MAX_RUNNING = 12; // the host refuses more than 16 for the whole room
const ENDED = JSON.stringify({ error: "The host ended the call." });

const sockets = new Set();
const idle = new Set();
const queue = [];
let running = 0;

function connect(port) {
  const socket = net.connect({ host: "127.0.0.1", port, noDelay: true }).setEncoding("utf8");
  sockets.add(socket);
  return socket.on("error", () => {}).on("close", () => [sockets, idle].forEach((set) => set.delete(socket)));
}

function send({ port, request, resolve }) {
  const [socket = connect(port)] = idle;
  let reply = "";
  const finish = (line) => {
    socket.off("data", onData).off("close", onClose);
    resolve(line);
    running--;
    sendNext();
  };
  const onClose = () => finish(ENDED);
  const onData = (data) => {
    reply += data;
    if (!data.endsWith("\n")) return;
    idle.add(socket.unref());
    finish(reply);
  };
  idle.delete(socket);
  socket.ref().on("data", onData).on("close", onClose).write(`${request}\n`);
}

function sendNext() {
  for (; running < MAX_RUNNING && queue.length; running++) send(queue.shift());
}

exports.exchange = (port, request) => new Promise((resolve) => sendNext(queue.push({ port, request, resolve })));

// Hanging up withdraws a call that waits for approval. The callers of these calls never go on.
exports.disconnect = () => {
  for (const socket of sockets) socket.removeAllListeners("close").destroy();
  sockets.clear();
  idle.clear();
  queue.length = running = 0;
};

if (!isMainThread) {
  const { channel, answered } = workerData;
  channel.on("message", async ({ id, port, request }) => {
    if (!request) return exports.disconnect();
    channel.postMessage({ id, reply: await exports.exchange(port, request) });
    Atomics.add(answered, 0, 1);
    Atomics.notify(answered, 0);
  });
}
