"""What a service's room and command are, and how a group of rooms is admitted."""

import asyncio

import pytest

from sandroom import (
    ForbiddenError,
    InvalidRequestError,
    Limits,
    Network,
    Secret,
    TooManyRoomsError,
    UnsupportedError,
)
from sandroom.api.compose import (
    Dependency,
    Project,
    ProjectNetwork,
    Service,
    ServiceBuild,
    ServiceNetwork,
)
from sandroom.api.images import HealthCheck, ImageConfig
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import TenantPolicy
from sandroom.images.health import HealthHistory, HealthSchedule
from sandroom.rooms.admission import Admission
from sandroom.sdk.compose.reader import read_project
from sandroom.walls.capabilities import Capabilities
from sandroom.walls.catalog import BASE
from sandroom.workloads.compose import services

IMAGE = ImageConfig(entrypoint=("image",), cmd=("argument",))


@pytest.mark.parametrize(
    ("keys", "entrypoint", "cmd"),
    [
        ({}, ("image",), ("argument",)),
        ({"command": ("own",)}, ("image",), ("own",)),
        ({"command": ()}, ("image",), ()),
        ({"entrypoint": ("own",)}, ("own",), ()),
        ({"entrypoint": (), "command": ("own",)}, (), ("own",)),
    ],
)
def test_a_service_replaces_its_images_command_as_in_docker(keys, entrypoint, cmd):
    config = services.image_config(Service(image="a", **keys), IMAGE)
    assert (config.entrypoint, config.cmd) == (entrypoint, cmd)


def test_a_file_cannot_go_above_a_plain_limit_of_the_callers():
    own = Limits(memory="8GiB", cpus=8, processes=10)
    project = Project(services={"a": Service(image="a", limits=own)})
    callers = Limits(memory="1GiB", cpus="up to 2", processes=100, timeout=5)
    quota = services.room_spec(project, "a", RoomSpec(limits=callers)).limits.resolve()
    assert (quota.memory, quota.cpus, quota.processes, quota.timeout) == (1 << 30, 8, 10, 5)
    assert (quota.disk, quota.idle) == (10 << 30, None)
    assert list(services.limits_above(project.services["a"], callers)) == ["memory"]


@pytest.mark.parametrize(
    ("keys", "sudo"),
    [
        ({}, "sudoers"),
        ({"security_opt": ["no-new-privileges:true"]}, False),
        ({"cap_drop": ["ALL"]}, False),
    ],
)
def test_an_images_sudoers_holds_only_where_its_sudo_would_work_in_docker(keys, sudo):
    project = read_project({"services": {"a": {"image": "host", **keys}}})
    assert services.room_spec(project, "a", RoomSpec(sudo="sudoers")).sudo == sudo


def test_only_a_service_with_a_way_out_gets_the_network_and_secrets():
    def on(*names):
        networks = dict.fromkeys(names, ServiceNetwork())
        return Service(image="a", networks=networks, environment={"KEY": "file"})

    project = Project(
        services={"both": on("inner", "outer"), "inside": on("inner"), "none": on()},
        networks={"inner": ProjectNetwork(internal=True), "outer": ProjectNetwork()},
    )
    shared = RoomSpec(network=Network(), secrets={"KEY": Secret("made-up", ["example.com"])})
    specs = [services.room_spec(project, name, shared) for name in project.services]
    assert [(spec.network, list(spec.secrets), spec.env) for spec in specs] == [
        (Network(), ["KEY"], {}),
        (None, [], {"KEY": "file"}),
        (None, [], {"KEY": "file"}),
    ]


@pytest.mark.parametrize(
    ("condition", "restart", "config", "cause"),
    [
        ("service_healthy", "no", IMAGE, "has no health check"),
        ("service_completed_successfully", "no", ImageConfig(), "has no command"),
        ("service_completed_successfully", "always", IMAGE, "never ends"),
    ],
)
def test_a_condition_that_could_never_hold_is_refused(condition, restart, config, cause):
    waiting = Service(image="a", depends_on={"b": Dependency(condition=condition)})
    project = Project(services={"a": waiting, "b": Service(image="b", restart=restart)})
    with pytest.raises(InvalidRequestError, match=f"but b {cause}"):
        services.check_conditions(project, {"a": IMAGE, "b": config})


