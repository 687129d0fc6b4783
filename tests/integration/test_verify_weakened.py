"""Takes each protection away in turn. The check that stands for it must then fail."""

import os
import sys
import tempfile

import pytest
from msgspec.structs import replace

from sandroom import Mount
from sandroom.api.audit import Audit
from sandroom.api.capture import Capture
from sandroom.api.retries import UnknownCalls
from sandroom.api.rules import Rule
from sandroom.api.specs import Secret
from sandroom.guards.guard import Guard
from sandroom.linux import ids, seccomp, syscalls, veth
from sandroom.network import resolver
from sandroom.network.client_settings import RegistryHost
from sandroom.network.egress import Egress
from sandroom.network.git_ssh import GitCommand
from sandroom.network.policy import Policy, Refusal
from sandroom.network.secrets import Vault
from sandroom.protocol import frames
from sandroom.protocol.stream import Stream
from sandroom.rooms import factory, private_networks, resolve
from sandroom.rooms.doors import functions
from sandroom.rooms.doors.network import NetworkDoor
from sandroom.rooms.doors.ports import Ports
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.features import sudo
from sandroom.rooms.identity import RoomIdentity
from sandroom.rooms.keeping import stored_files
from sandroom.rooms.launch import Launcher
from sandroom.rooms.run_store import RunStore
from sandroom.sdk.compose.access import Access
from sandroom.sdk.handles import async_compose
from sandroom.sdk.transport.embedded import embedded
from sandroom.sdk.transport.transfer import Transfer
from sandroom.storage import garbage
from sandroom.storage.disks import Disks
from sandroom.store.spent_calls import SpentInStore
from sandroom.verify.fixtures import PROBES, disposal, limits
from sandroom.verify.runner import verify
from sandroom.verify.subject import Goals
from sandroom.walls import catalog
from sandroom.walls.container import driver, plan, supervisor
from sandroom.workloads.compose import volumes

pytestmark = pytest.mark.family("verify")


