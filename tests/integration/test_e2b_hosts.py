"""E2B_DOMAIN, get_host and signed URLs. No name is looked up: each is only a request's Host."""

import os
import ssl
from contextlib import suppress

import httpx2
import pytest
import trustme
from e2b import Sandbox, SandboxException
from e2b_code_interpreter import Sandbox as Interpreter
from support import eventually, unused_port
from support.e2b import Tunnel, start_echo, tenant  # noqa: F401
from support.server import Served, access

import sandroom

pytestmark = pytest.mark.family("e2b")

# ruff: noqa: F811
TOKEN = "E2B-Traffic-Access-Token"


@pytest.fixture
def visit(served):
    http = served.http("")

    def get(sandbox, port=8000, path="/", **headers):
        return http.get(path, headers={"Host": sandbox.get_host(port), **headers})

    return get


def test_the_sdks_need_only_a_domain(tmp_path, monkeypatch):
    authority, port = trustme.CA(), unused_port()
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    chain = authority.issue_cert("*.sandboxes.invalid").private_key_and_cert_chain_pem
    chain.write_to_path(tmp_path / "cert.pem")
    domain = f"sandboxes.invalid:{port}"
    flags = ["--tls-cert", tmp_path / "cert.pem", "--preview-url", f"https://*.{domain}"]
    with Served(*flags, port=port) as served, Tunnel(port) as tunnel:
        monkeypatch.delenv("E2B_API_URL"), monkeypatch.delenv("E2B_SANDBOX_URL")
        monkeypatch.setenv("E2B_DOMAIN", domain), monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
        sandbox = start_echo(Interpreter.create(proxy=tunnel.url))
        assert sandbox.run_code("6 * 7", context=sandbox.create_code_context()).text == "42"
        names = ["api", *(f"{own}-{sandbox.sandbox_id}" for own in (49983, 49999))]
        assert tunnel.hosts == {f"{name}.{domain}" for name in names}

        trusting = ssl.create_default_context(cafile=ca_file)
        http, page = (
            served.http("", verify=trusting, proxy=tunnel.url),
            {"Origin": "https://a.test"},
        )
        assert http.get(f"https://{sandbox.get_host(8000)}").json()["host"] == sandbox.get_host(
            8000
        )
        url = sandbox.upload_url("up")
        assert http.options(url, headers=page).headers["Access-Control-Allow-Origin"] == "*"
        assert http.post(url, headers=page, files={"file": b"<p>"}).is_success
        got = http.get(sandbox.download_url("up"), headers=page)
        assert (got.text, got.headers["Content-Type"]) == ("<p>", "application/octet-stream")
        assert got.headers["X-Content-Type-Options"] == "nosniff"

        # These names share a site with sandboxes' pages, so they have nothing but E2B's routes.
        key = {"Authorization": f"Bearer {os.environ['E2B_API_KEY']}"}
        for name in names:
            for path in ("/", "/api/rooms"):
                assert http.get(f"https://{name}.{domain}{path}", headers=key).status_code == 404
        listing, own_page = f"https://api.{domain}/v2/sandboxes", sandbox.get_host(8000)
        assert http.get(listing, headers=key).is_success
        assert http.get(listing, headers=key | {"Origin": f"https://{own_page}"}).status_code == 403
        assert sandbox.kill() and not sandbox.is_running()
        assert not served.logged("failure")


def test_ports_are_public_until_the_key_that_opened_them_ends(served, visit):
    sandbox = start_echo(Sandbox.create())
    assert sandbox.get_host(80) == f"80-{sandbox.sandbox_id}.localhost:{served.port}"
    assert visit(sandbox).headers["Set-Cookie"] == "a=1" and visit(sandbox, 8001).is_success
    assert visit(sandbox, 8002).status_code == 502 and visit(sandbox, 49983).status_code == 404
    by_header = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    assert served.http("").get("/", headers=by_header).status_code == 501
    (fork,) = sandbox.fork()
    assert visit(fork, 8002).status_code == 502
    fork.kill()
    assert visit(fork).status_code == 404
    sandbox.set_timeout(60)
    access().revoke(os.environ["E2B_API_KEY"])
    eventually(lambda: visit(sandbox).status_code == 403)


