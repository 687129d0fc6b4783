"""Pulls, uploads, and what tenants may do with them."""

import asyncio
import base64
import hashlib
import json
import os
import tarfile
import time
from pathlib import Path
from urllib.parse import parse_qsl

import httpx2
import msgspec
import pytest
import trustme
from support import cli
from support.images import Blobs, TokenIssuer, busybox_layer, call, entry, layout, registry, sh, tar
from support.server import Served

import sandroom
from sandroom import AsyncRoom, Image, ImageError, Limits, Network, Room
from sandroom.api import images as model
from sandroom.api.errors import ForbiddenError
from sandroom.api.operations import images as ops
from sandroom.api.operations.uploads import MAX_CHUNK, WriteUpload
from sandroom.api.tenants import TenantPolicy
from sandroom.storage import cache

pytestmark = pytest.mark.family("image")

LOGIN = {"username": "bot", "password": "made-up"}
BASIC = f"Basic {base64.b64encode(b'bot:made-up').decode()}"
HTPASSWD = "bot:$2b$04$zHPHC0NtgeihbUy/92d72ujewvlMeAnwAtsq0hWBYpY16cdG2EivK\n"


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("registry") / "storage"


@pytest.fixture(scope="module")
def address(storage):
    with registry(storage) as started:
        yield started


@pytest.fixture
def push(address):
    """Each image is new, so that no layer of it is known."""

    def push(name, *lower):
        blobs, text = Blobs(), os.urandom(8).hex()
        foreign = blobs.image(tar(entry("text", "foreign")), architecture="s390x")
        top = blobs.index(foreign, blobs.image(*lower, tar(entry("text", text)), Env=["A=b"]))
        blobs.push(address, *name.split(":"), top)
        return text.encode(), top["digest"]

    return push


def text_of(image):
    with Room(image=image) as room:
        return room.read_file("/text")


@pytest.fixture
def front(address, servers):
    """A server that passes requests on to the registry, unless `change` answers."""

    def start(change=lambda request, body: None, **options):
        def respond(request):
            accept = {"Accept": request.headers["Accept"]}
            real = httpx2.get(f"http://{address}{request.path}", headers=accept, trust_env=False)
            return change(request, real.content) or (real.status_code, {}, real.content)

        server = servers.start(respond, name="127.0.0.1", **options)
        server.address = server.rule
        return server

    return start


def test_a_tag_is_pulled_once_and_a_digest_is_pinned(push, front, restart):
    server, (first, pinned) = front(), push("team/app:v1", busybox_layer())
    image = Image.from_registry(f"{server.address}/team/app:v1")
    with Room(image=image.run("echo $A > a")) as room:
        assert sh(room, "cat a /text") == f"b\n{first.decode()}"
    assert sandroom.events(type="image.pull")[-1].detail["reference"].endswith("/team/app:v1")
    second, _ = push("team/app:v1", busybox_layer())
    server.requests.clear()
    assert text_of(image) == first and not server.requests
    assert text_of(image.build(rebuild=True).id) == second
    assert sum("/blobs/" in request.path for request in server.requests) == 2  # with no busybox
    assert text_of(Image.from_registry(f"{server.address}/team/app@{pinned}")) == first
    with pytest.raises(sandroom.NotFoundError, match="team/app:v9"):
        Image.from_registry(f"{server.address}/team/app:v9").build()
    restart(offline=1)
    server.requests.clear()
    assert text_of(image) == second
    with pytest.raises(ImageError, match="SANDROOM_OFFLINE"):
        image.build(rebuild=True)
    assert not server.requests


def test_another_registry_takes_the_place_of_docker_hub(push, address, restart, tmp_path):
    text, _ = push("library/bare:3.12")
    restart(registry=address)
    (tmp_path / "Dockerfile").write_text("FROM bare:3.12")
    assert text_of(Image.from_dockerfile(tmp_path)) == text
    assert text_of(Image.from_registry("docker.io/bare:3.12")) == text


