"""Where a stack's binds and volumes go, which settings are refused, and the kept format."""

import io
import shutil
import tarfile
from contextlib import ExitStack

import pytest
from msgspec.structs import replace
from support import PROJECT

from sandroom import ConflictError, InvalidRequestError, StoreError
from sandroom.api.compose import Project, Service, ServiceMount, Ulimit
from sandroom.api.service_settings import GRANTED_CAPABILITIES, dropped_capabilities
from sandroom.api.settings import Settings
from sandroom.api.volumes import VolumeOptions, host_mounts
from sandroom.sdk.compose.binds import pack_binds, plan_binds
from sandroom.storage import kept_volumes
from sandroom.walls.container.plan import ROOT_CAPABILITIES
from sandroom.walls.container.sources import owner_ranges
from sandroom.workloads.compose.live_binds import LiveBinds
from sandroom.workloads.compose.options import place_mounts


def bind(source, target, **keys):
    return ServiceMount(type="bind", source=str(source), target=target, **keys)


def project(*mounts, **keys):
    return Project(services={"app": Service(image="host", volumes=mounts, **keys)})


def copied(bound, write_paths=()):
    return pack_binds(
        bound, plan_binds(bound, is_local=True, copy_binds=True, write_paths=write_paths)
    )


def names_in(blob):
    return tarfile.open(fileobj=io.BytesIO(b"".join(blob.read()))).getnames()


def test_nested_binds_share_one_copy_and_a_granted_folder_is_not_sent(tmp_path):
    for path in ("src/main.py", "data/large", "src-other/file"):
        (tmp_path / "app" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "app" / path).touch()
    top = tmp_path / "app"
    bound = project(bind(top / "src", "/src"), bind(top, "/app"), bind(top / "data/large", "/f"))
    options, (blob,) = copied(bound, [top / "data"])
    assert "data/src/main.py" in names_in(blob) and "data/data" in names_in(blob)
    assert "data/data/large" not in names_in(blob)
    placed = [(p.mount.target, p.folder, p.path) for p in place_mounts(bound, options)["app"]]
    assert placed == [("/src", ".bind-0", "data/src"), ("/app", ".bind-0", "data")]
    live = {m.target: m.source for m in host_mounts(bound.services["app"], options)}
    assert live == {"/app/data": f"{top}/data", "/f": f"{top}/data/large"}


def test_no_write_is_dropped_unless_the_caller_asks_for_copies(monkeypatch):
    def plan(source, folder="/p", read_only=False, **options):
        bound = replace(project(bind(source, "/a", read_only=read_only)), folder=folder)
        found = plan_binds(bound, **{"is_local": True} | options)
        return list(found.copies), found.live_paths, found.guarded

    assert plan("/p/data") == ([], ("/p/data",), ("/p",))
    assert plan("/other", read_only=True) == ([], ("/other",), ("/p",))
    assert plan("/other/a", write_paths=["/other"]) == ([], ("/other",), ("/p", "/other"))
    assert plan("/p/data", is_local=False, read_only=True) == (["/p/data"], (), ())
    assert plan("/p/data", is_local=False, copy_binds=True) == (["/p/data"], (), ())
    monkeypatch.setenv("HOME", "/home/ann")
    for source, options in (
        ("/other", {}),
        ("/p/data", {"is_local": False}),
        ("/home/ann/data", {"folder": "/home/ann"}),
    ):
        with pytest.raises(InvalidRequestError, match=source) as caught:
            plan(source, **options)
        assert "copy_binds=True" in caught.value.hint


def test_a_guard_looks_only_where_a_service_writes_and_keeps_our_programs(tmp_path, monkeypatch):
    top, settings = tmp_path / "project", Settings.from_environment()
    (top / "data/bin").mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{top}/data/bin:/usr/bin:/bin")
    bound = replace(project(bind(top / "data", "/a")), folder=str(top))
    with LiveBinds(bound, plan_binds(bound, is_local=True)) as binds:
        binds.start(settings, ExitStack())
        assert [m.source for m in binds.guards if not m.writable] == [f"{top}/data/bin"]
        for name in (".envrc", "data/.envrc"):
            (top / name).touch()
    assert (top / ".envrc").exists() and not (top / "data/.envrc").exists()
    with pytest.raises(InvalidRequestError, match="could change SANDROOM_HOME"):
        binds.start(Settings(home=f"{top}/data/home"), ExitStack())


