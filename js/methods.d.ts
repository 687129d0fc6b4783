// scripts/client-types writes this from the operation table. Do not edit it.
import type { HostFunction } from "./index.js";

/** Text is sent as UTF-8. */
export type Data = string | ArrayBuffer | ArrayBufferView;

export interface Paged<Item> {
  items: Item[];
  /** The `cursor` of the next page. */
  next: string | null;
}

export type ErrorCode =
  | "busy"
  | "conflict"
  | "connection_lost"
  | "database_error"
  | "disk_full"
  | "error"
  | "file_error"
  | "file_exists"
  | "file_not_found"
  | "forbidden"
  | "function_failed"
  | "image_unusable"
  | "internal"
  | "invalid_request"
  | "is_a_directory"
  | "limit_unenforceable"
  | "method_not_allowed"
  | "not_a_directory"
  | "not_found"
  | "package_failed"
  | "permission_denied"
  | "rate_limited"
  | "repository_unusable"
  | "room_closed"
  | "room_lost"
  | "service_failed"
  | "snapshot_unusable"
  | "spawn_failed"
  | "store_failed"
  | "too_large"
  | "too_many_rooms"
  | "unauthorized"
  | "unavailable"
  | "unsupported"
  | "wait_timeout"
  | "wall_unavailable";

