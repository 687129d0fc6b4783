// One cell, from its source to its reply.
"use strict";
const { pathToFileURL } = require("node:url");
const { isPromise } = require("node:util").types;
const vm = require("node:vm");
const { Activity } = require("./activity.cjs");
const { INTERRUPTED, interruptibly } = require("./interrupts.cjs");
const modules = require("./modules.cjs");
const results = require("./results.cjs");
const { rewrite } = require("./rewrite.cjs");
const scope = require("./scope.cjs");

const { setImmediate, setInterval, clearInterval } = globalThis; // a cell may fake the global ones
const POLL_INTERVAL = 10; // milliseconds
const INTERRUPT_REPLY = (exports.INTERRUPT_REPLY = {
  exit_code: 130,
  error: { name: "Interrupted", message: "The cell was interrupted.", traceback: "Interrupted" },
});

const scripts = []; // Node 18 forgets how a script imports once the script is collected

// Points an error at a place in the cell, where its own stack has none.
function locate(error, name, { line, column }) {
  if (error instanceof Error) error.stack = `${error.stack}\n    at ${name}:${line}:${column + 1}`;
  return error;
}

function compile(code, name, isTypeScript) {
  let rewritten;
  try {
    if (isTypeScript) code = require("./typescript.cjs").stripCell(code);
    rewritten = rewrite(code, scope.localNames);
  } catch (error) {
    throw error?.loc ? locate(new SyntaxError(error.message.replace(/ \(\d+:\d+\)$/, "")), name, error.loc) : error;
  }
  scope.guardConstants(rewritten.assigned);
  results.columnMaps.set(name, rewritten.originalColumn);
  const options = { filename: name, lineOffset: -1, importModuleDynamically: modules.load };
  scripts.push(new vm.Script(rewritten.script, options));
  return { ...rewritten, makeBody: scripts.at(-1).runInThisContext() };
}

exports.Cell = class Cell {
  #isOver = false;
  #last; // { value } of the last expression, once the code has run
  #poll;

  constructor(name, limit, onEnd) {
    Object.assign(this, { name, limit, onEnd });
    this.activity = new Activity(() => this.#checkSoon(), (error) => this.fail(error));
  }

  async start({ code, inputs, typescript }) {
    const { inherit, link, open, close } = scope;
    const [filename, dirname] = [modules.cellFile(), process.cwd()];
    const meta = { url: pathToFileURL(filename).href, filename, dirname, main: true };
    const helpers = { inherit, link, open, close, meta, track: (value) => this.activity.track(value) };
    const call = ({ makeBody }) => makeBody(helpers).call(globalThis);
    try {
      if (inputs) call(compile(inputs, "<inputs>", false));
      const compiled = interruptibly(() => compile(code.replace(/^\ufeff/, ""), this.name, typescript));
      for (const statement of compiled.imports) {
        await this.#import(statement);
        if (this.#isOver) return;
      }
      const result = interruptibly(() => call(compiled));
      if (compiled.yields) this.#resume(result, "next");
      else this.#returned(result);
    } catch (error) {
      this.fail(error);
    }
  }

  async #import(statement) {
    try {
      const namespace = await modules.load(statement.from);
      for (const { name, exported } of this.#isOver ? [] : statement.bindings) {
        if (exported !== undefined && !(exported in namespace)) {
          throw new SyntaxError(`The module '${statement.from}' has no export named '${exported}'`);
        }
        scope.provide(name, () => (exported === undefined ? namespace : namespace[exported]));
      }
    } catch (error) {
      throw locate(error, this.name, statement);
    }
  }

  // Runs the code up to its next top-level `await`. That of a cell that has ended never goes on.
  #resume(generator, method, argument) {
    if (this.#isOver) return;
    const onStep = ({ done, value }) => {
      if (done) return this.#returned(value);
      const resume = (how) => (outcome) => this.#resume(generator, how, outcome);
      Promise.resolve(value).then(resume("next"), resume("throw"));
    };
    try {
      const step = interruptibly(() => generator[method](argument));
      if (isPromise(step)) step.then(onStep, (error) => this.fail(error));
      else onStep(step);
    } catch (error) {
      this.fail(error);
    }
  }

  #returned(value) {
    if (this.#isOver) return;
    this.#last = { value };
    if (isPromise(value)) value.then((result) => (this.#last = { value: result }), (error) => this.fail(error));
    this.#poll = setInterval(() => this.#checkSoon(), POLL_INTERVAL);
    this.#checkSoon();
  }

  // It waits for a turn of the loop, in which Node reports the rejections that nothing handled.
  #checkSoon() {
    if (!this.#last) return;
    setImmediate(() => {
      if (this.#isOver || !this.activity.isFinished()) return;
      try {
        this.exit(process.exitCode, interruptibly(() => results.success(this.#last.value, this.limit)));
      } catch (error) {
        this.fail(error);
      }
    });
  }

  exit(code, reply) {
    this.#end({ ...reply, exit_code: Number(code ?? 0) & 255 }, !reply);
  }

  fail(error) {
    if (this.#isOver) return;
    this.#end(error === INTERRUPTED ? INTERRUPT_REPLY : results.failure(error, this.limit), true);
  }

  #end(reply, isCutShort) {
    if (this.#isOver) return;
    this.#isOver = true;
    clearInterval(this.#poll);
    this.activity.end(isCutShort);
    this.onEnd(reply, isCutShort);
  }
};
