/// <reference lib="esnext.disposable" />
import type { HostFunction, Seconds, Size } from "./index.js";
import type * as wire from "./methods.js";
import type { Data, FileInfo, Methods, Paged, Snapshot } from "./methods.js";

export { callKey, type ErrorCode, FunctionError, SandroomError } from "./index.js";
export type { Data, FileInfo, Methods, Paged, Snapshot };
export type { Action, Event, FileChange, FileEvent, PendingCall, Versions } from "./methods.js";

type CamelName<Name> = Name extends `${infer Head}_${infer Tail}`
  ? `${Head}${Capitalize<CamelName<Tail>>}`
  : Name;
type Camel<Fields> = { [Name in keyof Fields as CamelName<Name>]: Fields[Name] };
/** What a handle passes on to a method: all but the parameters that it sets itself. */
type Options<M extends Method, Own extends string> = Camel<
  Omit<Params<M>, Own | "room" | "database" | "stack" | "idempotency_key" | "stream_approvals">
>;
/** `params` may be left out if none is required. */
type Arguments<M extends Method> =
  {} extends Params<M>
    ? [params?: Params<M>, options?: CallOptions]
    : [params: Params<M>, options?: CallOptions];

export type Method = keyof Methods;
export type Params<M extends Method> = Methods[M]["params"];
export type ListMethod = {
  [M in Method]: Methods[M]["result"] extends { items: unknown[] } ? M : never;
}[Method];
export type StreamName = "stdout" | "stderr";

export interface Abortable {
  /** The call rejects at once with the signal's reason, and the server cancels it. */
  signal?: AbortSignal;
}

export interface CallOptions extends Abortable {
  /** Is not awaited. If it throws, the call is cancelled and rejects with that error. */
  onOutput?: (stream: StreamName | "display", data: Uint8Array) => void;
}

export interface ConnectOptions {
  /** The runtime's own unless stated. */
  WebSocket?: new (url: string, protocols: string[]) => object;
  /** A connection that is silent for three times this long is made again. 10 unless stated. */
  heartbeat?: Seconds;
  /** After "disconnected", the next call starts a new session. */
  onStatus?: (status: "connected" | "reconnecting" | "disconnected") => void;
}

/** Resolves once the server has accepted the token. */
export function connect(
  url: string | URL,
  token: string,
  options?: ConnectOptions,
): Promise<Client>;

export interface Client extends AsyncDisposable {
  /** Any operation, with the server's own names. */
  call<M extends Method>(method: M, ...rest: Arguments<M>): Promise<Methods[M]["result"]>;
  /** Every item of a list, fetched a page at a time. */
  list<M extends ListMethod>(
    method: M,
    ...rest: Arguments<M>
  ): AsyncGenerator<Methods[M]["result"]["items"][number], void>;
  createRoom(options?: RoomOptions & Abortable): Promise<Room>;
  /** A handle on a room that is open already. It does not wake the room. */
  /** A kept room is given its secrets and host functions again, since they are never stored. */
  room(id: string, options?: Pick<RoomOptions, "secrets" | "functions">): Promise<Room>;
  createDatabase(options?: Options<"create_database", never> & Abortable): Promise<Database>;
  database(id: string): Promise<Database>;
  /** Resolves once every service is ready. The project has the server's own names. */
  createStack(project: Params<"create_stack">["project"], options?: StackOptions): Promise<Stack>;
  stack(id: string): Promise<Stack>;
  /** Searches the tenant's audit log, oldest first. `limit` keeps the newest. */
  events(
    options?: Options<"list_events", "cursor" | "page_size"> & { room?: string } & Abortable,
  ): Promise<wire.Event[]>;
  /** Lists the rooms that have closed, newest first. `limit` keeps the newest. */
  closedRooms(
    options?: Options<"list_closed_rooms", "cursor" | "page_size"> & {
      room?: string;
      limit?: number;
    } & Abortable,
  ): Promise<wire.ClosedRoom[]>;
  /** Lists the projects that have kept volumes. */
  keptVolumes(): Promise<wire.KeptVolumesInfo[]>;
  /** Removes the volumes that a project has kept. Resolves to whether it had any. */
  removeVolumes(project: string): Promise<boolean>;
  /** Cancels the calls that are under way. Rooms stay open until their lifetime ends. */
  close(): Promise<void>;
}

export interface RoomOptions extends Options<
  "create_room",
  "snapshot" | "network" | "mounts" | "functions" | "databases" | "modules"
