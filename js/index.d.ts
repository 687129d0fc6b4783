/// <reference lib="esnext.disposable" />
import type { ErrorCode } from "./methods.js";

/** Bytes, or text such as "512MiB", "10MB" or "unlimited". */
export type Size = number | string;
/** Seconds, or text such as "250ms", "5m" or "unlimited". */
export type Seconds = number | string;

/** What crosses between host and guest. */
export type Plain =
  | null
  | boolean
  | number
  | bigint
  | string
  | Uint8Array
  | Date
  | Plain[]
  | Set<Plain>
  | Map<Plain, Plain>
  | { [key: string]: Plain };

export interface Limits {
  /** What the guest may add to its initial memory. 128 MiB unless stated. */
  memory?: Size;
  /** All files together. 64 MiB unless stated. */
  disk?: Size;
  /** Each of stdout, stderr and the value, for each run. 10 MiB unless stated. */
  output?: Size;
  /** Each run. 60 unless stated. In workerd it covers only waiting, and needs `gas`. */
  timeout?: Seconds;
  /** The isolate. Unlimited unless stated. */
  lifetime?: Seconds;
  /** Each run. Unlimited unless stated, or in workerd 1,000,000,000. */
  gas?: number | "unlimited";
  /** Less than 1 is refused. */
  cpus?: number | "unlimited";
  /** Has no effect on an isolate. */
  processes?: number | "unlimited";
  /** Has no effect on an isolate. */
  idle?: Seconds;
}

/** Gets what the guest chose to send, so check it. A promise gives the guest a promise. */
export type HostFunction = (...values: any[]) => unknown;

export interface LimitedFunction {
  function: HostFunction;
  /** Over the life of the isolate. */
  maxCalls?: number;
  /** The guest gets an error after this long, 60 unless stated. The function is not stopped. */
  timeout?: Seconds;
  /** For `describe()`, as are the schemas. They check nothing. */
  description?: string;
  /** JSON Schema: an object's is of the one argument, and an array's is of them all, in order. */
  inputSchema?: object;
  outputSchema?: object;
  /** A call does not run until `resume` approves it. The guest always gets a promise. */
  approval?: boolean;
  /** A call whose outcome is unknown runs again when the guest retries it. */
  idempotent?: boolean;
}

/** In a host function, before its first `await`: the call's key, to use as an idempotency key. */
export function callKey(): string;

/** A call to a host function that waits for approval. */
export interface PendingCall {
  id: string;
  name: string;
  /** JSON data: a lone object as it is, and otherwise by position. The call runs on its own copy. */
  arguments: Record<string, unknown>;
  /** Seconds since 1970. */
  created: number;
  /** Empty for an Isolate. */
  room: string;
}

export interface ResumeOptions extends Pick<RunOptions, "timeout" | "onStdout" | "onStderr"> {
  approve?: readonly string[];
  /** Ids, or the reason for each. */
  deny?: readonly string[] | Record<string, string>;
}

export interface IsolateOptions {
  limits?: Limits;
  /** "posts.read" becomes `host.posts.read`. */
  functions?: Record<string, HostFunction | LimitedFunction>;
  /** All that can be imported. Source, or under Node the file: URL of a file, folder or package. */
  modules?: Record<string, string | { readonly href: string }>;
  env?: Record<string, string>;
  /** Makes randomness, and the order in which host functions settle, repeatable. */
  seed?: number | bigint | string | null;
  /**
   * "real", or where a virtual clock starts: seconds since 1970, or a time with a zone. With neither
   * this nor `seed`, each cell starts at the real time.
   */
  clock?: number | string | Date | null;
}

export interface RestoreOptions extends IsolateOptions {
  /** Runs a guest that the snapshot carries, though it was never released. No limit binds it. */
  trustGuest?: boolean;
  /** The isolate.wasm of other versions, each a WebAssembly.Module, for their snapshots. */
  guests?: readonly object[];
}

