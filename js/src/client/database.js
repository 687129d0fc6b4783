// The handle on a database room, and on a transaction in it.
import { entriesOf } from "../checks.js";
import { SandroomError } from "../errors.js";
import { chunksOf } from "./files.js";
import { asyncDispose, ignoreNotFound } from "./handles.js";
import { decodeValue, encodeValue } from "./database_values.js";
import { camelCase, snakeCase } from "./wire.js";

const STREAMED_ROWS = 2000;
const ignore = () => {}; // a failure to tidy up must not hide the first one

function encodeParams(params) {
  if (Array.isArray(params)) return encodeValue(params);
  const named = entriesOf("params", params).map(([name, value]) => [name, encodeValue(value)]);
  return named.length ? Object.fromEntries(named) : null;
}

function decodePage({ cursor, rows, ...page }) {
  try {
    return { ...page, rows: decodeValue(rows) };
  } catch (error) {
    const message = `The database sent a malformed value: ${error.message.slice(0, 200)}`;
    throw new SandroomError("database_error", message, "Create a new database.");
  }
}

class Statements {
  #call;
  #connection;

  constructor(call, connection) {
    this.#call = call;
    this.#connection = connection;
  }

  #page(method, sql, params, { signal, ...options } = {}) {
    const statement = { sql, params: encodeParams(params), connection: this.#connection };
    return this.#call(method, { ...options, ...statement }, { signal });
  }

  async query(sql, params, options) {
    return decodePage(await this.#page("query_database", sql, params, options));
  }

  async execute(sql, params, options) {
    return decodePage(await this.#page("execute_sql", sql, params, options));
  }

  async *stream(sql, params, { signal, ...options } = {}) {
    const each = { ...options, max_rows: STREAMED_ROWS };
    let page = await this.#page("query_database", sql, params, { ...each, signal, stream: true });
    try {
      yield* decodePage(page).rows;
      while (page.cursor) {
        page = await this.#call("fetch_rows", { ...each, cursor: page.cursor }, { signal });
        yield* decodePage(page).rows;
      }
    } finally {
      if (page.cursor) await this.#call("close_cursor", { cursor: page.cursor }).catch(ignore);
    }
  }
}

export class Database extends Statements {
  #client;
  #call;

  constructor(client, { id, engine, version, enforced, warnings }) {
    const call = (method, params = {}, options = {}) =>
      client.call(method, { ...snakeCase(params), database: id }, options);
    super(call);
    this.#client = client;
    this.#call = call;
    Object.assign(this, { id, engine, version, enforced: camelCase(enforced), warnings });
  }

  async transaction(work) {
    const connection = await this.#call("begin_transaction");
    let result;
    try {
      result = await work(new Statements(this.#call, connection));
    } catch (error) {
      await this.#call("roll_back_transaction", { connection }).catch(ignore);
      throw error;
    }
    await this.#call("commit_transaction", { connection });
    return result;
  }

  async seed(contents, { signal, ...options } = {}) {
    let upload;
    try {
      for (const data of chunksOf(contents)) {
        upload = await this.#call("upload_seed", { data, upload }, { signal });
      }
      return await this.#call("seed_database", { ...options, upload }, { signal });
    } catch (error) {
      if (upload) await this.#call("drop_upload", { upload }).catch(ignore);
      throw error;
    }
  }

  async fork(options) {
    return new Database(this.#client, await this.#call("fork_database", {}, options));
  }

  async close() {
    await this.#call("close_database").catch(ignoreNotFound);
  }

  [asyncDispose]() {
    return this.close();
  }
}
