// Plays a vector on a JavaScript host. isolate_vectors.py does the same on wasmtime.
const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
const toHex = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
const fromHex = (text) => Uint8Array.from(text.match(/../g) ?? [], (pair) => parseInt(pair, 16));
const camel = (name) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
const snake = (name) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
const mapEntries = (record, change) => Object.fromEntries(Object.entries(record).map(change));

const releases = new Map();

const hostFunctions = ({ FunctionError }) => ({
  echo: (...values) => values,
  held: (name) => new Promise((resolve) => releases.set(name, resolve)),
  release: (name) => releases.get(name)(name),
  later: async (seconds, value) => (await sleep(seconds), value),
  refuse() {
    throw new FunctionError("No é 😀");
  },
  refuse_later: async () => {
    throw new FunctionError("Not now");
  },
  leak() {
    throw new TypeError("canary");
  },
  opaque: () =>
    new (class Row {
      secret = "canary";
    })(),
  awkward: () => ({
    b: [0.1, 1e-4, 1e-7, 1e21, -0, 2, NaN, -Infinity, 2n ** 64n, -(2n ** 53n), 2 ** 53 - 1],
    10: '\0\x1f\x7f\u2028"\\/é😀\ud800',
    2: new Uint8Array([0, 255]),
    ["__proto__"]: { $sandroom: ["bytes", ""] },
    4294967295: null,
  }),
});

// What JSON would lose gets a tag.
function portable(value) {
  if (value instanceof Uint8Array) return { bytes: toHex(value) };
  if (Array.isArray(value)) return value.map(portable);
  if (value instanceof Date) return { date: value.getTime() };
  if (value instanceof Set) return { set: portable([...value].sort()) };
  if (value instanceof Map) return { map: portable([...value]) };
  if (typeof value === "bigint") {
    return Number.isSafeInteger(Number(value)) ? Number(value) : { bigint: `${value}` };
  }
  if (Object.is(value, -0)) return { number: "-0" };
  if (typeof value === "number" && !Number.isFinite(value)) return { number: `${value}` };
  if (typeof value !== "object" || value === null) return value;
  return mapEntries(value, ([key, item]) => [key, portable(item)]);
}

function optionsOf(sandroom, { functions, ...rest } = {}) {
  const options = mapEntries(rest, ([name, value]) => [camel(name), value]);
  const grant = ([name, { use, max_calls, timeout, approval }]) => [
    name,
    { function: hostFunctions(sandroom)[use], maxCalls: max_calls, timeout, approval },
  ];
  return functions ? { ...options, functions: mapEntries(functions, grant) } : options;
}

async function cellOf(work) {
  const streamed = ["", ""];
  const { seconds, ...cell } = await work({
    onStdout: (text) => (streamed[0] += text),
    onStderr: (text) => (streamed[1] += text),
  });
  cell.pending = cell.pending.map((call) => [call.name, call.arguments]);
  return { ...mapEntries(cell, ([name, value]) => [snake(name), portable(value)]), streamed };
}

export async function play(sandroom, steps) {
  const { Isolate, SandroomError } = sandroom;
  const isolates = [];
  const actions = {
    create: async (options) =>
      void isolates.push(await Isolate.create(optionsOf(sandroom, options))),
    fork: async (options) =>
      void isolates.push(await isolates.at(-1).fork(optionsOf(sandroom, options))),
    async restore(data, { options }) {
      isolates.push(await Isolate.restore(fromHex(data), optionsOf(sandroom, options)));
    },
    snapshot: async (options) => ({
      data: toHex(await isolates.at(-1).snapshot(optionsOf(sandroom, options))),
    }),
    close: () => isolates.at(-1).close(),
    leave: () => isolates.pop().close(),
    write: (path, { data, times = 1 }) => isolates.at(-1).writeFile(path, data.repeat(times)),
    read: async (path) => ({ data: portable(await isolates.at(-1).readFile(path)) }),
    list: async (path) => ({ files: await isolates.at(-1).listFiles(path, { recursive: true }) }),
    run: (code, { timeout, language }) =>
      cellOf((listeners) => isolates.at(-1).run(code, { language, timeout, ...listeners })),
    interrupt: () => isolates.at(-1).interrupt(),
    async resume(answers) {
      const calls = await isolates.at(-1).pending();
      const given = answers.map((answer, index) => [calls[index].id, answer]);
      const approve = given.filter(([, answer]) => answer === true).map(([id]) => id);
      const deny = Object.fromEntries(given.filter(([, answer]) => answer !== true));
      return cellOf((listeners) => isolates.at(-1).resume({ approve, deny, ...listeners }));
    },
  };
  const results = [];
  for (const step of steps) {
    const action = Object.keys(actions).find((name) => name in step);
    try {
      results.push((await actions[action](step[action], step)) ?? {});
    } catch (error) {
      if (!(error instanceof SandroomError)) throw error;
      results.push({ raised: error.code, message: error.message, hint: error.hint });
    }
  }
  for (const isolate of isolates) await isolate.close();
  return results;
}
