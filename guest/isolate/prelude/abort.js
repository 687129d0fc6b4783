// Events without a tree to travel through, and the abort signals that are built on them.

const CUSTOM_INSPECT = Symbol.for("nodejs.util.inspect.custom");
const PERMIT = Symbol("makes a signal");
// Set by the classes below, to reach their private state from this file and nowhere else.
let deliver;
let abort;

const captures = (options) => Boolean(Object(options) === options ? options.capture : options);

// A listener's error is not the dispatcher's: it surfaces later, as an uncaught one.
function callListener(callback, target, event) {
  try {
    if (typeof callback === "function") callback.call(target, event);
    else callback.handleEvent?.(event);
  } catch (error) {
    Promise.reject(error);
  }
}

class Event {
  #type;
  #options;
  #timeStamp = require("clock").performance.now();
  #target = null;
  #dispatching = false;
  #prevented = false;
  #stopped = false;

  static {
    deliver = (event, target, callbacks) => {
      if (event.#dispatching) {
        throw new DOMException("The event is already being dispatched", "InvalidStateError");
      }
      event.#target = target;
      event.#dispatching = true;
      for (const callback of callbacks) {
        callListener(callback, target, event);
        if (event.#stopped) break;
      }
      event.#dispatching = event.#stopped = false;
    };
  }

  constructor(type, options = undefined) {
    if (arguments.length === 0) throw new TypeError('The "type" argument must be specified');
    const { bubbles, cancelable, composed } = options ?? {};
    this.#type = `${type}`;
    this.#options = { bubbles, cancelable, composed };
  }

  get type() { return this.#type; }
  get bubbles() { return Boolean(this.#options.bubbles); }
  get cancelable() { return Boolean(this.#options.cancelable); }
  get composed() { return Boolean(this.#options.composed); }
  get timeStamp() { return this.#timeStamp; }
  get target() { return this.#target; }
  get currentTarget() { return this.#dispatching ? this.#target : null; }
  get eventPhase() { return this.#dispatching ? 2 : 0; }
  get defaultPrevented() { return this.#prevented; }
  get [Symbol.toStringTag]() { return "Event"; }

  preventDefault() {
    if (this.cancelable) this.#prevented = true;
  }

  stopPropagation() {} // there is no parent to keep it from

  stopImmediatePropagation() {
    this.#stopped = true;
  }

  [CUSTOM_INSPECT](depth, options, inspect) {
    const { type, defaultPrevented, cancelable, timeStamp } = this;
    const shown = inspect({ type, defaultPrevented, cancelable, timeStamp }, options);
    return `${this.constructor.name} ${shown}`;
  }
}

class EventTarget {
  #listeners = new Set();

  #find(type, callback, capture) {
    return [...this.#listeners].find(
      (each) => each.type === type && each.callback === callback && each.capture === capture,
    );
  }

  // Listeners added during a dispatch wait for the next; those removed during it are skipped.
  *#callbacksFor(type) {
    for (const listener of [...this.#listeners]) {
      if (listener.type !== type || !this.#listeners.has(listener)) continue;
      if (listener.signal?.aborted) continue;
      if (listener.once) this.#listeners.delete(listener);
      yield listener.callback;
    }
  }

  addEventListener(type, callback, options = undefined) {
    if (callback === null || callback === undefined) return;
    if (Object(callback) !== callback) {
      throw new TypeError("The listener must be a function or an object");
    }
    const { once, signal } = options ?? {};
    const listener = { type: `${type}`, callback, capture: captures(options), once, signal };
    if (signal?.aborted || this.#find(listener.type, callback, listener.capture)) return;
    signal?.addEventListener("abort", () => this.#listeners.delete(listener), { once: true });
    this.#listeners.add(listener);
  }

  removeEventListener(type, callback, options = undefined) {
    this.#listeners.delete(this.#find(`${type}`, callback, captures(options)));
  }

  dispatchEvent(event) {
    if (!(event instanceof Event)) throw new TypeError('The "event" argument must be an Event');
    deliver(event, this, this.#callbacksFor(event.type));
    return !event.defaultPrevented;
  }

  get [Symbol.toStringTag]() { return "EventTarget"; }

  [CUSTOM_INSPECT]() {
    return `${this.constructor.name} {}`;
  }
}

class AbortSignal extends EventTarget {
  #aborted = false;
  #reason;
  #onabort = null;
  #callOnabort = (event) => this.#onabort?.(event);
  #followers = [];

  static {
    abort = (signal, reason = new DOMException("This operation was aborted", "AbortError")) => {
      // Every signal that follows this one is marked before any listener runs.
      const marked = [];
      const reached = [signal];
      for (const each of reached) {
        if (each.#aborted) continue;
        each.#aborted = true;
        each.#reason = reason;
        marked.push(each);
        for (const follower of each.#followers.splice(0)) reached.push(follower);
      }
      for (const each of marked) each.dispatchEvent(new Event("abort"));
    };
  }

  constructor(permit = undefined) {
    if (permit !== PERMIT) throw new TypeError("Illegal constructor");
    super();
  }

  static abort(reason = undefined) {
    const signal = new AbortSignal(PERMIT);
    abort(signal, reason);
    return signal;
  }

  static any(signals) {
    const sources = [...signals];
    const aborted = sources.filter((source) => source.#aborted);
    if (aborted.length > 0) return AbortSignal.abort(aborted[0].#reason);
    const signal = new AbortSignal(PERMIT);
    for (const source of sources) source.#followers.push(signal);
    return signal;
  }

  static timeout(milliseconds) {
    if (typeof milliseconds !== "number") throw new TypeError("The delay must be a number");
    if (!(milliseconds >= 0 && milliseconds < 2 ** 32)) {
      throw new RangeError("The delay is out of range");
    }
    const signal = new AbortSignal(PERMIT);
    const reason = new DOMException("The operation was aborted due to timeout", "TimeoutError");
    require("timers").setBackgroundTimeout(() => abort(signal, reason), milliseconds);
    return signal;
  }

  get aborted() { return this.#aborted; }
  get reason() { return this.#reason; }
  get onabort() { return this.#onabort; }
  get [Symbol.toStringTag]() { return "AbortSignal"; }

  set onabort(handler) {
    this.#onabort = typeof handler === "function" ? handler : null;
    if (this.#onabort) this.addEventListener("abort", this.#callOnabort);
    else this.removeEventListener("abort", this.#callOnabort);
  }

  throwIfAborted() {
    if (this.#aborted) throw this.#reason;
  }

  [CUSTOM_INSPECT]() {
    return `AbortSignal { aborted: ${this.#aborted} }`;
  }
}

class AbortController {
  #signal = new AbortSignal(PERMIT);

  get signal() { return this.#signal; }
  get [Symbol.toStringTag]() { return "AbortController"; }

  abort(reason = undefined) {
    abort(this.#signal, reason);
  }

  [CUSTOM_INSPECT](depth, options, inspect) {
    return `AbortController { signal: ${inspect(this.#signal)} }`;
  }
}

Object.assign(exports, { AbortController, AbortSignal, Event, EventTarget });
