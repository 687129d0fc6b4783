// The handle on what a room changed in a copy-on-write mount.

export class Changes {
  #settle;

  // `call` calls a method on the room.
  constructor(call, { id, files, diff, skipped }) {
    this.files = files;
    this.diff = diff;
    this.skipped = skipped;
    this.#settle = (action) => call("settle_changes", { changes: id, action });
  }

  async apply() {
    await this.#settle("apply");
  }

  async drop() {
    await this.#settle("drop");
  }
}
