// What a cell has started and should wait for, and what it leaves running in the background.
"use strict";
const { AsyncLocalStorage } = require("node:async_hooks");
const { isPromise } = require("node:util").types;

const IO_GRACE = 1000; // milliseconds
const NOT_IO = /^(Timeout|Immediate|TCPServerWrap)$/;

// It is entered only by a timer that has outlived its cell, since using it slows every promise down.
const background = new AsyncLocalStorage();
const countIo = () => process.getActiveResourcesInfo().filter((kind) => !NOT_IO.test(kind)).length;
const isBackground = (exports.isBackground = () => background.getStore() === true);
let current;

exports.Activity = class Activity {
  #promises = 0;
  #timers = new Map(); // for each, whether the cell waits for it
  #ioBefore = countIo();
  #idleSince;

  constructor(onChange, onError) {
    this.onChange = onChange;
    this.onError = onError;
    current = this;
  }

  // The cell waits for the promise of a statement such as `main()`, which nothing else would.
  track(value) {
    if (!isPromise(value)) return value;
    this.#promises++;
    value.then(() => this.onChange(this.#promises--), this.onError);
    return value;
  }

  startTimer(start, repeats, [callback, ...rest]) {
    const activity = this;
    const timer = start(function (...values) {
      if (current !== activity) return background.run(true, () => callback.apply(this, values));
      if (!repeats) activity.#timers.delete(timer);
      activity.onChange();
      return callback.apply(this, values);
    }, ...rest);
    // An interval that never clears itself would keep the cell from ending.
    this.#timers.set(timer, !repeats || String(callback).includes("clearInterval"));
    return timer;
  }

  // A callback's I/O looks the same as a connection that is meant to stay open, so it gets only a grace.
  isFinished() {
    let isBusy = this.#promises > 0;
    for (const [timer, waits] of this.#timers) {
      if (timer._destroyed) this.#timers.delete(timer);
      else isBusy ||= waits && timer.hasRef();
    }
    this.#idleSince = isBusy ? undefined : (this.#idleSince ?? performance.now());
    return !isBusy && (countIo() <= this.#ioBefore || performance.now() - this.#idleSince > IO_GRACE);
  }

  end(hasFailed) {
    if (hasFailed) for (const timer of this.#timers.keys()) clearTimeout(timer);
    this.#timers.clear();
    current = undefined;
  }
};

// Only cells get these, so that nothing waits for a package's own timers.
exports.timerFunction = (name) =>
  new Proxy(globalThis[name], {
    apply(_, __, values) {
      const [callback, ...rest] = values;
      const start = globalThis[name];
      if (typeof callback !== "function" || isBackground()) return start(...values);
      if (current) return current.startTimer(start, name === "setInterval", values);
      return background.run(true, start, callback, ...rest);
    },
  });
