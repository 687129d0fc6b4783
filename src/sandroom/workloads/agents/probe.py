"""Checks that a repository can be read, before the slow install of an agent."""

from msgspec.structs import replace

from sandroom.api.agents import GIT_TOKEN, Remote, RepositoryError, Site
from sandroom.api.operations.agents import CheckRepository
from sandroom.api.operations.logs import ListEvents
from sandroom.api.operations.rooms import Exec
from sandroom.api.settings import printable
from sandroom.api.specs import Network, RoomSpec
from sandroom.api.tenants import Tenant
from sandroom.rooms.factory import RoomFactory
from sandroom.rooms.features import commands
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.run_store import RunStore

_TIMEOUT = 30
# git's first request. The room has no image yet, and so perhaps no git.
_ASK_FOR_REFS = """
import base64, sys, urllib.error, urllib.parse, urllib.request

url, login = sys.argv[1] + "/info/refs?service=git-upload-pack", sys.argv[2]
basic = "Basic " + base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
for headers in [{}, {"Authorization": basic}][: 1 + bool(login)]:
    try:
        request = urllib.request.Request(url, headers={"User-Agent": "git/2", **headers})
        with urllib.request.urlopen(request) as reply:
            sys.exit("It is a web page." if reply.read(64).lstrip()[:1] == b"<" else 0)
    except urllib.error.HTTPError as error:
        why = f"Its server answered {error.code} {error.reason}."
    except OSError as error:
        sys.exit(str(error))
sys.exit(why)
"""


async def refusals(store: RunStore, room: LinuxRoom, site: Site, since: float) -> list[str]:
    """Lists why the proxy refused requests to the site. Clients seldom pass its reason on."""
    recent = ListEvents(room=room.id, type="network", limit=200, since=since)
    events = await store.events(room.tenant, recent)
    found = []
    for event in events:
        if event.type in ("network.denied", "network.failed"):
            reason, rule = str(event.detail.get("reason")), event.detail.get("rule")
            if site.host in f"{event.detail.get('target')} {reason}":
                found.append(f"{reason} The missing network rule is '{rule}'." if rule else reason)
    return found


async def repository_error(
    store: RunStore, room: LinuxRoom, site: Site, since: float, why: str
) -> RepositoryError:
    if reasons := await refusals(store, room, site, since):
        why = reasons[-1]
    return RepositoryError(f"Cannot read {site.url()}: {printable(why.strip()[-600:])}")


async def check_repository(
    factory: RoomFactory, store: RunStore, tenant: Tenant, op: CheckRepository
) -> None:
    remote, extra = Remote.of(op.repo, op.git_token), op.network or Network()
    network = replace(extra, allow=(*remote.rules, *extra.allow), registries=False)
    secrets = {GIT_TOKEN: remote.token} if remote.token else {}
    wall = factory.linux_wall(tenant, op.wall, "run an agent")
    spec = RoomSpec(wall=wall, network=network, secrets=secrets)
    if tenant.policy:
        tenant.policy.check_network(network)
    room = (await factory.create(tenant, spec)).room
    try:
        assert isinstance(room, LinuxRoom)
        login = remote.login(room.env.get(GIT_TOKEN, ""))
        argv = ["python3", "-Ic", _ASK_FOR_REFS, remote.site.url(), login]
        done = await commands.execute(room, Exec(room=room.id, command=argv, timeout=_TIMEOUT))
        if not done.ok:
            why = done.stderr or f"It did not answer in {_TIMEOUT} s."
            raise await repository_error(store, room, remote.site, 0, why)
    finally:
        await room.close()