export interface RunOptions {
  language?: "javascript" | "js" | "typescript" | "ts";
  /** Plain data. Each entry becomes a variable, which stays. */
  inputs?: Record<string, unknown>;
  timeout?: Seconds;
  /** Is not awaited. If it throws, the cell stops and `run` rejects with that error. */
  onStdout?: (text: string) => void;
  onStderr?: (text: string) => void;
}

export interface CellError {
  name: string;
  message: string;
  traceback: string;
}

/** What a piece of code did. An error in it, or a limit that it hit, is a result. */
export interface Cell {
  ok: boolean;
  exitCode: number;
  stdout: string;
  stderr: string;
  stdoutBytes: Uint8Array;
  stderrBytes: Uint8Array;
  truncated: boolean;
  stoppedBy: "timeout" | "memory" | "gas" | "approval" | null;
  seconds: number;
  /** Empty, since this isolate has no network. A room's cell lists what its network refused. */
  denials: never[];
  /** The last expression if it is plain data, or else null. */
  value: Plain;
  /** Why `value` is null, though there was a last expression. */
  valueOmitted: string | null;
  /** The last expression as a console shows it. */
  text: string | null;
  /** Empty for an isolate. */
  outputs: Record<string, unknown>[];
  error: CellError | null;
  /** Whether the variables are gone. Files stay. */
  stateLost: boolean;
  gasUsed: number;
  /** If it was stopped by "approval". */
  pending: PendingCall[];
}

export interface FileInfo {
  /** Relative to the folder that was listed. */
  name: string;
  path: string;
  type: "file" | "directory";
  size: number;
  mode: number;
  /** Seconds since 1970, by the isolate's clock. */
  modified: number;
  uid: number;
  gid: number;
  target: null;
}

/** JavaScript with no doors but those given here. Runs take turns, on the caller's thread. */
export class Isolate {
  private constructor();
  static create(options?: IsolateOptions): Promise<Isolate>;
  /** A snapshot holds no grants or limits: give them again. */
  static restore(
    snapshot: ArrayBuffer | ArrayBufferView,
    options?: RestoreOptions,
  ): Promise<Isolate>;
  /** Runs a cell, with its promises and timers. Variables persist, unless `stateLost`. */
  run(code: string, options?: RunOptions): Promise<Cell>;
  /** TypeScript declarations of the host functions, for a prompt. */
  describe(): string;
  /** The calls for which a cell has stopped, here or before the snapshot. */
  pending(): Promise<PendingCall[]>;
  /** Answers pending calls, and goes on with their cell. Those that are left out stay pending. */
  resume(options?: ResumeOptions): Promise<Cell>;
  /** Stops the running cell as it next waits or calls the host, or drops one that needs approval. */
  interrupt(): void;
  /** Variables, closures, pending promises and files. It carries the guest, except in workerd. */
  snapshot(options?: { withGuest?: boolean }): Promise<Uint8Array>;
  /** An independent copy, with the same options but for these. */
  fork(changes?: IsolateOptions): Promise<Isolate>;
  readFile(path: string): Promise<Uint8Array>;
  /** Makes missing folders. A relative path starts at /workspace. */
  writeFile(path: string, data: string | ArrayBuffer | ArrayBufferView): Promise<void>;
  listFiles(path?: string, options?: { recursive?: boolean }): Promise<FileInfo[]>;
  /** Stops a running cell, and leaves the memory to the collector. Closing twice is harmless. */
  close(): Promise<void>;
  [Symbol.asyncDispose](): Promise<void>;
}

export type { ErrorCode };

/** What Sandroom could not do. `code` is stable; `hint` says what to change. */
export class SandroomError extends Error {
  constructor(code: ErrorCode, message: string, hint: string);
  code: ErrorCode;
  hint: string;
  /** Of an isolate's file call, such as "ENOENT". */
  errno?: string;
  path?: string;
  /** From a busy server: the seconds after which the same call may work. */
  retryAfter?: number;
  /** Of a statement that failed: PostgreSQL's code, whatever the engine. */
  sqlstate?: string;
  stoppedBy?: Cell["stoppedBy"];
}

/** Throw this in a host function to show the guest its message. Others show only their type. */
export class FunctionError extends SandroomError {
  constructor(message: string, hint?: string);
}