def test_basic_auth(push, storage, tmp_path, home):
    text, _ = push("basic:v1")
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    with registry(storage, {"htpasswd": {"realm": "t", "path": f"{tmp_path}/htpasswd"}}) as locked:
        reference = f"{locked}/basic:v1"
        for login, why in (({}, "needs a login"), (LOGIN | {"password": "no"}, "may not pull")):
            with pytest.raises(ForbiddenError, match=why):
                Image.from_registry(reference, **login).build()
        done = cli("image", "import", reference, "--username", "bot", input="made-up\r\n")
    assert done.stdout == f"{reference}\n" and text_of(reference) == text
    assert not any(b"made-up" in path.read_bytes() for path in Path(home).glob("depot/*/*/*.json"))


def test_token_auth(push, storage, servers, tmp_path):
    issuer = TokenIssuer(tmp_path, BASIC)
    texts = [push(f"{name}:v1")[0] for name in ("public", "private")]
    with registry(storage, issuer.auth(servers.start(issuer, name="127.0.0.1").url)) as at:
        assert text_of(Image.from_registry(f"{at}/public:v1")) == texts[0]
        with pytest.raises(ForbiddenError, match="needs a login"):
            Image.from_registry(f"{at}/private:v1").build()
        assert text_of(Image.from_registry(f"{at}/private:v1", **LOGIN)) == texts[1]


def test_a_redirect_is_followed_without_the_login(push, front):
    text, _ = push("moved:v1")
    store = front(tls=True)

    def guard(request, body):
        if request.headers["Authorization"] != BASIC:
            return 401, {"WWW-Authenticate": 'Basic realm="t"'}, b""
        return "/blobs/" in request.path and (307, {"Location": store.url + request.path}, b"")

    assert (
        text_of(Image.from_registry(f"{front(guard, tls=True).address}/moved:v1", **LOGIN)) == text
    )
    assert [request.headers["Authorization"] for request in store.requests] == [None, None]
    stranger = front(tls=True, authority=trustme.CA())
    with pytest.raises(ImageError, match="certificate verify failed"):
        Image.from_registry(f"{stranger.address}/moved:v1").build()


@pytest.fixture
def docker_login(tmp_path, monkeypatch):
    """Writes the caller's login file. The helper `test` knows the login, and counts its runs."""
    (folder := tmp_path / "docker").mkdir()
    answer = json.dumps({"Username": "bot", "Secret": "made-up"})
    helper = folder / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\necho >> {folder}/runs; echo '{answer}'")
    helper.chmod(0o755)
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def write(**file):
        (folder / "config.json").write_text(json.dumps(file))
        return folder

    return write


def needs_login(request, body):
    if request.headers["Authorization"] != BASIC:
        return 401, {"WWW-Authenticate": 'Basic realm="t"'}, b""
    return None


def test_dockers_logins_serve_a_dockerfile(push, front, docker_login, tmp_path):
    texts = push("base:v1", busybox_layer())[0], push("part:v1")[0]
    first, second = front(needs_login), front(needs_login)
    docker_login(auths={first.address: {"auth": BASIC[6:]}}, credHelpers={second.address: "test"})
    (tmp_path / "Dockerfile").write_text(
        f"FROM {first.address}/base:v1\nCOPY --from={second.address}/part:v1 /text /part"
    )
    with Room(image=Image.from_dockerfile(tmp_path)) as room:
        assert (room.read_file("/text"), room.read_file("/part")) == texts
    with pytest.raises(ForbiddenError, match="may not pull"):  # a stated login is the only one
        Image.from_registry(f"{first.address}/part:v1", username="bot", password="no").build()
    stranger = front(needs_login)
    with pytest.raises(ForbiddenError, match="needs a login"):
        Image.from_registry(f"{stranger.address}/part:v1").build()
    assert not any(request.headers["Authorization"] for request in stranger.requests)


