// Gives a restored or forked interpreter random numbers of its own. See also guest/reseed.
"use strict";
const crypto = require("node:crypto");

const CACHED_UUIDS = 128;
const CACHED_INTEGERS = 1024;

const pool = new Uint32Array(512);
let used;

function random() {
  if (used === pool.length) [used] = [0, crypto.randomFillSync(pool)];
  return ((pool[used++] >>> 5) * 2 ** 26 + (pool[used++] >>> 6)) / 2 ** 53;
}

exports.reseed = () => {
  try {
    process.dlopen({ exports: {} }, `${__dirname}/reseed.node`);
  } catch (error) {
    // To go on would repeat another room's keys.
    console.error(`This copy of Node cannot be given random numbers of its own: ${error.message}`);
    process.reallyExit(1);
  }
  for (let n = 0; n < CACHED_UUIDS; n++) crypto.randomUUID();
  for (let n = 0; n < CACHED_INTEGERS; n++) crypto.randomInt(2);
  [used, Math.random] = [pool.length, random];
};
