// The host interrupts a cell with SIGINT, which ends running code, and then SIGURG, which ends a wait.
//
// Node stops code on SIGINT only inside `vm`'s `breakOnSigint`, and otherwise exits. Holding its
// watchdog open, as Node's own REPL does, makes a SIGINT that comes at any other time harmless.
"use strict";
const vm = require("node:vm");

const watchdog = process.binding("contextify");
const STEP = Symbol.for("sandroom.step");
const runStep = new vm.Script('this[Symbol.for("sandroom.step")]()', { filename: __filename });

const INTERRUPTED = (exports.INTERRUPTED = Symbol("interrupted"));
let step;

Object.defineProperty(globalThis, STEP, {
  value() {
    if (watchdog.watchdogHasPendingSigint()) return { error: INTERRUPTED };
    try {
      return { value: step() };
    } catch (error) {
      return { error };
    }
  },
});

// Forgets an interrupt that came too late for the last cell, and takes SIGINT back from any listener.
exports.reset = () => {
  process.removeAllListeners("SIGINT");
  watchdog.stopSigintWatchdog();
  watchdog.startSigintWatchdog();
};

// Calls `work`, and throws INTERRUPTED if the host interrupts it.
exports.interruptibly = (work) => {
  if (process.listenerCount("SIGINT")) exports.reset();
  let outcome;
  try {
    step = work;
    outcome = runStep.runInThisContext({ breakOnSigint: true });
  } catch (error) {
    throw error?.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED" ? INTERRUPTED : error;
  }
  if ("error" in outcome) throw outcome.error;
  return outcome.value;
};

watchdog.startSigintWatchdog();