> {
  /** For an isolate. Source, or under Node the file: URL of a file or a folder. */
  modules?: Record<string, string | { readonly href: string }>;
  snapshot?: Snapshot | string;
  network?: Camel<wire.NetworkInput>;
  mounts?: readonly Camel<wire.MountInput>[];
  /** Python's keyword arguments come as one more object. */
  functions?: Record<string, HostFunction | Camel<Omit<wire.FunctionInput, "inline">>>;
  /** By the variable that will hold each one's URL. */
  databases?: Record<string, Database | string>;
}

export interface Listeners extends Abortable {
  /** Is not awaited. If it throws, the call is cancelled and rejects with that error. */
  onStdout?: (text: string) => void;
  onStderr?: (text: string) => void;
}

export interface Approver {
  /** Answers calls that need approval: true, false, a reason to deny, or nothing to leave it. */
  onApproval?: (call: wire.PendingCall) => Verdict | Promise<Verdict>;
}
export type Verdict = boolean | string | null | undefined | void;

export type Enforced = Camel<wire.Enforced>;
/** What a command did. A failure, or a limit that it hit, is a result. */
export type Result = Required<Camel<wire.Result>> & { ok: boolean };
/** A lookup, connection or request that the network refused, and the rule that it lacked. */
export type Denial = Camel<wire.Denial>;
/** One output of a cell: printed text, a MIME bundle, or a change to what it has shown. */
export type CellEvent = Required<Camel<wire.CellEvent>>;
export type Cell = Required<Camel<Omit<wire.Cell, "background">>> & {
  ok: boolean;
  /** Printed text, displays and the result, in order. */
  events: CellEvent[];
  background: CellEvent[];
};
export type ProcessInfo = Camel<wire.ProcessInfo>;
export type Usage = Camel<wire.Usage>;
/** Text runs in bash, and an array as it is. */
export type Command = string | readonly string[];