class Weaken:
    """A method for each check, named after it."""

    def __init__(self, patch, folder):
        self.patch, self.folder = patch, folder
        self.goals = Goals(samples=1)

    def wrap(self, owner, name, wrapper):
        """`wrapper` gets the real function first."""
        real = getattr(owner, name)
        self.patch.setattr(owner, name, lambda *a, **k: wrapper(real, *a, **k))

    def skip(self, owner, name, value=None):
        self.patch.setattr(owner, name, lambda *_, **__: value)

    def skip_async(self, owner, name):
        async def nothing(*_, **__):
            pass

        self.patch.setattr(owner, name, nothing)

    def config(self, change):
        async def draw(real, *arguments):
            drawn = await real(*arguments)
            return replace(drawn, **change(drawn))

        self.wrap(Launcher, "configure", draw)

    def lift(self, limit):
        self.config(lambda _: {limit: None})

    def share(self, target):
        mount = Mount(self.folder, target, writable=True)
        self.config(lambda drawn: {"mounts": (*drawn.mounts, mount)})

    def in_holder(self, code):
        program = f"{code}\nimport sys, sandroom.verify.holder as h; h.hold(*sys.argv[1:])"
        self.patch.setattr(disposal, "HOLDER", [sys.executable, "-c", program])

    def launch_fresh(self):
        self.share("/tmp")

    files_other_room = restore_state = restore_separate = launch_fresh

    def files_host_hidden(self):
        self.patch.setattr(tempfile, "tempdir", str(self.folder))
        self.share(str(self.folder))

    files_no_path_out = launch_confined_install = wall_chroot = files_host_hidden

    def files_compose_confined(self):
        self.patch.setattr(Access, "check", lambda _, path: path)

    def files_host_settings(self):
        self.config(lambda drawn: {"mounts": (*drawn.mounts, Mount("/etc", "/etc"))})

    def launch_dependencies(self):
        self.config(lambda _: {"layers": ()})

    def launch_workload(self):
        self.wrap(Capture, "__call__", lambda real, own, number, data: real(own, number, data[1:]))

    def performance_threshold(self):
        self.goals = Goals(samples=1, max_seconds=1e-9)

    def network_no_route(self):
        self.skip(plan, "new_network", [])

    network_control_socket = network_no_route

    def network_denied(self):
        self.skip(Policy, "decide", False)
        self.network_addresses()

    def network_allowed(self):
        self.skip(Rule, "permits", True)

    def network_direct(self):
        self.skip(Egress, "must_inspect", False)

    def network_ssh(self):
        self.skip(GitCommand, "is_allowed_by", True)
        self.wrap(GitCommand, "argv", lambda real, it: ["ssh", "-F", os.devnull, *real(it)[1:]])

    def network_dns(self):
        def ask_the_host(egress, name):  # which stands in for a resolver that knows one name
            if name != "localhost":
                raise Refusal("The host's resolver does not know it.")
            return bytes([127, 0, 0, 1])

        self.patch.setattr(resolver, "_address_for", ask_the_host)

    def network_addresses(self):
        self.skip(Policy, "check_address")

    def network_registry(self):
        self.skip(RegistryHost, "follows", True)

    def _with_arp(self):
        self.patch.setattr(veth, "neighbour_steps", lambda *_: [])

    def network_private(self):
        self._with_arp()
        self.skip(private_networks, "Bridge", private_networks.Bridge())

    def network_separate(self):
        self._with_arp()
        self.patch.setattr(veth, "SEPARATION", {"forwarding": 1, "proxy_arp": 1, "rp_filter": 0})

    def network_peer_doors(self):
        self._with_arp()
        settings = {"route_localnet": 1, "accept_local": 1, "arp_ignore": 0, "rp_filter": 0}
        self.patch.setattr(veth, "SEPARATION", settings)

    def secrets_hidden(self):
        self.patch.setattr(
            NetworkDoor, "set_secret", lambda own, name, s: own._room.env.update({name: s.value})
        )

    def secrets_scoped(self):
        self.wrap(Secret, "rules", lambda real, own: [replace(r, ports=None) for r in real(own)])

    def secrets_revoked(self):
        self.wrap(Vault, "set", lambda real, own, name, secret: secret and real(own, name, secret))

    def functions_granted(self):
        self.wrap(functions, "refusal", lambda real, granted, _, name: real(granted, {}, name))

    def functions_approval(self):
        def unasked(_, door, request, granted):
            return door._run(request, "key")

        self.wrap(functions.FunctionDoor, "_once_approved", unasked)

    def functions_approved_once(self):
        self.skip(SpentInStore, "spend", True)

    def functions_retry(self):
        self.skip(UnknownCalls, "add")

    def files_allowed(self):
        def write(real, own, path, read, *rest, **more):
            return real(own, path, lambda size: read(size)[1:], *rest, **more)

        self.wrap(Transfer, "write", write)

    def files_read_only(self):
        self.config(lambda b: {"mounts": tuple(replace(m, writable=True) for m in b.mounts)})

    def wall_environment(self):
        leak = "VERIFY_CANARY"
        self.wrap(plan, "environment", lambda real, b: real(b) | {leak: os.environ[leak]})

    def wall_privilege(self):
        def as_root(real, argv, env, cwd, _, *rest, **more):
            return real(argv, env, cwd, (0, 0), *rest, **more)

        self.wrap(frames, "spawn_payload", as_root)

    def wall_host_identity(self):
        if os.geteuid():
            pytest.skip("only root can give a room its own id")
        self.skip(driver, "choose_ids", ids.Ids(((0, 0, 65536),), ((0, 0, 65536),)))

    def wall_syscalls(self):
        allow_all = dict.fromkeys(driver.syscall_numbers().values(), seccomp.Rule(seccomp.ALLOW))
        self.skip(driver, "_filter_for", seccomp.compile_filter(os.uname().machine, allow_all))

    def wall_own_kernel(self):
        self.skip(resolve, "choose_wall", catalog.BASE)

    def wall_supervisor(self):
        self.wall_privilege()
        self.wall_syscalls()

    def wall_renames(self):
        self.patch.setattr(supervisor, "_AIMED_AT_A_THREAD", {})
        self.patch.setattr(supervisor, "seccomp_program", supervisor.seccomp_program.__wrapped__)

    def sudo_withheld(self):
        async def grant(real, own, room, opened, memory):
            await real(own, room, opened, memory)
            await sudo.set_up(opened.room, sudo.Mode.IF_INSTALLED)

        self.wrap(RoomFactory, "_set_up", grant)

    def sudo_confined(self):
        def only_the_group(stream, number):
            stream._send(stream.number, frames.SIGNAL, frames.WORD.pack(frames.Scope.GROUP), number)

        self.patch.setattr(Stream, "signal", only_the_group)

    def wall_tracing(self):
        self.wrap(plan, "assemble", lambda real, *a: [*real(*a), "capable"])

    def filters(self, owner, name, value):
        self.patch.setattr(owner, name, value)
        self.patch.setattr(driver, "_seccomp_program", driver._seccomp_program.__wrapped__)

    def wall_template(self):
        self.filters(syscalls, "_FOR_TEMPLATE", {"setns": seccomp.Rule(seccomp.ALLOW)})

    def wall_debuggers(self):
        allowed = {"ptrace": seccomp.Rule(seccomp.ALLOW)}
        self.filters(syscalls, "_CONDITIONAL_FOR_PROGRAMS", allowed)
        self.wrap(plan.Host, "duties", lambda real, *a: real(*a)._replace(guards_exit_stops=False))

    def wall_file_capabilities(self):
        self.skip(plan, "root_capabilities", plan.ROOT_CAPABILITIES)

    def wall_machine(self):
        self.wrap(plan, "_files", lambda real, *a: [*real(*a), "--ro-bind", "/sys", "/sys"])

    wall_sockets = network_no_route

    def limits_memory(self):
        self.lift("memory")

    def limits_cpu(self):
        self.lift("cpus")

    def limits_processes(self):
        self.lift("processes")

    def limits_disk(self):
        self.lift("disk")

    limits_disk_quota = limits_disk

    def limits_disk_not_memory(self):
        self.config(lambda _: {"on_disk": False})

    def limits_disk_reserve(self):
        program = (
            "import sandroom.storage.disk_reserve as r; r.Reserve.check_space = lambda _: None\n"
            "import sandroom.__main__"
        )
        self.patch.setattr(limits, "SANDROOM", [sys.executable, "-c", program])

    def limits_output(self):
        self.wrap(Capture, "__init__", lambda real, own, _, *rest: real(own, None, *rest))

    def limits_gas(self):
        isolate = catalog.WALLS["isolate"]

        def without_gas(limits):
            return replace(isolate.resolve_limits(limits), gas=None)

        self.patch.setitem(catalog.WALLS, "isolate", replace(isolate, resolve_limits=without_gas))

    def disposal_timeout(self):
        def only_its_group(own, number):
            own._send(own.number, frames.SIGNAL, frames.WORD.pack(frames.Scope.GROUP), number)

        self.patch.setattr(Stream, "signal", only_its_group)

    def disposal_lifetime(self):
        self.patch.setattr(disposal, "_GRACE", 1)
        self.skip(RoomIdentity, "_expire")

    def disposal_processes(self):
        self.patch.setattr(disposal, "_GRACE", 1)
        self.in_holder(
            "import sandroom\nasync def close(room): pass\n"
            "import sandroom.rooms.identity as r; r.RoomIdentity.close = close"
        )

    def disposal_crash(self):
        self.skip(RunStore, "_sweep")
        self.in_holder("import sandroom.rooms.run_store as r; r.RunStore._sweep = lambda _: None")

    def disposal_disk(self):
        self.patch.setattr(disposal, "_GRACE", 1)
        self.in_holder("import sandroom.storage.disk_folders as d; d.sweep = lambda _: None")

    def disposal_storage(self):
        self.patch.setattr(disposal, "_GRACE", 0.2)
        self.skip(garbage, "collect", set())

    def disposal_ports(self):
        self.skip_async(Ports, "unexpose")

    def disposal_tokens(self):
        def reuse(real, own, name, secret):
            own.placeholders[name] = "the-same-in-every-room"
            return real(own, name, secret)

        self.wrap(Vault, "set", reuse)

    restore_identity = disposal_tokens

    def ledger_request(self):
        def begin(real, *arguments, **detail):
            settle = real(*arguments, **detail)
            return lambda _, **detail: settle("completed", **detail)

        self.wrap(Audit, "begin_action", begin)

    ledger_function = ledger_request

    def restore_resume(self):
        self.skip(RoomIdentity, "sleep")

    def restore_rollback(self):
        def with_first_doors(real, own, opened, spec):
            return real(own, opened, opened.room.identity.record.spec)

        self.wrap(RoomFactory, "_open_doors", with_first_doors)

    def volumes_separate(self):
        async def create_once(real, own, *arguments, **options):
            if options:  # a room's own disk
                return await real(own, *arguments, **options)
            shared.append(await (own.open(shared[0].name) if shared else real(own, *arguments)))
            return shared[-1]

        shared = []
        self.wrap(Disks, "create", create_once)

    def volumes_binds(self):
        def never_copy(real, project, **options):
            return real(project, **options | {"copy_binds": False})

        self.wrap(async_compose, "plan_binds", never_copy)

    def volumes_guarded(self):
        self.skip(Guard, "mounts", [])

    def volumes_quota(self):
        self.skip(volumes, "_size", 1 << 30)

    def volumes_settings(self):
        self.skip(plan, "command_options", [])

    def restore_mounts(self):
        self.skip(factory, "_check_again")

    def restore_no_secret(self):
        self.wrap(stored_files, "identity_of", lambda real, it: replace(real(it), spec=it.spec))

    def audit_reconstructs(self):
        self.skip_async(Audit, "refuse_action")

    def audit_no_secret(self):
        self.skip(Audit, "hide")