def test_a_helper_is_needed_only_once_a_registry_refuses(push, front, docker_login):
    push("helped:v1")
    runs = docker_login(credsStore="test") / "runs"
    Image.from_registry(f"{front().address}/helped:v1").build()
    assert not runs.exists()
    private = Image.from_registry(f"{front(needs_login).address}/helped:v1")
    assert private.build() == private.build() and runs.read_text() == "\n"
    docker_login(credsStore="absent-in-tests")
    with pytest.raises(ForbiddenError, match=r"needs a login\. .*-absent-in-tests is not on PATH"):
        private.build(rebuild=True)


def test_all_who_wait_for_a_private_image_get_it(push, front, docker_login):
    text, server = push("crowd:v1")[0], front(needs_login)
    docker_login(credsStore="test")

    async def read():
        async with AsyncRoom(image=Image.from_registry(f"{server.address}/crowd:v1")) as room:
            return await room.read_file("/text")

    async def main():
        return await asyncio.gather(read(), read(), read())

    assert asyncio.run(main()) == [text] * 3
    assert sum("/blobs/" in request.path for request in server.requests) == 2


@pytest.mark.parametrize("status", [403, 404, 429])
def test_an_identity_token_is_tried_after_any_refusal(push, front, servers, docker_login, status):
    push("oauth:v1")
    elsewhere = servers.start(name="127.0.0.1")

    def issue(request):
        form = dict(parse_qsl(request.body.decode()))
        if request.method == "GET":
            return b'{"token": "anonymous"}'
        assert (form["grant_type"], form["scope"]) == ("refresh_token", "repository:oauth:pull")
        answers = {
            "good": b'{"access_token": "member"}',
            "moved": (307, {"Location": elsewhere.url}, b""),
        }
        return answers.get(form["refresh_token"], (400, {}, b""))

    issuer = servers.start(issue, name="127.0.0.1")

    def guard(request, body):
        if not request.headers["Authorization"]:
            return 401, {"WWW-Authenticate": f'Bearer realm="{issuer.url}/token"'}, b""
        return request.headers["Authorization"] != "Bearer member" and (status, wait, b"")

    def pull(token):
        docker_login(auths={server.address: {"identitytoken": token}})
        return Image.from_registry(f"{server.address}/oauth:v1").build(rebuild=True)

    server, wait = front(guard), {"Retry-After": 3600}
    assert pull("good").base == "own"
    if status == 403:
        with pytest.raises(ForbiddenError, match="may not pull"):
            pull("stale")
        with pytest.raises(ImageError, match="token"):
            pull("moved")
        assert [(request.method, request.body) for request in elsewhere.requests] == [("GET", b"")]


def test_a_server_uses_only_the_callers_login(push, front, docker_login, new_home, monkeypatch):
    text, locked = push("library/theirs:v1")[0], front(needs_login)
    callers = docker_login(auths={locked.address: LOGIN})
    monkeypatch.setenv("SANDROOM_REGISTRY", locked.address)
    image = Image.from_registry("theirs:v1")
    with Served() as server:  # which has the same file, as its operator's
        tokens = [server.token(allow=(locked.address,)) for _ in range(2)]
        ann, bob = map(server.client, tokens)
        with Room(image=image, client=ann) as room:
            assert room.read_file("/text") == text
        monkeypatch.setenv("DOCKER_CONFIG", str(callers / "absent"))
        with pytest.raises(ForbiddenError, match="needs a login"):
            image.build(client=bob)
        with pytest.raises(sandroom.NotFoundError):
            Room(image=image.build(client=ann).id, client=bob)
        monkeypatch.setenv("DOCKER_CONFIG", str(callers))
        locked.requests.clear()
        image.build(client=bob)
        assert sum("/blobs/" in request.path for request in locked.requests) == 2
        written = [
            Path(server._log.name).read_text(),
            server.http(tokens[0]).get("/api/events").text,
        ]
    for pattern in ("depot/*/*/*.json", "runs/*/journal*", "store/*.db*"):
        written += [path.read_text("latin-1") for path in new_home.glob(pattern)]
    assert "image.pull" in written[1]
    assert not any("made-up" in text or BASIC[6:] in text for text in written)


