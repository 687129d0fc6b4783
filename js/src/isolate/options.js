// Validates an isolate's options, and turns them into its quota and its grants.
import {
  checkType,
  entriesOf,
  known,
  parseCount,
  parseNumber,
  parseSeconds,
  parseSize,
  show,
} from "../checks.js";
import { invalid, SandroomError } from "../errors.js";
import { readModules } from "./modules.js";
import { platform } from "./platform.js";

export const OPTIONS = ["limits", "functions", "modules", "env", "seed", "clock"];
const MAX_MEMORY = 2000 << 20; // of the 2 GiB that signed 32-bit addresses reach
const STALLED_CLOCK_GAS = 1e9;
const NOTHING = new Map();
const NAME = /^\p{XID_Start}\p{XID_Continue}*(\.\p{XID_Start}\p{XID_Continue}*)*$/u;
const TIMESTAMP = /^\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)$/;
// name: [parser, default, least]. The last three are taken so that limits can be shared with rooms.
const LIMITS = {
  memory: [parseSize, 128 << 20, "256KiB"],
  disk: [parseSize, 64 << 20, "64KiB"],
  output: [parseSize, 10 << 20, 1],
  timeout: [parseSeconds, 60, 0.001],
  lifetime: [parseSeconds, Infinity, 0.001],
  gas: [parseCount, Infinity, 1],
  cpus: [parseNumber, 1, 0.01],
  processes: [parseCount, 1, 1],
  idle: [parseSeconds, Infinity, 0.001],
};

// Where the clock stalls, only gas can stop a loop. A caller who asks for a time must pick the gas.
export function checkEnforceable(quota, seconds) {
  if (platform.clockStalls && seconds < Infinity && !quota.hasExplicitGas) {
    throw new SandroomError(
      "limit_unenforceable",
      "This host's clock stands still while code runs, so a time limit cannot stop a loop.",
      "Set limits.gas as well.",
    );
  }
}

export function readQuota(limits) {
  const stated = known("limits", limits, Object.keys(LIMITS));
  const quota = {};
  for (const [name, [parse, byDefault, least]] of Object.entries(LIMITS)) {
    quota[name] = name in stated ? parse(`limits.${name}`, stated[name]) : byDefault;
    if (name in stated && quota[name] < parse(name, least)) {
      throw invalid(
        `limits.${name} of ${show(stated[name])} is too small.`,
        `Use at least ${least}.`,
      );
    }
  }
  if (quota.cpus < 1) {
    throw new SandroomError(
      "limit_unenforceable",
      "An isolate takes one whole core.",
      "Use limits.gas.",
    );
  }
  quota.memory = Math.min(quota.memory, MAX_MEMORY);
  quota.hasExplicitGas = quota.gas < Infinity;
  checkEnforceable(quota, quota.lifetime);
  if ("timeout" in stated || "gas" in stated) checkEnforceable(quota, quota.timeout);
  else if (platform.clockStalls) quota.gas = STALLED_CLOCK_GAS;
  return quota;
}

const DESCRIBING = ["description", "inputSchema", "outputSchema"];
const readSchema = (label, schema) => schema && Object.fromEntries(entriesOf(label, schema));

function readFunction([name, granted]) {
  if (!NAME.test(name)) {
    throw invalid(`${show(name)} cannot name a host function.`, 'Use a name such as "posts.read".');
  }
  const label = `functions.${name}`;
  const spec =
    typeof granted === "function"
      ? { function: granted }
      : known(label, granted, ["function", "maxCalls", "timeout", "approval", "idempotent", ...DESCRIBING]);
  return [
    name,
    {
      call: checkType(label, spec.function, "function"),
      maxCalls: parseCount(`${label}.maxCalls`, spec.maxCalls ?? Infinity),
      timeout: parseSeconds(`${label}.timeout`, spec.timeout ?? 60),
      approval: checkType(`${label}.approval`, spec.approval ?? false, "boolean"),
      idempotent: checkType(`${label}.idempotent`, spec.idempotent ?? false, "boolean"),
      description: checkType(`${label}.description`, spec.description ?? "", "string"),
      inputSchema: readSchema(`${label}.inputSchema`, spec.inputSchema),
      outputSchema: readSchema(`${label}.outputSchema`, spec.outputSchema),
    },
  ];
}

function seedText(seed = null) {
  if (seed === null) return null;
  if (typeof seed === "string" || typeof seed === "bigint" || Number.isSafeInteger(seed))
    return `${seed}`;
  throw invalid(`seed cannot be ${show(seed)}.`, "Use an integer or a string.");
}

// Milliseconds since 1970, "real" for the host's clock, or null for the default.
function clockStart(clock = null) {
  if (clock === null) return null;
  if (typeof clock === "string" && clock.toLowerCase() === "real") return "real";
  let start = typeof clock === "number" ? Math.round(clock * 1000) : NaN;
  if (clock instanceof Date) start = clock.getTime();
  if (typeof clock === "string" && TIMESTAMP.test(clock))
    start = Date.parse(clock.replace(" ", "T"));
  if (start >= 0 && start <= 8.64e15) return start;
  throw invalid(
    `clock cannot be ${show(clock)}.`,
    'Use "real", seconds since 1970, or a time with a zone, such as "2030-01-01T00:00Z".',
  );
}

const mapOf = (entries) => (entries.length ? new Map(entries) : NOTHING);
const readVariable = ([name, value]) => [name, checkType(`env.${name}`, value, "string")];
const GRANTS = {
  functions: (functions) => mapOf(entriesOf("functions", functions).map(readFunction)),
  env: (env) => mapOf(entriesOf("env", env).map(readVariable)),
  seed: seedText,
  clock: clockStart,
  modules: async (modules) => mapOf(await readModules(modules, platform.readModules)),
};

// The grants are copies, so that a later change to the caller's objects grants nothing.
export async function readGrants(options, inherited) {
  const grants = {};
  for (const [name, read] of Object.entries(GRANTS)) {
    grants[name] = inherited && options[name] === undefined ? inherited[name] : read(options[name]);
  }
  grants.modules = await grants.modules;
  return grants;
}