export interface Room extends AsyncDisposable {
  readonly id: string;
  readonly enforced: Enforced;
  /** What the room was restored or forked from. It says what did not carry over. */
  readonly origin: Snapshot | null;
  /** Asks the server, without waking the room. */
  state(): Promise<wire.RoomInfo["state"]>;
  exec(command: Command, options?: Options<"exec", "command"> & Listeners & Approver): Promise<Result>;
  /** One bash that keeps its state. With the `name` of an open one, a new handle on that. */
  session(options?: Partial<Options<"open_context", "language">>): Promise<Session>;
  /** Python, or JavaScript in an isolate. Variables persist, unless `stateLost`. */
  run(
    code: string,
    options?: Approver & Options<"run_cell", "code" | "is_tagged" | "stream_displays"> &
      Listeners & { onDisplay?: (event: CellEvent) => void },
  ): Promise<Cell>;
  /** The calls to host functions that wait for approval, oldest first. */
  pending(options?: Abortable): Promise<wire.PendingCall[]>;
  /** Lets a call run: now, or in an isolate at `resume`. The ledger names the person `by`. */
  approve(callId: string, options?: { by?: string }): Promise<void>;
  deny(callId: string, reason?: string, options?: { by?: string }): Promise<void>;
  /** Goes on with an isolate's cell that stopped for approval. */
  resume(options?: Options<"resume_cell", never> & Listeners): Promise<Cell>;
  interrupt(): Promise<void>;
  /** Output past limits.output pushes out the oldest, unless there is `backpressure`. */
  spawn(command: Command, options?: Options<"spawn", "command">): Promise<Process>;
  /** What was spawned, whether it is running or has lately ended. */
  processes(): Promise<ProcessInfo[]>;
  /** A new handle on a spawned process. It reads from the oldest output that is still kept. */
  attach(processId: string): Promise<Process>;
  /** The whole file, in memory. `maxSize` is limits.disk unless stated. */
  readFile(
    path: string,
    options?: { user?: string; maxSize?: Size } & Abortable,
  ): Promise<Uint8Array>;
  /** Makes missing folders. A relative path starts at /workspace. */
  writeFile(
    path: string,
    data: Data,
    options?: { user?: string; mode?: number } & Abortable,
  ): Promise<void>;
  listFiles(
    path?: string,
    options?: { user?: string; recursive?: boolean } & Abortable,
  ): Promise<FileInfo[]>;
  stat(path: string, options?: { user?: string }): Promise<FileInfo>;
  mkdir(path: string, options?: { user?: string }): Promise<void>;
  move(source: string, destination: string, options?: { user?: string }): Promise<void>;
  remove(path: string, options?: { user?: string; recursive?: boolean }): Promise<void>;
  /** Reports every change after this call resolves. It is recursive unless stated. */
  watch(path?: string, options?: { user?: string; recursive?: boolean }): Promise<Watch>;
  /** Node only. Streams a local file or folder to `target`, by default its own name. */
  upload(
    source: string | URL,
    target?: string,
    options?: { user?: string } & Abortable,
  ): Promise<void>;
  /**
   * Node only. Streams a file, or a folder's regular files, to this machine, and gives the paths
   * that it wrote. `maxSize` is for all of them together, and is limits.disk unless stated.
   */
  download(
    source: string,
    target: string | URL,
    options?: { only?: (file: FileInfo) => boolean; user?: string; maxSize?: Size } & Abortable,
  ): Promise<string[]>;
  /** What was changed in the copy-on-write mount at `target`, or in the only one. */
  changes(target?: string): Promise<Changes>;
  /** Replaces the rules, and cuts what they no longer allow. Budgets count from the room's start. */
  setNetwork(
    network: Camel<wire.NetworkInput>,
    options?: { /** Adds to the rules instead. */ extend?: boolean },
  ): Promise<void>;
  /** Adds or rotates a secret. The placeholder stays the same. */
  setSecret(name: string, secret: wire.SecretInput): Promise<void>;
  /** From the next request on, the placeholder is sent as it is. */
  revokeSecret(name: string): Promise<void>;
  /** A preview URL for the room's port. Whoever has it can use it. */
  expose(port: number): Promise<string>;
  /** The URL of each exposed port. It does not wake the room. */
  ports(): Promise<Record<number, string>>;
  unexpose(port: number): Promise<void>;
  /** The room's audit log, oldest first. `limit` keeps the newest. It outlasts the room. */
  events(
    options?: Options<"list_events", "cursor" | "page_size"> & Abortable,
  ): Promise<wire.Event[]>;
  /** The room's outbound requests and host-function calls, and how each ended. */
  actions(
    options?: Options<"list_actions", "cursor" | "page_size"> & Abortable,
  ): Promise<wire.Action[]>;
  /** Measured from the host. It does not wake the room, and works after the room has closed. */
  usage(): Promise<Usage>;
  /** Declares the host functions for a prompt: in Python, or for an isolate in TypeScript. */
  describe(language?: "typescript" | "python"): Promise<string>;
  /** The versions of the kernel, runtime and image that the room runs on. */
  versions(): Promise<wire.Versions>;
  snapshot(options?: Options<"take_snapshot", never> & Abortable): Promise<Snapshot>;
  /** Rolls the room back, with the same id, limits, doors and exposed ports. */
  restore(
    snapshot: Snapshot | string,
    options?: Options<"restore_room", "snapshot"> & Abortable,
  ): Promise<void>;
  fork(options?: Abortable): Promise<Room>;
  /** Has the room close so long from now. */
  setLifetime(lifetime: Seconds): Promise<void>;
  /** Pauses the room's processes until its next use. With `toDisk`, it gives its memory back. */
  sleep(options?: Options<"sleep_room", never>): Promise<void>;
  /** Closing twice is harmless. It ends a kept room too, which `await using` leaves open. */
  close(): Promise<void>;
}

/** One bash, whose folder, variables, functions and jobs persist, unless `stateLost`. */
export interface Session extends AsyncDisposable {
  readonly name: string;
  /** `cwd` and `env` are for this command only. */
  exec(
    command: Command,
    options?: Options<"exec_in_shell", "command" | "context"> & Listeners,
  ): Promise<Cell>;
  /** Ends the command that is running, as its timeout would. */
  interrupt(): Promise<void>;
  /** Ends the shell and its jobs. Closing twice is harmless. */
  close(): Promise<void>;
}

/** Iterating gives each change since the watch began, until it is closed. */
export interface Watch extends AsyncIterable<wire.FileEvent>, AsyncDisposable {
  /** The next change, or null after `timeout` seconds or once the watch is closed. */
  get(options?: { timeout?: number }): Promise<wire.FileEvent | null>;
  close(): Promise<void>;
}