@pytest.mark.parametrize(
    ("part", "answer", "message"),
    [
        (b'"layers"', lambda body: body + b" ", "manifest .* hash does not match"),
        (b'"rootfs"', lambda body: body + b" ", "configuration .* hash does not match"),
        (b"\x1f\x8b", lambda body: body[:-1] + b"?", "layer .* hash does not match"),
        (b"\x1f\x8b", lambda body: body + bytes(1 << 20), "layer .* hash does not match"),
        (b'"manifests"', lambda body: b" " * (5 << 20), "larger than 4 MiB"),
        (b'"manifests"', lambda body: b"<html>", "not an image's"),
        (b'"manifests"', lambda body: (302, {"Location": "v1"}, b""), "without end"),
        (b'"manifests"', lambda body: (302, {"Location": "file:///a"}, b""), "refused"),
    ],
)
def test_a_bad_answer_is_refused(push, front, part, answer, message):
    push("bad:v1")
    server = front(lambda request, body: part in body and answer(body))
    with pytest.raises(ImageError, match=message):
        Image.from_registry(f"{server.address}/bad:v1").build("bad")
    assert "bad" not in [image.name for image in Image.stored()]


def test_a_busy_registry_is_asked_again(push, front):
    text, answers = push("busy:v1")[0], [(503, {}, b"")]
    server = front(lambda request, body: body[:2] == b"\x1f\x8b" and answers and answers.pop())
    assert text_of(Image.from_registry(f"{server.address}/busy:v1")) == text and not answers


def upload(tenant, data):
    name = hashlib.sha256(data).hexdigest()
    assert call(tenant, WriteUpload(upload=name, size=len(data), data=data)).complete
    return name


def test_a_tenant_cannot_use_or_detect_what_another_has(tmp_path):
    layer = tar(entry("private", os.urandom(8)), format=tarfile.GNU_FORMAT)
    name = upload("ann", layer)
    take_in = ops.ImportImage(layers=(ops.Layer(name, name),))
    anns = call("ann", take_in).image
    call("ann", ops.BuildImage(base=anns.id, name="anns"))
    copy = ops.BuildImage(steps=(model.Copy(upload=name, target="/"),))
    assert call("ann", copy).image
    assert call("bob", take_in).missing == call("bob", copy).missing == (name,)
    assert call("bob", WriteUpload(upload=name, size=len(layer))).received == 0
    with pytest.raises(ImageError, match="hash does not match"):
        call("bob", ops.ImportImage(layers=(ops.Layer(upload("bob", b"other"), name),)))
    for image in ("anns", anns.id):
        steal = model.CopyFrom(image=image, sources=("/",), target="/")
        for op in (
            ops.GetImage(image=image),
            ops.RemoveImage(image=image),
            ops.BuildImage(base=image),
            ops.BuildImage(steps=(steal,)),
        ):
            with pytest.raises(sandroom.NotFoundError):
                call("bob", op)
    call("bob", ops.PruneImages())
    assert call("bob", ops.ListImages()) == [] and call("ann", ops.GetImage(image="anns"))


def test_an_upload_resumes_is_checked_is_bounded_and_expires(restart, home):
    restart(max_image_size="1MiB")
    data = os.urandom(600_000)
    whole = {"upload": hashlib.sha256(data).hexdigest(), "size": len(data)}
    for start, end, received in ((0, 10, 10), (99, 200, 10), (5, 20, 20), (20, None, len(data))):
        state = call("cy", WriteUpload(**whole, offset=start, data=data[start:end]))
        assert (state.received, state.complete) == (received, end is None)
    with pytest.raises(sandroom.ConflictError, match="does not have that hash"):
        call("cy", WriteUpload(upload="0" * 64, size=1, data=b"x"))
    second = WriteUpload(upload="1" * 64, size=600_000, data=b"x")
    with pytest.raises(sandroom.InvalidRequestError, match="too large"):
        call("cy", second)
    with pytest.raises(msgspec.ValidationError):
        call("cy", WriteUpload(upload="1" * 64, size=1 << 30, data=bytes(MAX_CHUNK + 1)))
    (kept,) = Path(home, "depot/uploads", cache.digest("cy")).iterdir()
    os.utime(kept, (0, time.time() - 3601))
    assert call("cy", second).received == 1 and not kept.exists()


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (tar(entry("../canary"), format=tarfile.GNU_FORMAT), "outside its root"),
        (tar(entry("a", bytes(9999)), format=tarfile.GNU_FORMAT)[:2000], "damaged"),
        (tar(entry("a" * 5000), format=tarfile.GNU_FORMAT), "damaged"),
        (b"no archive", "damaged"),
    ],
    ids=["dots", "cut", "long", "text"],
)
def test_a_bad_archive_to_copy_is_refused(archive, message):
    with pytest.raises(ImageError, match=message):
        call("di", ops.BuildImage(steps=(model.Copy(upload=upload("di", archive), target="."),)))


