// Remembers the secrets and host functions that rooms were given, which no server stores.
// sandroom/sdk/transport/grants.py does the same.

const mapOf = (record) => new Map(Object.entries(record ?? {}));

const given = ({ secrets, functions }, revisions) => ({
  secrets: mapOf(secrets),
  functions: mapOf(functions),
  // The room's own counts, unless another caller has set the same name since. The server then
  // ignores what is here, so that it cannot undo a rotation or a revocation.
  revisions: mapOf(revisions),
});

function connected(held, params, revisions) {
  const added = given(params, params.if_revisions ?? revisions);
  const merged = given({}, revisions);
  for (const source of [held, added].filter(Boolean)) {
    const isCurrent = (name) =>
      (source.revisions.get(name) ?? 0) === (merged.revisions.get(name) ?? 0);
    for (const kind of ["secrets", "functions"]) {
      for (const [name, value] of source[kind]) if (isCurrent(name)) merged[kind].set(name, value);
    }
  }
  return merged;
}

export class Grants {
  #rooms = new Map();
  #agents = new Map();

  // Called after each call that has succeeded, with its functions as the caller gave them.
  note(method, params, result) {
    const held = this.#rooms.get(params.room);
    if (method === "create_room") {
      const added = given(params);
      if (added.secrets.size || added.functions.size) this.#rooms.set(result.id, added);
    } else if (method === "fork_room" && held) {
      const copies = Object.entries(held).map(([kind, values]) => [kind, new Map(values)]);
      this.#rooms.set(result.id, Object.fromEntries(copies));
    } else if (method === "connect_room") {
      this.#rooms.set(params.room, connected(held, params, result.revisions));
    } else if (method === "set_secret") {
      const { secrets, revisions } = held ?? this.#rooms.set(params.room, given({})).get(params.room);
      revisions.set(params.name, (revisions.get(params.name) ?? 0) + 1);
      if (params.secret) secrets.set(params.name, params.secret);
      else secrets.delete(params.name);
    } else if (method === "create_agent") {
      this.#agents.set(result.id, { api_key: params.api_key });
    } else if (method === "connect_agent") {
      this.#agents.set(params.agent, params);
    } else if (method === "run_agent" && params.repo) {
      const { agent, repo, git_token } = params;
      this.#agents.set(agent, { ...this.#agents.get(agent), repo, git_token });
    } else if (method === "close_room" || method === "close_agent") {
      this.forget(params.room ?? params.agent);
    }
  }

  forget(room) {
    this.#rooms.delete(room);
    this.#agents.delete(room);
  }

  // Yields [room, method, params] for each call that gives it all again.
  *again() {
    for (const [agent, params] of this.#agents) yield [agent, "connect_agent", { ...params, agent }];
    for (const [room, held] of this.#rooms) {
      if (!(held.secrets.size || held.functions.size)) continue;
      const [secrets, functions, if_revisions] = [held.secrets, held.functions, held.revisions].map(
        Object.fromEntries,
      );
      yield [room, "connect_room", { room, secrets, functions, if_revisions }];
    }
  }
}
