// Memory of live isolates under Node. Takes the npm package's folder and a count; prints a line.
import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";

const ISOLATES = Number(process.argv[3]);
const TARGET = 0.35;

async function mebibytes() {
  await sleep(300); // for the compiler's threads
  return process.memoryUsage.rss() / 2 ** 20;
}

const bare = await mebibytes();
const { Isolate } = await import(pathToFileURL(resolve(process.argv[2], "src/node.js")));

async function started(number) {
  const isolate = await Isolate.create({ limits: { gas: 1e9 } });
  const { value } = await isolate.run(`var mine = ${number}; mine + 1`);
  if (value !== number + 1) throw new Error(`isolate ${number} gave ${value}`);
  return isolate;
}

const live = [await started(0)];
const withOne = await mebibytes();
while (live.length <= ISOLATES) live.push(await started(live.length));
const each = ((await mebibytes()) - withOne) / ISOLATES;
for (const [number, isolate] of live.entries()) {
  if ((await isolate.run("mine")).value !== number)
    throw new Error(`isolate ${number} lost its state`);
}
console.log(
  `${ISOLATES} live isolates under Node ${process.versions.node}: ${each.toFixed(3)} MiB each, ` +
    `and the first adds ${(withOne - bare).toFixed(1)} MiB; at most ${TARGET}: ` +
    (each <= TARGET ? "met" : "MISSED"),
);