def test_a_tenants_terms_hold_for_pulls(push, front):
    push("terms:v1")
    store = front()
    server = front(
        lambda r, _: "/blobs/" in r.path and (307, {"Location": store.url + r.path}, b"")
    )
    pull = ops.PullImage(reference=f"{server.address}/terms:v1")
    by_name = ops.PullImage(reference=f"localhost:{server.server_port}/terms:v1")
    for op, allow in ((pull, ("*:*",)), (by_name, ("*:*",))):
        with pytest.raises(ForbiddenError):
            call("eve", op, TenantPolicy(allow=allow))
    assert not server.requests
    with pytest.raises(ForbiddenError, match=store.address):
        call("eve", pull, TenantPolicy(allow=(server.address,)))
    assert server.requests and not store.requests
    assert call("eve", pull, TenantPolicy(allow=(server.address, store.address))).base == "own"


def test_a_tenants_terms_hold_for_builds():
    def build(policy, *steps, **more):
        return call("fay", ops.BuildImage(steps=steps, **more), policy).image

    shut = TenantPolicy(allow=(), registries=False, max_images=1, limits=Limits(timeout=0.5))
    assert build(shut, model.Run(command="test -z $HTTP_PROXY"), name="one")
    assert build(shut, name="one")
    for steps, more, message in (
        ([model.Pip(packages=("six",))], {}, "registries"),
        ([model.Run(command="true", network=Network(["example.com"]))], {}, "example.com"),
        ([model.Run(command="true")], {"limits": Limits(disk="1TiB")}, "ceiling"),
        ([], {"name": "two"}, "its 1 images"),
    ):
        with pytest.raises(ForbiddenError, match=message):
            build(shut, *steps, **more)
    with pytest.raises(ImageError, match=r"limits\.timeout"):
        build(shut, model.Run(command="sleep 20"))
    with pytest.raises(sandroom.TooManyRoomsError):
        build(TenantPolicy(max_rooms=0, queue=0), model.Run(command="true"))


def test_the_same_calls_work_against_a_server(tmp_path):
    (tmp_path / "big").write_bytes(data := os.urandom(9 << 20))
    (tmp_path / "Dockerfile").write_text("FROM team/base:1\nCOPY big /\nRUN wc -c < big > size")
    with Served() as server:
        client = server.client(token := server.token())
        base = Image.from_oci(layout(tmp_path / "oci", busybox_layer()))
        built = base.build("team/base:1", client=client)
        with Room(image=Image.from_dockerfile(tmp_path), client=client) as room:
            assert int(room.read_file("/size")) == len(data)
        assert Image.stored(client=client) == [built] and not Image.stored(client=server.client())
        assert server.http(token).get(f"/api/images/{built.id}").json()["base"] == "own"
        assert server.http(token).get("/api/images/team%2Fbase:1").json()["id"] == built.id


def test_dockers_logins_serve_a_compose_file(push, front, docker_login, tmp_path):
    text, server = push("service:v1", busybox_layer())[0], front(needs_login)
    docker_login(credsStore="test")
    service = {"image": f"{server.address}/service:v1"}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"web": service}}))
    with sandroom.Compose(tmp_path / "compose.yaml") as services:
        assert services["web"].read_file("/text") == text