@pytest.mark.parametrize(
    ("keys", "spec", "message"),
    [
        ({"build": ServiceBuild(context="/")}, RoomSpec(), "has a build"),
        ({"stop_signal": "SIGNONE"}, RoomSpec(), "not a signal"),
        ({"labels": {"mcp:workbench": "default"}}, RoomSpec(), "has a colon"),
        ({}, RoomSpec(entrypoint=True), "no option 'entrypoint'"),
    ],
)
def test_the_engine_ignores_nothing(keys, spec, message):
    with pytest.raises(InvalidRequestError, match=message):
        services.check_request(Project(services={"a": Service(image="a", **keys)}), spec)


def test_a_wall_without_private_networks_runs_only_services_with_no_peer():
    def project(*names):
        service = Service(image="a", networks={"default": ServiceNetwork()})
        networks = {"default": ProjectNetwork()}
        return Project(services=dict.fromkeys(names, service), networks=networks)

    wall = Capabilities(name="plain", strength=1, private_networks=False)
    assert services.members(project("a"), wall) == {}
    with pytest.raises(UnsupportedError, match="plain wall has no private networks"):
        services.members(project("a", "b"), wall)


def test_a_stop_leaves_time_for_what_a_service_depends_on():
    needs = {"edge": ["web", "db"], "web": ["api"], "api": ["db"], "db": [], "apart": []}
    lot = {
        name: Service(image="a", depends_on=dict.fromkeys(others, Dependency()))
        for name, others in needs.items()
    }
    shares = services.stop_shares(Project(services=lot))
    assert shares == {"edge": 0.25, "web": 0.5, "api": 0.75, "db": 1, "apart": 1}


def test_a_file_cannot_have_the_host_probe_without_a_pause():
    check = HealthCheck(test=(), interval=1e-9, start_interval=1e-9, start_period=1, retries=99)
    schedule = HealthSchedule(check)
    assert min(schedule.after_failure(time, time) for time in (0, 2)) > 0.009


def test_restart_policies():
    def verdicts(**keys):
        cases = [(0, 0), (1, 1), (1, 2)]  # the exit code, and the restarts so far
        return [services.should_restart(Service(image="a", **keys), *case) for case in cases]

    assert verdicts() == [False, False, False]
    assert verdicts(restart="always") == verdicts(restart="unless-stopped") == [True] * 3
    assert verdicts(restart="on-failure") == [False, True, True]
    assert verdicts(restart="on-failure", max_restarts=2) == [False, True, False]


def test_health_takes_so_many_failures_in_a_row_and_one_success():
    history, seen = HealthHistory(HealthCheck(test=("CMD", "true"), retries=2)), []
    for passed in (False, True, False, False, False, True):
        history.add(passed=passed)
        seen.append(history.is_healthy)
    assert seen == [True, True, True, False, False, True]


def test_groups_of_rooms_under_a_cap_all_get_their_turn():
    admission, policy = Admission(100), TenantPolicy(max_rooms=5, queue=64, queue_seconds=3600)

    async def run_stack():
        await admission.enter("t", policy, 3)
        assert admission.total == 3
        await asyncio.sleep(0)
        for _ in range(3):
            admission.leave("t")

    async def main():
        await asyncio.gather(*(run_stack() for _ in range(64)))
        with pytest.raises(ForbiddenError, match="needs 6 rooms at once"):
            await admission.enter("t", policy, 6)
        await admission.enter("t", None, 99)
        with pytest.raises(TooManyRoomsError):
            await admission.enter("t", None, 2)
        assert admission.total == 99

    asyncio.run(main())


def test_a_lone_service_has_a_network_only_if_it_asks_for_a_place_on_one():
    def members(*places):
        lot = {f"s{n}": Service(image="a", networks={"n": place}) for n, place in enumerate(places)}
        return services.members(Project(services=lot, networks={"n": ProjectNetwork()}), BASE)

    assert not members(ServiceNetwork())
    assert members(ServiceNetwork(aliases=("other",))).keys() == {"s0"}
    assert members(ServiceNetwork(), ServiceNetwork()).keys() == {"s0", "s1"}
