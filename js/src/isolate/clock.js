// The time as an isolate sees it. sandroom/walls/isolate/clock.py does the same.
const STEP = 10; // microseconds added by each reading, so that a loop that watches the clock ends
const LARGEST_LEAD = 1_000_000; // microseconds; any more means that the host's clock was set back

// Where the guest's own clock starts, in milliseconds since 1970. With null it asks the host.
export function virtualStart({ clock, seed }) {
  if (clock === null) return seed === null ? null : 0;
  return clock === "real" ? null : clock;
}

// The default clock. It is right when a cell starts, but cannot time the cell's computing.
// It is kept by the host, so that it also serves the guests that older snapshots carry.
export class CoarseClock {
  #microseconds = 0;

  // Sets the clock to the real time, unless the last cell left it a little ahead of that.
  startCell() {
    const real = Date.now() * 1000;
    const lead = this.#microseconds - real;
    if (lead < 0 || lead > LARGEST_LEAD) this.#microseconds = real;
  }

  advance(milliseconds) {
    this.#microseconds += Math.max(milliseconds, 0) * 1000;
  }

  // Milliseconds since 1970.
  read() {
    return (this.#microseconds += STEP) / 1000;
  }
}
