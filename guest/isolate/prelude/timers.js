// Timers last as long as their cell, which does not end before they have run.
const { cell } = require("core");
const clock = require("clock");
const LONGEST = 2 ** 31 - 1;

let lastId = 0;
let background; // timers that do not keep the cell from ending
let heap = []; // ordered by `isBefore`; one that was cleared leaves when it reaches the top

const isBefore = (a, b) => a.at < b.at || (a.at === b.at && a.order < b.order);
const isLive = (timer) => cell.timers.has(timer.id) || background.has(timer.id);

function push(timer) {
  timer.at = Math.floor(clock.now()) + timer.delay;
  timer.order = ++lastId;
  let at = heap.length;
  for (; at && isBefore(timer, heap[(at - 1) >> 1]); at = (at - 1) >> 1) {
    heap[at] = heap[(at - 1) >> 1];
  }
  heap[at] = timer;
}

function pop() {
  const last = heap.pop();
  let at = 0;
  for (let child; (child = 2 * at + 1) < heap.length; at = child) {
    if (child + 1 < heap.length && isBefore(heap[child + 1], heap[child])) child++;
    if (!isBefore(heap[child], last)) break;
    heap[at] = heap[child];
  }
  if (heap.length) heap[at] = last;
}

function next() {
  while (heap.length && !isLive(heap[0])) pop();
  return heap[0];
}

function add(callback, delay, values, { repeats = false, holds = true } = {}) {
  if (typeof callback !== "function") throw new TypeError("The callback must be a function");
  if (!cell.timers) [cell.timers, background, heap] = [new Set(), new Set(), []];
  if (heap.length > 2 * (cell.timers.size + background.size) + 64) {
    heap = heap.filter(isLive).sort((a, b) => (isBefore(a, b) ? -1 : 1));
  }
  const timer = { id: lastId + 1, callback, delay, values, repeats };
  (holds ? cell.timers : background).add(timer.id);
  push(timer);
  return timer.id;
}

function clear(id) {
  cell.timers?.delete(Number(id));
  background?.delete(Number(id));
}

const span = (delay) => (delay >= 1 && delay <= LONGEST ? Math.trunc(delay) : 1);

exports.setTimeout = (callback, delay, ...values) => add(callback, span(delay), values);
exports.setInterval = (callback, delay, ...values) =>
  add(callback, span(delay), values, { repeats: true });
exports.setImmediate = (callback, ...values) => add(callback, 0, values);
exports.setBackgroundTimeout = (callback, delay) => add(callback, span(delay), [], { holds: false });
exports.clearTimeout = exports.clearInterval = exports.clearImmediate = clear;

// Milliseconds until the next timer, or null.
exports.delay = () => (next() ? Math.max(Math.ceil(heap[0].at - clock.now()), 0) : null);

exports.fire = () => {
  const timer = next();
  clock.pass(timer.at - clock.now());
  pop();
  if (timer.repeats) push(timer);
  else clear(timer.id);
  (0, timer.callback)(...timer.values);
};