export interface Methods {
  /**
   * Start a room.
   */
  create_room: {
    params: {
      wall?: string | null;
      image?: string | null;
      snapshot?: string | null;
      files_only?: boolean;
      limits?: LimitsInput;
      storage?: ("disk" | "memory") | null;
      keep?: boolean;
      lease?: number | string | null;
      sudo?: boolean | "sudoers";
      entrypoint?: boolean;
      packages?: readonly string[];
      preload?: readonly string[];
      env?: {
        [k: string]: string;
      };
      mounts?: readonly MountInput[];
      network?: NetworkInput | null;
      secrets?: {
        [k: string]: SecretInput;
      };
      functions?: {
        [k: string]: FunctionInput;
      };
      databases?: {
        [k: string]: string;
      };
      modules?: {
        [k: string]: string;
      };
      seed?: number | string | null;
      clock?: number | string | null;
      labels?: {
        [k: string]: string;
      };
      idempotency_key?: string;
    };
    result: RoomInfo;
  };
  /**
   * Start a room, write `files`, run either `code` or a `command`, and destroy the room.
   */
  run_once: {
    params: {
      wall?: string | null;
      image?: string | null;
      snapshot?: string | null;
      files_only?: boolean;
      limits?: LimitsInput;
      storage?: ("disk" | "memory") | null;
      keep?: boolean;
      lease?: number | string | null;
      sudo?: boolean | "sudoers";
      entrypoint?: boolean;
      packages?: readonly string[];
      preload?: readonly string[];
      env?: {
        [k: string]: string;
      };
      mounts?: readonly MountInput[];
      network?: NetworkInput | null;
      secrets?: {
        [k: string]: SecretInput;
      };
      functions?: {
        [k: string]: FunctionInput;
      };
      databases?: {
        [k: string]: string;
      };
      modules?: {
        [k: string]: string;
      };
      seed?: number | string | null;
      clock?: number | string | null;
      labels?: {
        [k: string]: string;
      };
      code?: string | null;
      language?: string | null;
      command?: string | readonly string[] | null;
      stdin?: Data;
      files?: {
        [k: string]: Data;
      };
      timeout?: number | string | null;
      inputs?: {
        [k: string]: unknown;
      } | null;
      is_tagged?: boolean;
      idempotency_key?: string;
    };
    result: Cell;
  };
  /**
   * List open rooms, oldest first.
   */
  list_rooms: {
    params: {
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<RoomInfo>;
  };
  /**
   * Make the room close when this much time has passed, counted from now.
   */
  set_lifetime: {
    params: {
      room: string;
      lifetime: number | string;
    };
    result: RoomInfo;
  };
  /**
   * Renew a room's lease, without waking it. The SDKs do this by themselves.
   */
  renew_lease: {
    params: {
      room: string;
    };
    result: null;
  };
  /**
   * Describe a room, without waking it.
   */
  get_room: {
    params: {
      room: string;
    };
    result: RoomInfo;
  };
  /**
   * Take a kept room over without waking it, and give a room its secrets and functions again.
   */
  connect_room: {
    params: {
      room: string;
      secrets?: {
        [k: string]: SecretInput;
      };
      functions?: {
        [k: string]: FunctionInput;
      };
      if_revisions?: {
        [k: string]: number;
      } | null;
      idempotency_key?: string;
    };
    result: RoomInfo;
  };
  /**
   * Pause the room's processes until its next use.
   */
  sleep_room: {
    params: {
      room: string;
      after?: number | string | null;
      to_disk?: boolean;
      files_only?: boolean;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Add or change labels, or remove those that are None. The others stay.
   */
  set_labels: {
    params: {
      room: string;
      labels?: {
        [k: string]: string | null;
      };
      idempotency_key?: string;
    };
    result: RoomInfo;
  };
  /**
   * Say what a room has used, without waking it. This still works after it has closed.
   */
  get_usage: {
    params: {
      room: string;
    };
    result: Usage;
  };
  /**
   * List what a room has used over time, without waking it. Older samples cover more time.
   */
  list_samples: {
    params: {
      room: string;
    };
    result: UsageSample[];
  };
  /**
   * Say which kernel, runtime and image a room runs on.
   */
  get_versions: {
    params: {
      room: string;
    };
    result: Versions;
  };
  /**
   * Start a room with this one's limits and doors, and what a snapshot of it would capture.
   */
  fork_room: {
    params: {
      room: string;
      idempotency_key?: string;
    };
    result: RoomInfo;
  };
  /**
   * Destroy a room with its processes and files.
   */
  close_room: {
    params: {
      room: string;
    };
    result: null;
  };
  /**
   * Run a command, and wait for it to exit.
   */
  exec: {
    params: {
      room: string;
      command: string | readonly string[];
      cwd?: string | null;
      env?: {
        [k: string]: string;
      } | null;
      user?: string | null;
      timeout?: number | string | null;
      stdin?: Data;
      stream_approvals?: boolean;
      idempotency_key?: string;
    };
    result: Result;
  };
  /**
   * Run code in the room's interpreter, which keeps its variables.
   */
  run_cell: {
    params: {
      room: string;
      code: string;
      language?: string | null;
      timeout?: number | string | null;
      context?: string | null;
      env?: {
        [k: string]: string;
      } | null;
      stream_approvals?: boolean;
      stream_displays?: boolean;
      inputs?: {
        [k: string]: unknown;
      } | null;
      is_tagged?: boolean;
      idempotency_key?: string;
    };
    result: Cell;
  };
  /**
   * Interrupt the cell that is running, if any.
   */
  interrupt_cell: {
    params: {
      room: string;
      context?: string | null;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Start a command and leave it running.
   */
  spawn: {
    params: {
      room: string;
      command: string | readonly string[];
      cwd?: string | null;
      env?: {
        [k: string]: string;
      } | null;
      user?: string | null;
      timeout?: number | string | null;
      pty?: boolean;
      rows?: number;
      columns?: number;
      backpressure?: boolean;
      idempotency_key?: string;
    };
    result: ProcessInfo;
  };
  /**
   * List spawned processes, running and recently ended.
   */
  list_processes: {
    params: {
      room: string;
      detailed?: boolean;
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<ProcessInfo>;
  };
  /**
   * Wait for output past an offset, or for the process to end.
   */
  read_output: {
    params: {
      room: string;
      process: string;
      offset?: number;
      peek?: boolean;
    };
    result: Output;
  };
  /**
   * Write to a process's stdin, and optionally end it.
   */
  write_input: {
    params: {
      room: string;
      process: string;
      data?: Data;
      end?: boolean;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Change the size of a process's terminal.
   */
  resize: {
    params: {
      room: string;
      process: string;
      rows: number;
      columns: number;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Signal a process's group. SIGKILL reaches everything that it started.
   */
  signal: {
    params: {
      room: string;
      process: string;
      signal?: number;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Wait for a process to end.
   */
  wait: {
    params: {
      room: string;
      process: string;
      timeout?: number | null;
    };
    result: Result;
  };
  /**
   * Read part of a file, or the next part of a transfer.
   */
  read_file: {
    params: {
      room: string;
      path: string;
      user?: string | null;
      transfer?: string | null;
      part?: number;
      offset?: number;
      length?: number;
      limit?: number;
    };
    result: Uint8Array;
  };
  /**
   * Write or append to a file, whole or not at all, making its folders.
   */
  write_file: {
    params: {
      room: string;
      path: string;
      user?: string | null;
      transfer?: string | null;
      part?: number;
      data: Data;
      append?: boolean;
      mode?: number | null;
      keep_mode?: boolean;
      more?: boolean;
      attribute_prefix?: string | null;
      attributes?: string;
    };
    result: null;
  };
  /**
   * List a folder, sorted by name.
   */
  list_files: {
    params: {
      room: string;
      path: string;
      user?: string | null;
      recursive?: boolean;
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<FileInfo>;
  };
  /**
   * Describe a path, without following a final symlink.
   */
  stat: {
    params: {
      room: string;
      path: string;
      user?: string | null;
    };
    result: FileInfo;
  };
  /**
   * Describe paths with owners' names and extended attributes, leaving out any that fail.
   */
  describe_files: {
    params: {
      room: string;
      paths: readonly string[];
      user?: string | null;
      attribute_prefix?: string;
      idempotency_key?: string;
    };
    result: FileDetails[];
  };
  /**
   * Make a folder and its parents.
   */
  make_folder: {
    params: {
      room: string;
      path: string;
      user?: string | null;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Make a symlink.
   */
  make_link: {
    params: {
      room: string;
      path: string;
      user?: string | null;
      target: string;
      replace?: boolean;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Rename a file or folder.
   */
  move: {
    params: {
      room: string;
      path: string;
      user?: string | null;
      destination: string;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Remove a file or folder.
   */
  remove: {
    params: {
      room: string;
      path: string;
      user?: string | null;
      recursive?: boolean;
    };
    result: null;
  };
  /**
   * Begin watching a folder, and give the watch's id.
   */
  start_watch: {
    params: {
      room: string;
      path: string;
      user?: string | null;
      recursive?: boolean;
      detailed?: boolean;
      idempotency_key?: string;
    };
    result: string;
  };
  /**
   * Wait for changes. The list is empty after a timeout, or once the watch is stopped.
   */
  read_watch: {
    params: {
      room: string;
      watch: string;
      timeout?: number | null;
    };
    result: FileEvent[];
  };
  /**
   * End a watch.
   */
  stop_watch: {
    params: {
      room: string;
      watch: string;
    };
    result: null;
  };
  /**
   * Replace the room's network rules, and cut connections that they no longer allow.
   */
  set_network: {
    params: {
      room: string;
      network: NetworkInput;
      extend?: boolean;
    };
    result: null;
  };
  /**
   * Add or rotate a secret, or revoke it with None.
   */
  set_secret: {
    params: {
      room: string;
      name: string;
      secret: SecretInput | null;
    };
    result: null;
  };
  /**
   * Give a URL on the host's loopback that reaches a port of the room.
   */
  expose: {
    params: {
      room: string;
      port: number;
    };
    result: string;
  };
  /**
   * List the exposed ports with their URLs, without waking the room.
   */
  list_ports: {
    params: {
      room: string;
    };
    result: ExposedPort[];
  };
  /**
   * Shut an exposed port and its connections.
   */
  unexpose: {
    params: {
      room: string;
      port: number;
    };
    result: null;
  };
  /**
   * Capture what the room changed in a copy-on-write mount.
   */
  read_changes: {
    params: {
      room: string;
      target?: string | null;
      idempotency_key?: string;
    };
    result: ChangeReport;
  };
  /**
   * Apply captured changes to the host, or drop them from the room.
   */
  settle_changes: {
    params: {
      room: string;
      changes: string;
      action: "apply" | "drop";
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Save a room's state.
   */
  take_snapshot: {
    params: {
      room: string;
      files_only?: boolean;
      expires_in?: number | string | null;
      name?: string | null;
      idempotency_key?: string;
    };
    result: Snapshot;
  };
  /**
   * Roll a room back to a snapshot. It keeps its id, limits, doors and exposed ports.
   */
  restore_room: {
    params: {
      room: string;
      snapshot: string;
      files_only?: boolean;
      drop_changes?: boolean;
      idempotency_key?: string;
    };
    result: RoomInfo;
  };
  /**
   * List snapshots, oldest first.
   */
  list_snapshots: {
    params: {
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<Snapshot>;
  };
  /**
   * Remove a snapshot. Rooms that started from it keep running.
   */
  remove_snapshot: {
    params: {
      snapshot: string;
    };
    result: null;
  };
  /**
   * Export a snapshot: read the next part of it, as one file that can be imported.
   */
  read_snapshot: {
    params: {
      snapshot: string;
      offset?: number;
      length?: number;
    };
    result: Uint8Array;
  };
  /**
   * Store an exported snapshot that has been uploaded, under a new id.
   */
  import_snapshot: {
    params: {
      upload: string;
      expires_in?: number | string | null;
      idempotency_key?: string;
    };
    result: Snapshot;
  };
  /**
   * Report what the tenant's rooms have used, for each wall and period.
   */
  list_usage: {
    params: {
      since?: number;
      until?: number;
      by?: "day" | "hour" | "minute" | "total";
      origin?: number;
      all_tenants?: boolean;
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<UsageRow>;
  };
  /**
   * Report what the tenant stores now, by kind, and its quota.
   */
  list_storage: {
    params: {
      all_tenants?: boolean;
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<StorageUsage>;
  };
  /**
   * Search the audit log, oldest first. `limit` keeps the newest.
   */
  list_events: {
    params: {
      since?: number;
      until?: number;
      room?: string | null;
      room_name?: string | null;
      type?: string | null;
      text?: string;
      limit?: number | null;
      newest_first?: boolean;
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<Event>;
  };
  /**
   * List the rooms that have closed or were lost, newest first, while the audit log has them.
   */
  list_closed_rooms: {
    params: {
      since?: number;
      until?: number;
      room?: string | null;
      text?: string;
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<ClosedRoom>;
  };
  /**
   * Read the ledger of outbound requests and host-function calls.
   */
  list_actions: {
    params: {
      since?: number;
      until?: number;
      room?: string | null;
      outcome?: ("completed" | "pending" | "refused" | "unknown") | null;
      reconciled?: boolean | null;
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<Action>;
  };
  /**
   * Record that an action's unknown outcome has been looked into.
   */
  reconcile: {
    params: {
      action: string;
      note?: string;
      idempotency_key?: string;
    };
    result: Action;
  };
  /**
   * Start a room with claude-code, codex or opencode. An install's progress is on stderr.
   */
  create_agent: {
    params: {
      name: string;
      api_key?: string;
      base_url?: string | null;
      model?: string | null;
      permission_mode?: string | null;
      image?: string | null;
      limits?: LimitsInput;
      wall?: string | null;
      env?: {
        [k: string]: string;
      } | null;
      network?: NetworkInput | null;
      idempotency_key?: string;
    };
    result: AgentInfo;
  };
  /**
   * Check that a room can read the repository at this URL, without installing an agent.
   */
  check_repository: {
    params: {
      repo: string;
      git_token?: string | null;
      wall?: string | null;
      network?: NetworkInput | null;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * List open agents, oldest first.
   */
  list_agents: {
    params: {
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<AgentInfo>;
  };
  /**
   * Describe an agent, without waking it.
   */
  get_agent: {
    params: {
      agent: string;
    };
    result: AgentInfo;
  };
  /**
   * After a restart, give an agent its key again, and the token for its present repository.
   */
  connect_agent: {
    params: {
      agent: string;
      api_key?: string | null;
      repo?: string | null;
      git_token?: string | null;
      idempotency_key?: string;
    };
    result: AgentInfo;
  };
  /**
   * Destroy an agent's room, with its files and conversations.
   */
  close_agent: {
    params: {
      agent: string;
    };
    result: null;
  };
  /**
   * Give the agent a task, perhaps on a repository. Events are sent as JSON lines on stdout.
   */
  run_agent: {
    params: {
      agent: string;
      prompt: string;
      repo?: string | null;
      ref?: string | null;
      git_token?: string | null;
      archive?: string | null;
      resume?: boolean | string;
      timeout?: number | string | null;
      idempotency_key?: string;
    };
    result: AgentResult;
  };
  /**
   * Run a command in an agent's room, to its end.
   */
  exec_in_agent: {
    params: {
      agent: string;
      command: string | readonly string[];
      stdin?: Data;
      cwd?: string | null;
      env?: {
        [k: string]: string;
      } | null;
      user?: string | null;
      timeout?: number | string | null;
      idempotency_key?: string;
    };
    result: Result;
  };
  /**
   * Read part of a file in an agent's room. Less than `length` means that the file ended.
   */
  read_agent_file: {
    params: {
      agent: string;
      path: string;
      user?: string | null;
      offset?: number;
      length?: number;
      limit?: number;
      transfer?: string | null;
      part?: number;
    };
    result: Uint8Array;
  };
  /**
   * Write or append to a file in an agent's room, making its folders.
   */
  write_agent_file: {
    params: {
      agent: string;
      path: string;
      data: Data;
      user?: string | null;
      append?: boolean;
      mode?: number | null;
      transfer?: string | null;
      part?: number;
      more?: boolean;
    };
    result: null;
  };
  /**
   * Cancel a read or a write that is under way in an agent's room.
   */
  cancel_agent_transfer: {
    params: {
      agent: string;
      transfer: string;
    };
    result: null;
  };
  /**
   * Apply steps to an image, each in a room unless it is cached, and perhaps name the result.
   */
  build_image: {
    params: {
      base?: string;
      steps?: readonly (
        | ConfigureInput
        | WorkdirInput
        | RunInput
        | CopyInput
        | CopyFromInput
        | PipInput
        | NpmInput
        | CondaInput
        | AptInput
      )[];
      name?: string | null;
      rebuild?: boolean;
      limits?: LimitsInput;
      wall?: string | null;
      caches?: {
        [k: string]: string;
      };
      idempotency_key?: string;
    };
    result: Built;
  };
  /**
   * Get an image from an OCI registry, unless that reference was pulled before.
   */
  pull_image: {
    params: {
      reference: string;
      login?: LoginInput | null;
      refresh?: boolean;
      fallback?: boolean;
      idempotency_key?: string;
    };
    result: ImageInfo;
  };
  /**
   * Make an image of uploaded OCI layers, lowest first.
   */
  import_image: {
    params: {
      layers: readonly LayerInput[];
      config?: ImageConfigInput;
      idempotency_key?: string;
    };
    result: Built;
  };
  /**
   * Describe an image, by name or id.
   */
  get_image: {
    params: {
      image: string;
    };
    result: ImageInfo;
  };
  /**
   * List the images that have a name.
   */
  list_images: {
    params: {
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<ImageInfo>;
  };
  /**
   * Remove a name, or every name of an id. Rooms and snapshots made from the image go on.
   */
  remove_image: {
    params: {
      image: string;
    };
    result: null;
  };
  /**
   * Remove cached steps and pulls, images with no name, and package layers that no room uses.
   */
  prune_images: {
    params: {
      idempotency_key?: string;
    };
    result: Pruned;
  };
  /**
   * Add a chunk to the upload with this SHA-256. With no data, ask how far it has come.
   */
  write_upload: {
    params: {
      upload: string;
      size: number;
      offset?: number;
      data?: Data;
    };
    result: UploadState;
  };
  /**
   * Remove an upload, whole or not. One that does not exist is no error.
   */
  remove_upload: {
    params: {
      upload: string;
    };
    result: null;
  };
  /**
   * Add a context, which is a separate interpreter and shell, unless one has that name.
   */
  open_context: {
    params: {
      room: string;
      name: string;
      language?: "bash" | "javascript" | "python" | "r" | "typescript";
      cwd?: string;
      user?: string | null;
      env?: {
        [k: string]: string;
      } | null;
    };
    result: ContextInfo;
  };
  /**
   * Run a command in a bash that keeps its folder, variables, functions and jobs.
   */
  exec_in_shell: {
    params: {
      room: string;
      command: string | readonly string[];
      context?: string | null;
      stdin?: Data;
      cwd?: string | null;
      env?: {
        [k: string]: string;
      } | null;
      timeout?: number | string | null;
      idempotency_key?: string;
    };
    result: Cell;
  };
  /**
   * List the room's contexts, oldest first.
   */
  list_contexts: {
    params: {
      room: string;
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<ContextInfo>;
  };
  /**
   * End a context's interpreter and shell, so that its next cell has no variables.
   */
  restart_context: {
    params: {
      room: string;
      name: string;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * End a context's interpreter and its shell with its jobs, and forget the context.
   */
  close_context: {
    params: {
      room: string;
      name: string;
    };
    result: null;
  };
  /**
   * Declare the room's host functions, for a model's prompt.
   */
  describe_functions: {
    params: {
      room: string;
      language?: string | null;
    };
    result: string;
  };
  /**
   * Start an empty database in a room of its own: postgres, sqlite or duckdb.
   */
  create_database: {
    params: {
      engine?: string;
      limits?: LimitsInput;
      storage?: ("disk" | "memory") | null;
      wall?: string | null;
      idempotency_key?: string;
    };
    result: DatabaseInfo;
  };
  /**
   * List open databases, oldest first.
   */
  list_databases: {
    params: {
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<DatabaseInfo>;
  };
  /**
   * Describe a database, without waking it.
   */
  get_database: {
    params: {
      database: string;
    };
    result: DatabaseInfo;
  };
  /**
   * Start a database with this one's limits and all that has been committed to it.
   */
  fork_database: {
    params: {
      database: string;
      idempotency_key?: string;
    };
    result: DatabaseInfo;
  };
  /**
   * Destroy a database with its data.
   */
  close_database: {
    params: {
      database: string;
    };
    result: null;
  };
  /**
   * Open PostgreSQL on the host's loopback, and give its URL, which holds the password.
   */
  expose_database: {
    params: {
      database: string;
    };
    result: string;
  };
  /**
   * Run SQL, and stop reading at `max_rows`. With `stream`, a cursor leads to the rest.
   */
  query_database: {
    params: {
      database: string;
      sql: string;
      params?:
        | readonly unknown[]
        | {
            [k: string]: unknown;
          }
        | null;
      connection?: string | null;
      max_rows?: number;
      timeout?: number | string | null;
      stream?: boolean;
      idempotency_key?: string;
    };
    result: Page;
  };
  /**
   * Run SQL to its end. Rows past `max_rows` are counted and dropped.
   */
  execute_sql: {
    params: {
      database: string;
      sql: string;
      params?:
        | readonly unknown[]
        | {
            [k: string]: unknown;
          }
        | null;
      connection?: string | null;
      max_rows?: number;
      timeout?: number | string | null;
      idempotency_key?: string;
    };
    result: Page;
  };
  /**
   * Stop the statement that is running on one connection, or on every one.
   */
  cancel_sql: {
    params: {
      database: string;
      connection?: string | null;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Read the next rows of a stream. The last page has no cursor.
   */
  fetch_rows: {
    params: {
      database: string;
      cursor: string;
      max_rows?: number;
      timeout?: number | string | null;
      idempotency_key?: string;
    };
    result: Page;
  };
  /**
   * Drop the rest of a stream.
   */
  close_cursor: {
    params: {
      database: string;
      cursor: string;
    };
    result: null;
  };
  /**
   * Open a connection with settings and temporary tables of its own, and give its id.
   */
  open_connection: {
    params: {
      database: string;
      idempotency_key?: string;
    };
    result: string;
  };
  /**
   * Close a connection, which stops its statement and rolls its transaction back.
   */
  close_connection: {
    params: {
      database: string;
      connection: string;
    };
    result: null;
  };
  /**
   * Begin a transaction, and give the id of its connection: by default a new one, just for it.
   */
  begin_transaction: {
    params: {
      database: string;
      connection?: string | null;
      idempotency_key?: string;
    };
    result: string;
  };
  /**
   * Commit. It is an error if the engine rolled the transaction back instead.
   */
  commit_transaction: {
    params: {
      database: string;
      connection: string;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Roll back, after stopping the statement that is running.
   */
  roll_back_transaction: {
    params: {
      database: string;
      connection: string;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Send the start of a file to load, or add to `upload`. Gives the upload's id.
   */
  upload_seed: {
    params: {
      database: string;
      data: Data;
      upload?: string | null;
      idempotency_key?: string;
    };
    result: string;
  };
  /**
   * Remove an upload without loading it.
   */
  drop_upload: {
    params: {
      database: string;
      upload: string;
    };
    result: null;
  };
  /**
   * Load an upload and remove it. Gives the number of rows from CSV or Parquet.
   */
  seed_database: {
    params: {
      database: string;
      upload: string;
      format: "csv" | "parquet" | "sql";
      table?: string | null;
      timeout?: number | string | null;
      encoding?: string | null;
      delimiter?: string | null;
      skip?: number | null;
      skip_footer?: number | null;
      header?: boolean | null;
      columns?: readonly string[] | null;
      fill?: boolean | null;
      trim?: boolean | null;
      decimal?: ("," | ".") | null;
      date_order?: ("dmy" | "mdy" | "ymd") | null;
      null?: readonly string[] | null;
      types?: {
        [k: string]: "boolean" | "date" | "integer" | "number" | "text" | "timestamp";
      } | null;
      idempotency_key?: string;
    };
    result: number;
  };
  /**
   * Give up a read or a write that is under way. One that has ended is no error.
   */
  cancel_transfer: {
    params: {
      room: string;
      transfer: string;
    };
    result: null;
  };
  /**
   * Write small files, folders and symlinks in order, each whole, up to the first that fails.
   */
  write_files: {
    params: {
      room: string;
      entries: readonly BatchEntryInput[];
      data?: Data;
      user?: string | null;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Read small files. Any that fails or does not fit is left out: `read_file` says why.
   */
  read_files: {
    params: {
      room: string;
      paths: readonly string[];
      limit?: number;
      user?: string | null;
      idempotency_key?: string;
    };
    result: FileContents;
  };
  /**
   * Start a compose project, and wait until its services are ready. A failure leaves nothing.
   */
  create_stack: {
    params: {
      wall?: string | null;
      image?: string | null;
      snapshot?: string | null;
      files_only?: boolean;
      limits?: LimitsInput;
      storage?: ("disk" | "memory") | null;
      keep?: boolean;
      lease?: number | string | null;
      sudo?: boolean | "sudoers";
      entrypoint?: boolean;
      packages?: readonly string[];
      preload?: readonly string[];
      env?: {
        [k: string]: string;
      };
      mounts?: readonly MountInput[];
      network?: NetworkInput | null;
      secrets?: {
        [k: string]: SecretInput;
      };
      functions?: {
        [k: string]: FunctionInput;
      };
      databases?: {
        [k: string]: string;
      };
      modules?: {
        [k: string]: string;
      };
      seed?: number | string | null;
      clock?: number | string | null;
      labels?: {
        [k: string]: string;
      };
      project: ProjectInput;
      volumes?: VolumeOptionsInput;
      timeout?: number | string | null;
      idempotency_key?: string;
    };
    result: StackInfo;
  };
  /**
   * List open stacks, oldest first.
   */
  list_stacks: {
    params: {
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<StackInfo>;
  };
  /**
   * Describe a stack, with the state and health of each service.
   */
  get_stack: {
    params: {
      stack: string;
    };
    result: StackInfo;
  };
  /**
   * Read what a service's command has printed past an offset, over all of its runs.
   */
  read_service_logs: {
    params: {
      stack: string;
      service: string;
      offset?: number;
      wait?: boolean;
    };
    result: Output;
  };
  /**
   * Send a service its stop signal, wait for it, and then kill every process in its room.
   */
  stop_service: {
    params: {
      stack: string;
      service: string;
      grace_period?: number | null;
      idempotency_key?: string;
    };
    result: ServiceInfo;
  };
  /**
   * Stop a service if it is running, start its command again, and wait until it is ready.
   */
  restart_service: {
    params: {
      stack: string;
      service: string;
      grace_period?: number | null;
      idempotency_key?: string;
    };
    result: ServiceInfo;
  };
  /**
   * Replace the network rules of each service that is not confined to internal networks.
   */
  set_stack_network: {
    params: {
      stack: string;
      network: NetworkInput;
    };
    result: null;
  };
  /**
   * List the projects that have kept volumes, by name.
   */
  list_volumes: {
    params: {
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<KeptVolumesInfo>;
  };
  /**
   * Remove the named volumes that a project has kept, and say whether it had any.
   */
  remove_volumes: {
    params: {
      project: string;
      folder?: string;
    };
    result: boolean;
  };
  /**
   * Stop each service before those that it depends on, and destroy the rooms.
   */
  close_stack: {
    params: {
      stack: string;
      grace_period?: number | null;
    };
    result: string[];
  };
  /**
   * List the calls that wait for approval, oldest first: one room's, or the tenant's.
   */
  list_approvals: {
    params: {
      room?: string | null;
      cursor?: string | null;
      page_size?: number;
    };
    result: Paged<PendingCall>;
  };
  /**
   * Let a call run: now, or in an isolate when its cell is resumed. A repeat does nothing.
   */
  approve_call: {
    params: {
      room: string;
      call: string;
      by?: string;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Refuse a call, so that the code gets an error. A repeat does nothing.
   */
  deny_call: {
    params: {
      room: string;
      call: string;
      by?: string;
      reason?: string;
      idempotency_key?: string;
    };
    result: null;
  };
  /**
   * Continue an isolate's cell that stopped for approval, with these and earlier answers.
   */
  resume_cell: {
    params: {
      room: string;
      approve?: readonly string[];
      deny?:
        | readonly string[]
        | {
            [k: string]: string;
          };
      by?: string;
      wait?: boolean;
      timeout?: number | string | null;
      idempotency_key?: string;
    };
    result: Cell;
  };
}
/**
 * What a room may use. A limit that is left out has a safe default.
 */
export interface LimitsInput {
  memory?: number | string | null;
  cpus?: number | string | null;
  processes?: number | string | null;
  disk?: number | string | null;
  output?: number | string | null;
  timeout?: number | string | null;
  idle?: number | string | null;
  lifetime?: number | string | null;
  gas?: number | string | null;
}
/**
 * Where a room may connect. All else is refused.
 */
export interface NetworkInput {
  allow?: readonly string[];
  registries?: boolean | "anonymous";
  max_requests?: number | null;
  max_bytes?: number | string | null;
}
/**
 * A credential that a room can use but not read.
 */
export interface SecretInput {
  value: string;
  hosts: readonly string[];
}
/**
 * A function of yours that code in a room may call, with options for its calls.
 */
export interface FunctionInput {
  function: HostFunction;
  max_calls?: number | null;
  timeout?: number;
  inline?: boolean;
  approval?: boolean;
  idempotent?: boolean;
  description?: string | null;
  input_schema?: {
    [k: string]: unknown;
  } | null;
  output_schema?: {
    [k: string]: unknown;
  } | null;
}
/**
 * A description of a room.
 */
export interface RoomInfo {
  id: string;
  state: "closed" | "running" | "sleeping";
  enforced: Enforced;
  origin: Snapshot | null;
  created: number;
  expires: number | null;
  labels: {
    [k: string]: string;
  };
  doors: {
    [k: string]: unknown;
  };
  kept: boolean;
  lease: number | null;
  revisions: {
    [k: string]: number;
  };
}
/**
 * The limits and protections that really hold for a room.
 */
export interface Enforced {
  wall: string;
  memory: number | null;
  cpus: number | null;
  processes: number | null;
  disk: number | null;
  output: number | null;
  timeout: number | null;
  idle: number | null;
  lifetime: number | null;
  gas: number | null;
  mechanisms: {
    [k: string]: string;
  };
  root_user: boolean;
  warnings: string[];
}
/**
 * A room's saved state, from which new rooms can start.
 */
export interface Snapshot {
  id: string;
  owner: string;
  room: string;
  wall: string;
  created: number;
  expires: number | null;
  size: number;
  captures: string[];
  omits: string[];
  name: string | null;
}
/**
 * What a piece of code did. It also has everything that a `Result` has.
 */
export interface Cell {
  exit_code: number;
  /**
   * Only where the text loses some.
   */
  stdout_bytes?: Uint8Array;
  /**
   * Only where the text loses some.
   */
  stderr_bytes?: Uint8Array;
  truncated: boolean;
  stopped_by: ("approval" | "disk" | "gas" | "host_memory" | "memory" | "timeout") | null;
  seconds: number;
  denials: Denial[];
  value: unknown;
  value_omitted: string | null;
  text: string | null;
  outputs: {
    [k: string]: unknown;
  }[];
  error: CellError | null;
  state_lost: boolean;
  gas_used: number | null;
  pending: PendingCall[];
  order: Span[] | null;
  background: CellEvent[];
  stdout: string;
  stderr: string;
}
/**
 * A lookup, connection or request that the room's network refused.
 */
export interface Denial {
  target: string;
  reason: string;
  rule: string | null;
}
/**
 * An exception that a cell did not catch.
 */
export interface CellError {
  name: string;
  message: string;
  traceback: string;
}
/**
 * A call to a host function that waits for approval.
 */
export interface PendingCall {
  id: string;
  name: string;
  arguments: {
    [k: string]: unknown;
  };
  created: number;
  room: string;
}
/**
 * A range of the bytes of a cell's stdout or stderr, or else of its `outputs`.
 */
export interface Span {
  type: "clear" | "display" | "result" | "stderr" | "stdout" | "update";
  start: number;
  end: number;
}
/**
 * One output of a cell: printed text, a display, or a change to an earlier display.
 */
export interface CellEvent {
  type: "clear" | "display" | "result" | "stderr" | "stdout" | "update";
  text: string;
  data: {
    [k: string]: unknown;
  };
  display_id: string | null;
  wait: boolean;
}
/**
 * What a room has used since it started.
 */
export interface Usage {
  cpu_seconds: number;
  memory_seconds: number;
  awake_seconds: number;
  peak_memory: number;
  disk_bytes: number;
  network_sent: number;
  network_received: number;
}
/**
 * What a room used in the stretch that ends at `time`.
 */
export interface UsageSample {
  time: number;
  cpus: number;
  memory: number;
  disk_bytes: number;
}
/**
 * The versions of what a room runs on.
 */
export interface Versions {
  parts: {
    [k: string]: string;
  };
  host: string;
}
/**
 * What a command did.
 */
export interface Result {
  exit_code: number;
  /**
   * Only where the text loses some.
   */
  stdout_bytes?: Uint8Array;
  /**
   * Only where the text loses some.
   */
  stderr_bytes?: Uint8Array;
  truncated: boolean;
  stopped_by: ("approval" | "disk" | "gas" | "host_memory" | "memory" | "timeout") | null;
  seconds: number;
  denials: Denial[];
  stdout: string;
  stderr: string;
}
/**
 * A description of a spawned process.
 */
export interface ProcessInfo {
  id: string;
  pid: number;
  command: string | string[];
  exit_code: number | null;
  cwd: string | null;
  env: {
    [k: string]: string;
  } | null;
  pty: boolean;
  output_end: number;
}
/**
 * A part of a process's output.
 */
export interface Output {
  pieces: ["stderr" | "stdout", Uint8Array][];
  offset: number;
  ended: boolean;
}
/**
 * A description of a file, folder or symlink in a room.
 */
export interface FileInfo {
  name: string;
  path: string;
  type: "directory" | "file" | "other" | "symlink";
  size: number;
  mode: number;
  modified: number;
  uid: number;
  gid: number;
  target: string | null;
}
export interface FileDetails {
  name: string;
  path: string;
  type: "directory" | "file" | "other" | "symlink";
  size: number;
  mode: number;
  modified: number;
  uid: number;
  gid: number;
  target: string | null;
  owner: string;
  group: string;
  link_end: LinkEnd | null;
  attributes: {
    [k: string]: string;
  };
}
/**
 * Where a symlink leads, through any others.
 */
export interface LinkEnd {
  path: string;
  type: "directory" | "file" | "other" | "symlink";
  mode: number;
}
/**
 * A change in a watched folder.
 */
export interface FileEvent {
  type: "attributes" | "created" | "deleted" | "modified" | "moved";
  name: string;
  path: string;
}
export interface ExposedPort {
  port: number;
  url: string;
}
export interface ChangeReport {
  id: string;
  files: FileChange[];
  diff: string;
  skipped: string[];
}
/**
 * A file that a room changed in a copy-on-write mount.
 */
export interface FileChange {
  path: string;
  type: "added" | "deleted" | "modified";
}
/**
 * An entry of the ledger: something that a room did to the outside world.
 */
export interface Action {
  id: string;
  time: number;
  tenant: string;
  room: string;
  kind: string;
  target: string;
  outcome: "completed" | "pending" | "refused" | "unknown";
  reconciled: boolean;
  note: string;
}
export interface AgentInfo {
  id: string;
  name: "claude-code" | "codex" | "opencode";
  version: string;
  model: string | null;
  permission_mode: "acceptEdits" | "bypassPermissions" | "default" | "plan";
  state: "closed" | "running" | "sleeping";
  created: number;
  enforced: Enforced;
}
/**
 * What an agent did in one run.
 */
export interface AgentResult {
  ok: boolean;
  error: string | null;
  text: string;
  diff: string;
  usage: AgentUsage;
  denials: AgentEvent[];
  network_denials: Denial[];
  events: AgentEvent[];
  truncated: boolean;
  conversation: string | null;
  stopped_by: ("approval" | "disk" | "gas" | "host_memory" | "memory" | "timeout") | null;
  seconds: number;
}
/**
 * What one run used, as the agent reports it.
 */
export interface AgentUsage {
  input_tokens: number;
  cached_tokens: number;
  output_tokens: number;
  cost: number | null;
}
/**
 * One step of an agent's run.
 */
export interface AgentEvent {
  type: "denial" | "notice" | "output" | "text" | "tool";
  text: string;
  tool: string | null;
}
/**
 * The image, or else the uploads to send before asking again.
 */
export interface Built {
  image: ImageInfo | null;
  missing: string[];
  caches: {
    [k: string]: string;
  };
}
/**
 * An image that has been built, and is ready for rooms.
 */
export interface ImageInfo {
  name: string;
  id: string;
  created: number;
  size: number;
  base: "host" | "own";
  architecture: string;
  config: ImageConfig;
}
export interface ImageConfig {
  env?: {
    [k: string]: string;
  };
  user?: string;
  workdir?: string;
  shell?: string[];
  entrypoint?: string[];
  cmd?: string[];
  on_build?: string[];
  healthcheck?: HealthCheck | null;
  stop_signal?: string;
}
/**
 * An image's HEALTHCHECK, as Docker stores it but in seconds. 0 stands for Docker's default.
 */
export interface HealthCheck {
  test: string[];
  interval?: number;
  timeout?: number;
  start_period?: number;
  start_interval?: number;
  retries?: number;
}
/**
 * For one pull. It is never stored.
 */
export interface LoginInput {
  username: string;
  password: string;
  identity_token?: string;
}
export interface ImageConfigInput {
  env?: {
    [k: string]: string;
  };
  user?: string;
  workdir?: string;
  shell?: readonly string[];
  entrypoint?: readonly string[];
  cmd?: readonly string[];
  on_build?: readonly string[];
  healthcheck?: HealthCheckInput | null;
  stop_signal?: string;
}
/**
 * An image's HEALTHCHECK, as Docker stores it but in seconds. 0 stands for Docker's default.
 */
export interface HealthCheckInput {
  test: readonly string[];
  interval?: number;
  timeout?: number;
  start_period?: number;
  start_interval?: number;
  retries?: number;
}
/**
 * What a prune removed.
 */
export interface Pruned {
  steps: number;
  package_layers: number;
  bytes: number;
}
/**
 * How far an upload has come.
 */
export interface UploadState {
  received: number;
  complete: boolean;
}
export interface ContextInfo {
  id: string;
  language: "bash" | "javascript" | "python" | "r" | "typescript";
  cwd: string;
  created: number;
  cells: number;
  user: string;
  env: {
    [k: string]: string;
  };
}
export interface DatabaseInfo {
  id: string;
  engine: "duckdb" | "postgres" | "sqlite";
  version: string;
  state: "closed" | "running" | "sleeping";
  enforced: Enforced;
  warnings: string[];
}
/**
 * Rows, with values in the JSON form of api/database_values.py.
 */
export interface Page {
  columns: string[];
  types: string[];
  rows: unknown[][];
  rowcount: number;
  truncated: boolean;
  cursor: string | null;
}
/**
 * Several files, each one whole version.
 */
export interface FileContents {
  sizes: (number | null)[];
  data: Uint8Array;
}
/**
 * The services that are to run, in the file's order, and the networks and volumes they use.
 */
export interface ProjectInput {
  name?: string;
  named_by?: string;
  folder?: string;
  files?: readonly string[];
  services: {
    [k: string]: ServiceInput;
  };
  networks?: {
    [k: string]: ProjectNetworkInput;
  };
  volumes?: readonly string[];
  extensions?: {
    [k: string]: unknown;
  };
}
export interface ServiceInput {
  image?: string;
  build?: ServiceBuildInput | null;
  pull_policy?: "always" | "build" | "missing" | "never";
  platform?: string;
  entrypoint?: readonly string[] | null;
  command?: readonly string[] | null;
  environment?: {
    [k: string]: string;
  };
  user?: string;
  working_dir?: string;
  tty?: boolean;
  stdin_open?: boolean;
  init?: boolean;
  restart?: "always" | "no" | "on-failure" | "unless-stopped";
  max_restarts?: number;
  stop_signal?: string;
  stop_grace_period?: number;
  depends_on?: {
    [k: string]: DependencyInput;
  };
  healthcheck?: HealthCheckInput | null;
  networks?: {
    [k: string]: ServiceNetworkInput;
  };
  ports?: readonly ServicePortInput[];
  hostname?: string;
  extra_hosts?: readonly (readonly [string, string])[];
  volumes?: readonly ServiceMountInput[];
  read_only?: boolean;
  shm_size?: number | null;
  limits?: LimitsInput;
  ulimits?: {
    [k: string]: UlimitInput;
  };
  sysctls?: {
    [k: string]: string;
  };
  cap_add?: readonly string[];
  cap_drop?: readonly string[];
  no_new_privileges?: boolean;
  group_add?: readonly string[];
  labels?: {
    [k: string]: string;
  };
  extensions?: {
    [k: string]: unknown;
  };
}
/**
 * How a service's image is built. Its paths are absolute, and on the caller's machine.
 */
export interface ServiceBuildInput {
  context: string;
  dockerfile?: string;
  dockerfile_inline?: string;
  args?: {
    [k: string]: string;
  };
  target?: string;
}
export interface DependencyInput {
  condition?: "service_completed_successfully" | "service_healthy" | "service_started";
  required?: boolean;
}
/**
 * A service's place on a network. There it also answers to its own name.
 */
export interface ServiceNetworkInput {
  aliases?: readonly string[];
  ipv4_address?: string;
}
export interface UlimitInput {
  soft: number;
  hard: number;
}
export interface ProjectNetworkInput {
  internal?: boolean;
  subnet?: string;
}
/**
 * A bind is live if its source is in one of `live_paths`, and is otherwise in a copy.
 */
export interface VolumeOptionsInput {
  copies?: {
    [k: string]: string | null;
  };
  live_paths?: readonly string[];
  guarded?: readonly string[];
  unprotect?: readonly string[];
  keep?: boolean;
}
/**
 * A description of a stack, which is a compose project that is running.
 */
export interface StackInfo {
  id: string;
  name: string;
  folder: string;
  created: number;
  labels: {
    [k: string]: string;
  };
  services: ServiceInfo[];
  warnings: string[];
}
/**
 * The state of one service of a compose stack.
 */
export interface ServiceInfo {
  name: string;
  room: RoomInfo;
  state: "closed" | "created" | "exited" | "restarting" | "running";
  health: ("healthy" | "starting" | "unhealthy") | null;
  exit_code: number | null;
  restarts: number;
  ports: {
    [k: string]: string;
  };
  error: string | null;
}
/**
 * A folder or file of the host that a room can see. It is read-only by default.
 */
export interface MountInput {
  source: unknown;
  target: string;
  writable?: boolean;
  copy_on_write?: boolean;
}
/**
 * Changes the defaults of rooms. None keeps one.
 */
export interface ConfigureInput {
  type: "configure";
  label?: string;
  env?: {
    [k: string]: string;
  };
  extends?: boolean;
  user?: string | null;
  shell?: readonly string[] | null;
  entrypoint?: readonly string[] | null;
  cmd?: readonly string[] | null;
  healthcheck?: HealthCheckInput | null;
  stop_signal?: string | null;
}
/**
 * Makes a folder, and makes it the one where commands and relative paths start.
 */
export interface WorkdirInput {
  type: "workdir";
  label?: string;
  path: string;
  owner?: string;
}
/**
 * Runs argv, a shell command, or a script that starts with #!.
 */
export interface RunInput {
  type: "run";
  label?: string;
  command: string | readonly string[];
  user?: string;
  cwd?: string;
  env?: {
    [k: string]: string;
  };
  network?: NetworkInput;
  image_sources?: "base" | "none";
  mounts?: readonly (CopyInput | CopyFromInput | CacheInput)[];
}
/**
 * Adds an uploaded tar archive, in GNU's format. A time of 0 stands for now.
 */
export interface CopyInput {
  type: "copy";
  label?: string;
  target: string;
  owner?: string | null;
  mode?: number | null;
  updates_folders?: boolean;
  upload: string;
}
/**
 * Adds files, or the contents of folders, from another image. Sources may have wildcards.
 */
export interface CopyFromInput {
  type: "copyfrom";
  label?: string;
  target: string;
  owner?: string | null;
  mode?: number | null;
  updates_folders?: boolean;
  image: string;
  sources: readonly string[];
}
/**
 * A mounted folder that starts with what the build's last step with the same `id` left in it.
 */
export interface CacheInput {
  type: "cache";
  label?: string;
  target: string;
  owner?: string | null;
  mode?: number | null;
  updates_folders?: boolean;
  id: string;
}
/**
 * Installs for the python3 on the image's PATH. Paths can lead into FILES.
 */
export interface PipInput {
  type: "pip";
  label?: string;
  packages?: readonly string[];
  requirements?: string;
  upload?: string | null;
}
/**
 * Installs into /opt/npm.
 */
export interface NpmInput {
  type: "npm";
  label?: string;
  packages?: readonly string[];
}
/**
 * Installs from conda-forge into /opt/conda.
 */
export interface CondaInput {
  type: "conda";
  label?: string;
  packages?: readonly string[];
}
/**
 * Installs Debian packages, without those that they only recommend.
 */
export interface AptInput {
  type: "apt";
  label?: string;
  packages?: readonly string[];
}
/**
 * A tar archive, which may be compressed with gzip or zstd.
 */
export interface LayerInput {
  upload: string;
  uncompressed: string;
}
/**
 * A file, a folder or a symlink to write.
 */
export interface BatchEntryInput {
  path: string;
  type?: "directory" | "file" | "symlink";
  size?: number;
  mode?: number | null;
  target?: string;
}
/**
 * A TCP port that the caller can reach, on the loopback.
 */
export interface ServicePortInput {
  target: number;
  published?: number | null;
}
export interface ServiceMountInput {
  type: "bind" | "tmpfs" | "volume";
  source?: string;
  target: string;
  read_only?: boolean;
  create_host_path?: boolean;
  nocopy?: boolean;
  size?: number | null;
  mode?: number | null;
  uid?: number;
  gid?: number;
  exec?: boolean;
}
/**
 * What one tenant's rooms on one wall used in one period.
 */
export interface UsageRow {
  tenant: string;
  wall: string;
  time: number;
  rooms: number;
  awake_seconds: number;
  cpu_seconds: number;
  memory_seconds: number;
  network_sent: number;
  network_received: number;
  cost: number | null;
  currency: string | null;
}
/**
 * What a tenant stores now. A layer that several things share counts once.
 */
export interface StorageUsage {
  tenant: string;
  bytes: number;
  quota: number | null;
  kinds: {
    [k: string]: number;
  };
}
/**
 * An entry of the audit log.
 */
export interface Event {
  time: number;
  tenant: string;
  room: string;
  type: string;
  detail: {
    [k: string]: unknown;
  };
  room_name: string;
}
/**
 * What the audit log has of a room that has closed.
 */
export interface ClosedRoom {
  id: string;
  name: string;
  labels: {
    [k: string]: string;
  };
  wall: string | null;
  doors: {
    [k: string]: unknown;
  };
  created: number | null;
  closed: number;
  reason: string;
  lost: boolean;
  usage: Usage | null;
}
/**
 * The named volumes that one compose project has kept.
 */
export interface KeptVolumesInfo {
  project: string;
  folder: string;
  bytes: number;
}