def test_a_grant_keeps_a_bind_read_only_and_stays_under_another_mount():
    service = project(
        bind("/a", "/ro", read_only=True),
        bind("/a", "/hidden"),
        ServiceMount(type="tmpfs", target="/hidden/b"),
        bind("/a/bc", "/sibling"),
    ).services["app"]
    mounts = host_mounts(service, VolumeOptions(live_paths=("/a/b",)))
    assert [(m.source, m.target, m.writable) for m in mounts] == [("/a/b", "/ro/b", False)]


def test_a_grant_or_a_bind_that_leads_nowhere_is_an_error(tmp_path):
    with pytest.raises(InvalidRequestError, match="No service binds"):
        copied(project(bind(tmp_path / "a", "/a", create_host_path=True)), [tmp_path / "b"])
    with pytest.raises(InvalidRequestError, match="was not sent"):
        place_mounts(project(bind("/etc", "/a")), VolumeOptions())
    options, blobs = copied(project(bind(tmp_path / "a", "/a", create_host_path=True)))
    assert (list(options.copies.values()), blobs, list(tmp_path.iterdir())) == ([None], [], [])


@pytest.mark.parametrize(
    "keys",
    [
        {"cap_add": ("SYS_ADMIN",)},
        {"cap_add": ("ALL",)},
        {"cap_drop": ("NET_RAWW",)},
        {"ulimits": {"fsize": Ulimit(soft=1, hard=1)}},
        {"sysctls": {"net.ipv4.ip_forward": "1"}},
        {"sysctls": {"net.core.somaxconn": "1\n2"}},
        {"group_add": ("70000",)},
    ],
    ids=str,
)
def test_a_setting_that_no_room_can_have_is_refused_by_name(keys):
    with pytest.raises(InvalidRequestError, match=f"services.app.{min(keys)}"):
        project(**keys)


def test_capabilities_are_dropped_as_in_docker():
    assert ROOT_CAPABILITIES.keys() == GRANTED_CAPABILITIES
    assert dropped_capabilities(["ALL"], ["CHOWN"]) == GRANTED_CAPABILITIES - {"CHOWN"}
    assert dropped_capabilities(["KILL", "MKNOD", "SETUID"], ["SETUID"]) == {"KILL"}


@pytest.mark.parametrize("owner", [0, 10, 12, 13, 14, 19, 20])
@pytest.mark.parametrize("others", [range(10, 10), range(10, 11), range(10, 20)])
def test_a_mounts_owner_becomes_the_user_and_no_id_is_mapped_twice(owner, others):
    ranges = owner_ranges(owner, 13, others)
    pairs = [(inside + n, outside + n) for inside, outside, count in ranges for n in range(count)]
    assert pairs == [(owner, 13), *((n, n) for n in others if n not in (owner, 13))]


def test_kept_volumes_open_from_their_sample_and_have_one_user_at_a_time(tmp_path):
    settings = Settings(home=str(tmp_path))
    with kept_volumes.locked(settings, "local", "shop") as kept:
        (folder,) = (tmp_path / "volumes").iterdir()
        # With another name, a later release would not find what this one has kept.
        assert folder.name == "ce65f7840cb7157bffba04c8"
        shutil.copy(PROJECT / "tests/formats/volumes-v1.json", folder / "volumes.json")
        assert kept.read().disk == "0123456789abcdef"
        with pytest.raises(ConflictError), kept_volumes.locked(settings, "local", "shop"):
            pass
        with kept_volumes.locked(settings, "other", "shop") as others:
            assert others.read() is None
    (folder / "volumes.json").write_text('{"format": 2}')
    with pytest.raises(StoreError), kept_volumes.locked(settings, "local", "shop") as kept:
        kept.remove()
    assert list((tmp_path / "volumes").iterdir()) == [folder]