/** `files` and `diff` as they were when read. Later writes in the room are no part of it. */
export interface Changes extends Readonly<Omit<wire.ChangeReport, "id">> {
  /** Writes exactly these changes to the host, or none if the host changed one of the files. */
  apply(): Promise<void>;
  /** Undoes them in the room. Closing the room drops them too. */
  drop(): Promise<void>;
}

/** Iterating gives stdout and stderr as text, in the order in which they arrived. */
export interface Process extends AsyncIterable<string> {
  readonly id: string;
  readonly pid: number;
  /** Until the process ends, from where this handle left off. */
  output(options?: Abortable): AsyncGenerator<[StreamName, Uint8Array], void>;
  write(data: Data): Promise<void>;
  /** On a terminal, this types Ctrl-D. */
  closeStdin(): Promise<void>;
  resize(rows: number, columns: number): Promise<void>;
  /** SIGKILL unless stated. */
  kill(signal?: number): Promise<void>;
  wait(options?: { timeout?: number } & Abortable): Promise<Result>;
}

/** The options of a room apply to every service. */
export type StackOptions = Omit<
  RoomOptions,
  "image" | "snapshot" | "filesOnly" | "keep" | "entrypoint"
> & { timeout?: Seconds } & Abortable;
/** `room` is the id of the service's room. */
export type ServiceStatus = Camel<Omit<wire.ServiceInfo, "room">> & { room: string };

/** A compose project that is running. */
export interface Stack extends AsyncDisposable {
  readonly id: string;
  readonly name: string;
  /** Where the stack differs from what its project asked for. */
  readonly warnings: string[];
  service(name: string): Room;
  ps(): Promise<ServiceStatus[]>;
  /** What the service's command has printed. With `follow`, it goes on until the service ends. */
  logs(service: string, options?: { follow?: boolean } & Abortable): AsyncGenerator<string, void>;
  /** Kills every process in the service's room, after its grace period. The room stays open. */
  stop(service: string, options?: Options<"stop_service", "service">): Promise<ServiceStatus>;
  /** Resolves once the service is ready again. */
  restart(
    service: string,
    options?: Options<"restart_service", "service"> & Abortable,
  ): Promise<ServiceStatus>;
  /** Replaces the rules of each service that has a way out. */
  setNetwork(network: Camel<wire.NetworkInput>): Promise<void>;
  /** Stops the services and destroys their rooms. Closing twice is harmless. */
  close(options?: Options<"close_stack", never>): Promise<void>;
}

/** An integer past 2^53 is a bigint. Decimals, dates, times, intervals and UUIDs are text. */
export type Value =
  | null
  | boolean
  | number
  | bigint
  | string
  | Uint8Array
  | Value[]
  | Map<Value, Value>
  | { [key: string]: Value };
/** A Date is sent as a timestamp in UTC, and a plain object as JSON. */
export type Parameter = null | boolean | number | bigint | string | object;
export type SqlParams = readonly Parameter[] | Record<string, Parameter> | null;

export interface Rows extends Omit<wire.Page, "rows" | "cursor"> {
  rows: Value[][];
}

export interface StatementOptions extends Abortable {
  maxRows?: number;
  timeout?: Seconds;
}

export interface Statements {
  /** Stops reading at `maxRows`, 10,000 unless stated, and then says `truncated`. */
  query(sql: string, params?: SqlParams, options?: StatementOptions): Promise<Rows>;
  /** Always runs to the end, so `rowcount` counts every row. */
  execute(sql: string, params?: SqlParams, options?: StatementOptions): Promise<Rows>;
  /** Every row, a page at a time. */
  stream(
    sql: string,
    params?: SqlParams,
    options?: Omit<StatementOptions, "maxRows">,
  ): AsyncGenerator<Value[], void>;
}

export interface Database extends Statements, AsyncDisposable {
  readonly id: string;
  readonly engine: wire.DatabaseInfo["engine"];
  readonly version: string;
  readonly enforced: Enforced;
  /** What did not carry over into a fork. */
  readonly warnings: string[];
  /** On a connection of its own. It commits, or rolls back if `work` throws. */
  transaction<T>(work: (transaction: Statements) => T | Promise<T>): Promise<T>;
  /** Runs SQL, or loads CSV or Parquet into `table` and gives the number of rows. */
  seed(data: Data, options: Options<"seed_database", "upload"> & Abortable): Promise<number>;
  fork(options?: Abortable): Promise<Database>;
  close(): Promise<void>;
}