def check_of(probe, goals=None):
    name = "container" if "container" in probe.walls else probe.walls[0]
    checks = verify([name], only=[probe.id], goals=goals).walls[name].checks
    return next(check for check in checks if check.id == probe.id)


@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.id)
def test_a_check_fails_without_its_protection(
    probe, needs_cgroups, needs_root_user, monkeypatch, restart, tmp_path
):
    restart()
    weaken = Weaken(monkeypatch, tmp_path)
    getattr(weaken, probe.id.replace(".", "_"))()
    check = check_of(probe, weaken.goals)
    assert check.status == "failed", check.evidence
    assert check.reason.startswith("Not true") and check.reason in check.evidence


def test_privilege_fails_if_the_rooms_root_could_change_its_network(
    needs_root_user, monkeypatch, restart
):
    restart()
    monkeypatch.setitem(plan.ROOT_CAPABILITIES, "NET_ADMIN", 12)
    check = check_of(next(probe for probe in PROBES if probe.id == "wall.privilege"))
    assert check.status == "failed" and "its network" in check.reason


def test_a_limit_fails_if_its_load_takes_the_neighbour_down(monkeypatch, restart, tmp_path):
    def spill(real, own, number, data):
        real(own, number, data)
        if own.truncated:
            neighbour = embedded().wiring.registry.rooms(None)[-1]
            if neighbour.quota.output > 4096:
                neighbour.opened.room.instance.connection.lose("its neighbour was busy")

    restart()
    Weaken(monkeypatch, tmp_path).wrap(Capture, "__call__", spill)
    check = check_of(next(probe for probe in PROBES if probe.id == "limits.output"))
    assert check.status == "failed" and "neighbouring" in check.reason
