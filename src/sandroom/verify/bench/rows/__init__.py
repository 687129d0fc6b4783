"""Rows, each of which measures one thing. To add one, write its contenders and name them in ROWS.

A contender is "module.function" in this package; work.py says what such a function does.
"""

from sandroom.verify.bench.rows.measuring import Row, UntimedRow


def _real_work(work: str, project: str, turns: int, *, has_floor: bool = False) -> Row:
    peers = {"no_sandbox": 1.1, "runc": None}
    peers |= {"runc_with_one_cpu_and_overlay": None} if has_floor else {}
    named = {f"projects.{project}.{peer}": target for peer, target in peers.items()}
    # The pause is one period of the CPU limit, so no sample pays for the one before it.
    return Row(work, [f"projects.{project}.in_room"], named, turns, pause=0.1)


ROWS: dict[str, Row | UntimedRow] = {
    "exec": Row(
        "`true` in a live room",
        ["rooms.live_room"],
        {
            "rooms.no_sandbox": 1.15,
            "rooms.no_sandbox_or_pipes": None,
            "floors.no_sandbox_on_a_loop": None,
            "floors.roomd_alone": None,
        },
        turns=40,
        in_a_row=50,
        pause=0.01,
    ),
    "session": Row(
        "the builtin `pwd` in a session",
        ["sessions.builtin_in_session"],
        {"sessions.builtin_by_exec": 1},
        turns=40,
        in_a_row=50,
        pause=0.01,
    ),
    "session_program": Row(
        "the program `true` in a session",
        ["sessions.program_in_session"],
        {"sessions.program_by_exec": 1},
        turns=40,
        in_a_row=50,
        pause=0.01,
    ),
    "lifecycle": Row(
        "create, `true`, close; 500 in a row",
        ["rooms.whole_room", "rooms.mean_of_twenty_rooms"],
        {"rooms.bare_bubblewrap": 1, "container_floors.containers_on_all_cores": None},
        turns=2,
        in_a_row=500,
    ),
    "unpooled": Row(
        "create, `true`, close, with no pool",
        ["rooms.whole_room_without_pool"],
        {
            "rooms.bare_bubblewrap": 1.5,
            "container_floors.container_alone": None,
            "rooms.runc": None,
        },
        turns=15,
        in_a_row=20,
        pause=0.05,
    ),
    "pool": Row(
        "request to result, from the pool",
        ["rooms.pooled_room"],
        {"rooms.nono": 1, "rooms.sandlock": 1, "rooms.srt_library": 1},
        turns=100,
        pause=0.05,
    ),
    "preload": Row(
        "create, a pandas script, close",
        ["rooms.preloaded_pandas"],
        {"rooms.plain_pandas": 1 / 25, "floors.forked_pandas": None},
        turns=2,
        in_a_row=25,
    ),
    "command": Row(
        "`sandroom exec -- true`",
        ["command.sandroom_command", "command.sandroom_script"],
        {
            "command.python_with_imports": 1.5,
            "command.libraries_and_bubblewrap": None,
            "rooms.srt_command": 1,
        },
        turns=22,
        pause=0.01,
    ),
    "pytest": _real_work("pytest runs 400 tests", "pytest", turns=12),
    "npm_install": _real_work("`npm install` of 20 packages", "npm", turns=10, has_floor=True),
    "c_build": _real_work("`make` builds 9 C files", "make", turns=14),
    "git_status": _real_work("`git status` in 50,000 files", "git", turns=12, has_floor=True),
    "wrap": Row(
        "wrap's start in a project of 50,000 files",
        ["wraps.start_in_large_project", "wraps.exit_in_large_project"],
        {"wraps.two_empty_starts_and_git_status": 1, "wraps.start_in_empty_project": None},
        turns=15,
    ),
    "first_wrap": Row(
        "the same, when undo has no copy of the project yet",
        ["wraps.first_start_in_large_project"],
        {"wraps.start_in_empty_project": None},
        turns=5,
    ),
    "tunnel": Row(
        "256 MiB through CONNECT",
        ["rooms.tunnel_download"],
        {"rooms.direct_download": 1.5, "network.download_through_bare_relay": None},
        turns=40,
        pause=0.02,
    ),
    "request": Row(
        "a small GET through the proxy",
        ["rooms.proxied_requests"],
        {"rooms.direct_requests": 2, "network.requests_through_bare_relay": None},
        turns=40,
        in_a_row=200,
        pause=0.02,
    ),
    "connection": Row(
        "a lookup, a direct connection and a small GET",
        ["network.connection_without_proxy"],
        {"network.connection_through_connect": 1.2},
        turns=20,
        in_a_row=100,
    ),
    "direct": Row(
        "256 MiB over a direct connection",
        ["network.download_without_proxy"],
        {"rooms.tunnel_download": 1.2},
        turns=20,
    ),
    "network_room": Row(
        "create a room with a network, `true`, close",
        ["network.room_with_network"],
        {"rooms.whole_room_without_pool": 1.5},
        turns=10,
        in_a_row=50,
    ),
    "function": Row(
        "a host-function call",
        ["rooms.host_function"],
        {"rooms.live_room": 1},
        turns=20,
        in_a_row=100,
        pause=0.01,
    ),
    "typed_function": Row(
        "20 typed host calls from an isolate",
        ["functions.typed"],
        {"functions.untyped": 1.5},
        turns=20,
        in_a_row=10,
    ),
    "isolate": Row(
        "create an isolate, evaluate, drop",
        ["isolates.whole_isolate"],
        {"isolates.quickjs_rs": 0.15, "isolates.mini_racer": 1 / 8},
        turns=20,
        in_a_row=100,
        pause=0.01,
    ),
    "typescript": Row(
        "create an isolate, run 50 lines of TypeScript, drop",
        ["isolates.typescript_isolate"],
        {"isolates.whole_isolate": 20},
        turns=20,
        in_a_row=20,
        pause=0.01,
    ),
    "gas": Row(
        "CPU-bound JavaScript",
        ["isolates.with_gas"],
        {"isolates.without_gas": 1.3},
        turns=40,
        pause=0.01,
    ),
    "image": Row(
        "a room from an image",
        ["images.room_from_image", "images.room_from_recipe"],
        {"rooms.whole_room": 1.5},
        turns=10,
        in_a_row=50,
    ),
    "compose": Row(
        "a stack of two services, until it is ready",
        ["compose.two_services_without_pool"],
        {"rooms.whole_room_without_pool": 5},
        turns=10,
        in_a_row=20,
    ),
    "harbor": Row(
        "a Harbor trial's start and stop",
        [
            "harbor.harbor_trial",
            "harbor.harbor_trial_from_dockerfile",
            "harbor.harbor_trial_without_pool",
        ],
        {"rooms.whole_room_without_pool": 3},
        turns=10,
        in_a_row=30,
    ),
    "snapshot": Row(
        "a room from a snapshot of 500 MiB",
        ["state.room_from_large_snapshot"],
        {"state.room_from_empty_snapshot": 3, "rooms.whole_room": 3},
        turns=10,
        in_a_row=50,
    ),
    "rename": Row(
        "1,000 renames of a file in a fork",
        ["renames.in_a_fork"],
        {"renames.in_a_plain_room": None},
        turns=20,
    ),
    "disk_room": Row(
        "create a room on disk, `true`, close",
        ["disks.room_on_disk_without_pool"],
        {"rooms.whole_room_without_pool": 2},
        turns=10,
        in_a_row=50,
    ),
    "disk_pool": Row(
        "the same, from the pool",
        ["disks.pooled_room_on_disk"],
        {"rooms.whole_room": 2},
        turns=10,
        in_a_row=50,
    ),
    "disk_write": Row(
        "write 3 GB and sync it, with 512 MiB of memory",
        ["disks.synced_write_in_room"],
        {"disks.synced_write_outside": 1.3},
        turns=5,
        pause=1,
    ),
    "disk_cached_write": Row(
        "the same with no sync",
        ["disks.write_in_room"],
        {"disks.write_outside": None},
        turns=5,
        pause=1,
    ),
    "one_line": Row(
        "200 MiB in 10,000 files, with one line changed",
        ["state.snapshot_of_one_line", "state.fork_after_one_line", "state.restore_after_one_line"],
        {"state.empty_room_and_find": 3},
        turns=24,
        pause=0.05,
    ),
    "chain": Row(
        "a change and a fork, from step 1,000 of a chain",
        ["state.chain_from_step_1000"],
        {"state.chain_from_step_10": 2},
        turns=6,
        pause=0.7,
    ),
    "postgres": Row(
        "request to first query",
        ["databases.postgres_room", "databases.postgres_room_without_pool"],
        {"databases.initdb_and_start": 1 / 5},
        turns=20,
        pause=0.5,
    ),
    "database_fork": Row(
        "a fork of 101 MiB, to its first query",
        [
            "databases.database_fork",
            "databases.first_database_fork",
            "databases.database_fork_without_pool",
            "databases.database_fork_after_a_change",
        ],
        {"databases.database_seeding": 1 / 10},
        turns=8,
        pause=0.5,
    ),
    **{
        f"{cli}_agent": Row(
            "a new agent, to its first command's end",
            [f"agents.{cli}_room", f"agents.{cli}_room_and_version"],
            {f"agents.{cli}_version": 2},
            turns=turns,
            pause=0.2,
        )
        for cli, turns in (("claude", 40), ("codex", 20), ("opencode", 5))
    },
    "rpc": Row(
        "`true` through the SDK and a server",
        ["server.exec_over_rpc"],
        {"rooms.live_room": 2},
        turns=20,
        in_a_row=50,
        pause=0.01,
    ),
    "gateway": Row(
        "`true` through the SDK, a gateway and a node",
        ["server.exec_through_gateway"],
        {"server.exec_over_rpc": 2},
        turns=20,
        in_a_row=50,
        pause=0.01,
    ),
    "rest": Row(
        "`true` over REST",
        ["server.exec_over_rest"],
        {"rooms.live_room": 3},
        turns=20,
        in_a_row=50,
        pause=0.01,
    ),
    "e2b": Row(
        "a command through E2B's SDK",
        ["e2b_sdk.e2b_command"],
        {"e2b_sdk.shell_and_two_rest_execs": 1, "e2b_sdk.rest_exec": None},
        turns=20,
        in_a_row=50,
        pause=0.01,
    ),
    "gvisor_exec": Row(
        "`true` in a live gVisor room",
        ["walls.gvisor_live_room"],
        {"walls.runsc_exec": 1 / 3},
        turns=40,
        in_a_row=10,
    ),
    "gvisor_room": Row(
        "request to result on gVisor, with no pool",
        ["walls.gvisor_new_room"],
        {"walls.runsc_run": 1},
        turns=45,
    ),
    "gvisor_pool": Row(
        "request to result on gVisor, from the pool",
        ["walls.gvisor_pooled_room"],
        {"walls.runsc_run": 0.15},
        turns=20,
        pause=0.5,
    ),
    "gvisor_apt": Row(
        "`apt-get install` of 8 packages on gVisor",
        ["apt.apt_on_gvisor"],
        {"apt.apt_in_container": 2.5, "apt.apt_under_runsc": None},
        turns=3,
        warm_ups=0,  # each sample has a new system
    ),
    "gvisor_one_line": Row(
        "a snapshot of the files on gVisor, with one line changed",
        ["walls.gvisor_snapshot_of_one_line"],
        {"state.snapshot_of_one_line": 3},
        turns=24,
        pause=0.05,
    ),
    "microvm": Row(
        "request to result in a VM",
        ["walls.microvm_new_room", "walls.microvm_pooled_room"],
        {"walls.microvm_cold_boot": 1 / 10},
        turns=9,
        pause=0.5,
    ),
    "idle_rooms": UntimedRow("memory of an idle room", "memory.idle_rooms", size=1000),
    "tunnel_growth": UntimedRow(
        "memory while downloads pass the proxy", "memory.tunnel_growth", size=4
    ),
    "first_isolate": UntimedRow(
        "memory that the first isolate adds to a process", "memory.first_isolate", size=5
    ),
    "live_isolates": UntimedRow("memory of a live isolate", "memory.live_isolates", size=10_000),
    "hot_isolates": UntimedRow(
        "the same, with none packed away", "memory.hot_isolates", size=10_000
    ),
    "node_isolates": UntimedRow(
        "memory of an isolate under Node", "memory.node_isolates", size=5000
    ),
    "idle_gvisor_rooms": UntimedRow(
        "memory of an idle gVisor room", "memory.idle_gvisor_rooms", size=30
    ),
    "growth": UntimedRow(
        "lists, transfers and clean-ups at ten times their usual size", "growth.growth", size=100
    ),
    "server_load": UntimedRow("a server under 200 clients", "server.server_load", size=5000),
    "neighbour_output": UntimedRow(
        "`true` beside a tenant that floods binary output", "fairness.beside_output", size=9
    ),
    "neighbour_listing": UntimedRow(
        "`true` beside a tenant that lists 50,000 files", "fairness.beside_listing", size=9
    ),
    "neighbour_rooms": UntimedRow(
        "`true` beside a tenant that creates rooms", "fairness.beside_rooms", size=9
    ),
    "call_memory": UntimedRow(
        "a server's memory for a call's binary output", "fairness.call_memory", size=64
    ),
    "server_ceiling": UntimedRow("what one server process can do", "fairness.ceiling", size=4000),
    "server_transfer": UntimedRow(
        "a server's memory during transfers", "server.server_transfer", size=1024
    ),
}
