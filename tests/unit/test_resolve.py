"""What a request for a room is granted, and the states that the room then passes through."""

import itertools

import pytest

import sandroom
from sandroom import Limits, Mount, Secret
from sandroom.api.checkpoints import Checkpoint, HostState, Shape
from sandroom.api.images import Contents
from sandroom.api.settings import Settings
from sandroom.api.specs import RoomSpec
from sandroom.api.tenants import Tenant, TenantPolicy
from sandroom.rooms.lifecycle import Event, Lifecycle, Phase
from sandroom.rooms.resolve import resolve
from sandroom.storage.catalog import SnapshotRecord
from sandroom.walls.catalog import WALLS, default_wall


def granted(spec=None, default="container", origin=None, defaults=None, **policy):
    tenant = Tenant("t", TenantPolicy(**policy) if policy else None)
    return resolve("rm-1", tenant, spec or RoomSpec(), WALLS[default], origin, defaults)


@pytest.mark.parametrize(
    ("asked", "default", "permitted", "chosen"),
    [
        (None, "gvisor", None, "gvisor"),
        ("container", "gvisor", None, "container"),
        (None, "container", ("isolate", "microvm"), "microvm"),
        (None, "gvisor", ("container", "microvm"), "microvm"),
        (None, "gvisor", ("container", "gvisor"), "gvisor"),
    ],
)
def test_the_wall_that_is_chosen(asked, default, permitted, chosen):
    record = granted(RoomSpec(wall=asked), default, walls=permitted)
    assert record.wall.name == record.spec.wall == chosen


@pytest.mark.parametrize(
    ("asked", "default"), [(None, "gvisor"), ("gvisor", "container"), (None, "microvm")]
)
def test_a_tenant_never_falls_back_to_a_weaker_wall(asked, default):
    with pytest.raises(sandroom.ForbiddenError, match=f"may not use the {asked or default} wall"):
        granted(RoomSpec(wall=asked), default, walls=("container", "isolate"))


@pytest.mark.parametrize("name", ["isolate", "gvsior"])
def test_the_default_wall_must_run_programs(name):
    with pytest.raises(sandroom.InvalidRequestError, match=f"SANDROOM_WALL cannot be '{name}'"):
        default_wall(Settings(wall=name))


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (RoomSpec(seed=0), "container wall has no seed"),
        (RoomSpec(wall="isolate", packages=("six",)), "isolate wall has no packages"),
        (RoomSpec(wall="microvm", mounts=(Mount("/a", "/a", True),)), "no writable mounts"),
        (RoomSpec(limits=Limits(gas=5)), "Only an isolate can count gas"),
    ],
)
def test_what_a_wall_lacks_is_refused(spec, words):
    with pytest.raises(sandroom.SandroomError, match=words):
        granted(spec)


def test_a_default_gives_way_to_a_ceiling_and_a_stated_limit_does_not():
    ceilings, defaults = Limits(memory="256MiB"), {"memory": 2 << 30, "cpus": None, "disk": 1 << 20}
    assert granted(limits=ceilings).quota.memory == 256 << 20
    quota = granted(RoomSpec(limits=Limits(disk="2MiB")), defaults=defaults, limits=ceilings).quota
    assert (quota.memory, quota.cpus, quota.disk) == (256 << 20, 4, 2 << 20)
    assert granted(defaults=defaults).quota.cpus is None
    with pytest.raises(sandroom.ForbiddenError, match="ceiling of 256MiB"):
        granted(RoomSpec(limits=Limits(memory="1GiB")), limits=ceilings)


def test_a_snapshot_keeps_its_wall_and_the_shape_of_its_memory():
    base, whole = Contents(), Contents(layers=("a" * 64,))
    shape = Shape(
        memory=64 << 20,
        cpus=None,
        processes=9,
        disk=1 << 30,
        mounts=[],
        writable_usr=False,
        preload=(),
    )
    checkpoint = Checkpoint(
        parts={},
        base=base,
        shape=shape,
        versions={},
        next_stream=1,
        host_state=HostState(processes=[], runners=[], spare_runner=0, injected_files=[]),
    )
    saved = SnapshotRecord(name="s", room="", wall="gvisor", contents=whole, checkpoint=checkpoint)

    record = granted(origin=saved)
    assert (record.wall.name, record.contents, record.origin) == ("gvisor", base, saved)
    assert (record.quota.memory, record.quota.cpus, record.quota.processes) == (64 << 20, None, 9)
    for spec in (RoomSpec(files_only=True), RoomSpec(wall="container")):
        record = granted(spec, origin=saved)
        assert (record.contents, record.origin.checkpoint) == (whole, None)
    with pytest.raises(sandroom.SnapshotError, match=r"another limits\.memory"):
        granted(RoomSpec(limits=Limits(memory="1GiB")), origin=saved)
    with pytest.raises(sandroom.InvalidRequestError, match="cannot start on the isolate wall"):
        granted(RoomSpec(wall="isolate"), origin=saved)


def test_a_snapshot_from_an_unknown_wall_starts_on_one_that_is_named():
    saved = SnapshotRecord(name="s", room="", wall="newer", contents=Contents())
    assert granted(RoomSpec(wall="container"), origin=saved).wall.name == "container"
    with pytest.raises(sandroom.InvalidRequestError, match="no wall 'newer'"):
        granted(origin=saved)


def test_a_record_shows_no_secret():
    secrets = {"TOKEN": Secret("canary-1", ["a.example"])}
    packages = ("a @ https://me:canary-2@a.example/a.whl",)
    spec = RoomSpec(secrets=secrets, packages=packages, env={"K": "canary-3"})
    assert "TOKEN" in repr(granted(spec)) and "canary" not in repr(granted(spec))


def test_a_room_closes_once_and_never_wakes_afterwards():
    for events in itertools.product(Event, repeat=4):
        lifecycle = Lifecycle(Phase.RUNNING)
        moves = [event for event in events if lifecycle.apply(event)]
        if Event.RELEASE in moves:  # it is another process's now
            assert moves[-1] is Event.RELEASE and lifecycle.state == "sleeping"
            continue
        assert moves.count(Event.CLOSE) == (Event.CLOSE in events)
        assert (lifecycle.state == "closed") == (Event.CLOSE in events)
        if Event.CLOSE in moves:
            assert moves[moves.index(Event.CLOSE) + 1 :] in ([], [Event.TORN_DOWN])
        assert (lifecycle.phase is Phase.GONE) == (Event.TORN_DOWN in moves)