def test_a_private_sandbox_needs_its_own_token_and_never_sees_it(visit):
    network = {"allow_public_traffic": False, "expose_localhost_ports": False}
    network["mask_request_host"] = "app:${PORT}"
    sandbox, other = start_echo(Sandbox.create(network=network)), Sandbox.create()
    sandbox.update_network({})
    assert sandbox.get_info().network == network
    own = sandbox.traffic_access_token
    for wrong in ("", other.traffic_access_token, own[:-32] + "0" * 32, own[:-33]):
        assert visit(sandbox, **{TOKEN: wrong}).status_code == 403
    seen = visit(sandbox, **{TOKEN: own}).json()
    assert seen["host"] == "app:8000" and own not in str(seen)
    assert visit(sandbox, 8001, **{TOKEN: own}).status_code == 502
    assert visit(sandbox.fork()[0]).status_code == 403


def test_ports_need_the_doors_scope_whatever_the_labels_say(served, tenant, visit):
    name = f"t{os.urandom(4).hex()}"
    full = served.token(name, allow=(), registries=False)
    narrow = served.token(name, scopes=["rooms", "exec", "files"])
    with pytest.raises(SandboxException, match="'doors' scope"):
        Sandbox.create(api_key=narrow, network={"allow_public_traffic": True})
    http = served.http(narrow)
    with Sandbox.create(api_key=full) as public, Sandbox.create(api_key=narrow) as closed:
        token = closed.traffic_access_token
        assert visit(public).status_code == 502
        assert visit(closed).status_code == visit(closed, **{TOKEN: token}).status_code == 403
        copied = http.get(f"/api/rooms/{public.sandbox_id}").json()["labels"]["e2b:public"]
        for label in (copied, "True", token[:-33]):
            changed = {"labels": {"e2b:public": label}}
            assert http.post(f"/api/rooms/{closed.sandbox_id}/labels", json=changed).is_success
            assert visit(closed).status_code == 403
    with sandroom.Room(client=served.client(full)) as room:
        assert http.get("/", headers={"Host": f"80-{room.id}.localhost"}).status_code == 404


def test_a_pause_cuts_traffic_off_and_traffic_can_resume(served, visit):
    sandbox = start_echo(Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}))
    http, link = served.http(os.environ["E2B_API_KEY"]), f"/api/rooms/{sandbox.sandbox_id}"
    host = {"Host": sandbox.get_host(8000)}
    with served.http("").stream("GET", "/endless", headers=host) as reply:
        lines = reply.iter_lines()
        assert next(lines) == "more" and sandbox.pause()
        with suppress(httpx2.RemoteProtocolError):
            list(lines)
    assert http.get(link).json()["state"] == "sleeping"
    assert visit(sandbox).is_success and sandbox.is_running()
    sandbox.pause(mode="filesystem")
    assert visit(sandbox).status_code == 502 and http.get(link).json()["state"] == "sleeping"


def test_a_signed_url_does_one_thing(served, needs_root_user):
    http, name = served.http(""), f"t{os.urandom(4).hex()}"
    first, second = served.token(name, allow=(), registries=False), served.token(name)
    with Sandbox.create(api_key=first) as other, Sandbox.create(api_key=first) as sandbox:
        other.files.write("a ü", "another's")
        upload, url = sandbox.upload_url("a ü"), sandbox.download_url("a ü", None, 600)
        as_root = {"Authorization": "Basic cm9vdDo="}
        assert http.post(upload, files={"file": b"mine"}, headers=as_root).is_success
        assert http.get(url).text == "mine" and sandbox.files.get_info("a ü").owner == "user"
        for wrong in (
            upload,
            url.replace("path=a", "path=b"),
            url.replace("expiration=", "expiration=1"),
            url.partition("&signature_exp")[0],
            url.partition("&signature")[0],
            f"{url}&username=root",
            sandbox.download_url("a ü", None, -10),
        ):
            assert http.get(wrong).status_code == 401
        assert http.post(url, content=b"changed").status_code == 401
        assert http.get(url, headers={"E2b-Sandbox-Id": other.sandbox_id}).status_code == 401
        later = Sandbox.connect(sandbox.sandbox_id, api_key=second).download_url("a ü")
        assert http.get(later).text == "mine"
        access().revoke(second)
        eventually(lambda: http.get(later).status_code == 401)
        assert http.get(url).text == "mine"
