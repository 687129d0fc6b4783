// Renews the leases of the rooms that this client made or connected to.
// sandroom/sdk/transport/leases.py does the same.

const RENEWALS_PER_LEASE = 4;
const LONGEST_TIMER = 2 ** 31 - 1; // milliseconds; a longer one would fire at once

export class Leases {
  #renew;
  #timers = new Map(); // by room

  constructor(renew) {
    this.#renew = renew;
  }

  // Called after each call that has succeeded.
  note(method, result) {
    if (["create_room", "fork_room", "connect_room"].includes(method)) this.#add(result);
    if (method === "create_stack") for (const { room } of result.services) this.#add(room);
  }

  #add({ id, lease }) {
    if (!lease || this.#timers.has(id)) return;
    const interval = Math.min((lease * 1000) / RENEWALS_PER_LEASE, LONGEST_TIMER);
    const timer = setInterval(() => this.#renew(id), interval);
    timer.unref?.();
    this.#timers.set(id, timer);
  }

  forget(room) {
    clearInterval(this.#timers.get(room));
    this.#timers.delete(room);
  }

  forgetAll() {
    for (const room of this.#timers.keys()) this.forget(room);
  }
}
