// Gives a restored or forked interpreter random numbers of its own. Node has no call for that.
"use strict";
const crypto = require("node:crypto");
const fs = require("node:fs");

const CACHED_UUIDS = 128;
const CACHED_INTEGERS = 1024;

const pool = new Uint32Array(512);
let used;

function random() {
  if (used === pool.length) [used] = [0, crypto.randomFillSync(pool)];
  return ((pool[used++] >>> 5) * 2 ** 26 + (pool[used++] >>> 6)) / 2 ** 53;
}

exports.reseed = () => {
  const [entropy, fd] = [Buffer.alloc(32), fs.openSync("/dev/urandom")];
  fs.readSync(fd, entropy);
  fs.closeSync(fd);
  // OpenSSL's generator makes its next key from where each request ends, so these lengths seed it.
  for (const byte of entropy) crypto.randomBytes(16 * (byte + 1));
  for (let n = 0; n < CACHED_UUIDS; n++) crypto.randomUUID();
  for (let n = 0; n < CACHED_INTEGERS; n++) crypto.randomInt(2);
  [used, Math.random] = [pool.length, random];
};
