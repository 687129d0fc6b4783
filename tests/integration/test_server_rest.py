import base64
import hashlib
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
from openapi_spec_validator import validate
from support import eventually, host_processes, run, unique_seconds
from support.server import Served

from sandroom import Limits
from sandroom.api.operations import table

pytestmark = pytest.mark.family("server")

CEILINGS = Limits(memory="128MiB", disk="32MiB", timeout=2)
EXAMPLES = 20 if os.environ.get("EVERY_CASE") else 3  # that are made up for each operation


@pytest.fixture
def http(served):
    return served.http()


@pytest.fixture
def path(http):
    """Of a new room."""
    created = http.post("/api/rooms")
    assert created.status_code == 201
    yield (path := f"/api/rooms/{created.json()['id']}")
    assert http.delete(path).status_code == 204


def error_of(response):
    assert {"code", "message", "hint"} <= response.json()["error"].keys()
    return response.status_code, response.json()["error"]["code"]


def test_the_log_accounts_for_every_wall_once_the_server_listens(served):
    (listening,) = served.logged("listening")
    unavailable = [entry["wall"] for entry in served.logged("wall.unavailable")]
    named = {*listening["walls"], *listening["walls_being_tried"], *unavailable}
    assert named == {"container", "gvisor", "microvm", "isolate"}


def test_what_needs_no_token(served):
    anyone = served.http("")
    assert anyone.get("/health").json() == {"status": "ok"}
    catalog = anyone.get("/api").json()
    assert (catalog["service"], catalog["status"]) == ("sandroom", "ok")
    assert {"container", "isolate"} <= set(catalog["walls"]) and catalog["limits"]["json_depth"]
    for name, link in catalog["links"].items():
        is_open = name in ("openapi", "health", "dashboard")
        assert anyone.get(link).status_code in ((200,) if is_open else (401, 405)), link
    for link in ("/nope", "/api/", "/api/rooms/x/nope", "/%00"):
        assert error_of(anyone.get(link)) == (404, "not_found")
    assert error_of(served.http().put(f"/api/rooms/x/ports/{'9' * 5000}"))[0] == 400
    assert error_of(anyone.patch("/api/rooms")) == (405, "method_not_allowed")


def test_every_operation_needs_a_token(served):
    for token in ("", "wrong", "sr_" + "0" * 48):
        http = served.http(token)
        for kind in table.operations():
            method, link = kind.route.replace("{port}", "1").split()
            assert error_of(http.request(method, link)) == (401, "unauthorized"), link


def test_commands_cells_and_processes(http, path):
    done = http.post(f"{path}/exec", json={"command": "cat; echo é >&2; exit 3", "stdin": "in"})
    assert done.json() | {"seconds": 0} == {
        "exit_code": 3,
        "stdout": "in",
        "stderr": "é\n",
        "truncated": False,
        "stopped_by": None,
        "seconds": 0,
        "denials": [],
    }
    binary = {"base64": base64.b64encode(b"\xff\x00").decode()}
    echoed = http.post(f"{path}/exec", json={"command": ["cat"], "stdin": binary}).json()
    assert (echoed["stdout"], echoed["stdout_bytes"]) == ("\ufffd\x00", binary)
    assert http.post(f"{path}/run", json={"code": "x = 6; x * 7"}).json()["value"] == 42
    process = http.post(f"{path}/processes", json={"command": "read a; echo got $a"}).json()
    http.post(f"{path}/processes/{process['id']}/input", json={"data": "it\n"})
    assert http.get(f"{path}/processes/{process['id']}/result").json()["stdout"] == "got it\n"
    assert http.get(f"{path}/usage").json()["cpu_seconds"] > 0


def test_one_shot_runs_leave_no_room(http):
    files = {"a.txt": "one\ntwo\n"}
    for request, field, expected in [
        ({"code": "len(open('a.txt').read())", "files": files}, "value", 8),
        (
            {"command": "wc -l < a.txt; echo $A", "files": files, "env": {"A": "b"}},
            "stdout",
            "2\nb\n",
        ),
        ({"code": "[1, 2].at(-1)", "language": "javascript"}, "value", 2),
        ({"command": "sleep 9", "limits": {"timeout": 0.1}}, "stopped_by", "timeout"),
    ]:
        assert http.post("/api/run", json=request).json()[field] == expected
    assert error_of(http.post("/api/run", json={})) == (400, "invalid_request")
    assert error_of(http.post("/api/run", json={"code": "1", "files": {"/usr/x": ""}}))[0] == 403
    assert http.get("/api/rooms").json() == {"items": [], "next": None}


def test_files_are_streamed_raw(http, path):
    data, link = os.urandom(9_000_001), f"{path}/files/content"
    chunks = (data[start : start + 70_000] for start in range(0, len(data), 70_000))
    assert http.put(link, params={"path": "d/f", "mode": 0o444}, content=chunks).status_code == 204
    whole = http.get(link, params={"path": "d/f"})
    assert hashlib.sha256(whole.content).digest() == hashlib.sha256(data).digest()
    assert whole.headers["content-type"] == "application/octet-stream"
    part = http.get(link, params={"path": "d/f", "offset": 5, "length": 3_000_000})
    assert part.content == data[5:3_000_005]
    assert http.get(f"{path}/files/stat", params={"path": "d/f"}).json()["mode"] == 0o444
    assert error_of(http.get(link, params={"path": "absent"})) == (404, "file_not_found")


def test_no_part_of_a_request_is_ignored(http, path):
    link = f"{path}/files/content?path=f"
    http.put(link, content=b"old")
    for reply, words in [
        (http.request("GET", link, json={"offset": 1}), "no body"),
        (http.put(f"{link}&data=new"), "`data`"),
        (http.put(link, content=b"new", headers={"Content-Encoding": "gzip"}), "Content-Encoding"),
        (http.put(link, content=b"new", headers={"If-None-Match": "*"}), "If-None-Match"),
        (http.put(f"{link}&append=true", headers={"Idempotency-Key": "k"}), "Idempotency-Key"),
    ]:
        assert reply.status_code == 400 and words in reply.text
    assert http.request("GET", link, json={}).content == b"old"


def test_snapshots_and_databases(http, path):
    http.put(f"{path}/files/content?path=f", content=b"kept")
    snapshot = http.post(f"{path}/snapshots").json()["id"]
    ran = http.post("/api/run", json={"snapshot": snapshot, "command": "cat f"})
    assert ran.json()["stdout"] == "kept"
    assert b"kept" in http.get(f"/api/snapshots/{snapshot}/content").content
    assert http.delete(f"/api/snapshots/{snapshot}").status_code == 204
    database = (
        "/api/databases/" + http.post("/api/databases", json={"engine": "sqlite"}).json()["id"]
    )
    query = {"sql": "SELECT 1234567890123456789, ?", "params": ["x"]}
    assert '"1234567890123456789"' in http.post(f"{database}/query", json=query).text
    failed = http.post(f"{database}/query", json={"sql": "SELECT * FROM absent"})
    assert error_of(failed) == (422, "database_error") and failed.json()["error"]["sqlstate"]
    assert http.delete(database).status_code == 204


def pages(http, link, between=lambda items: None, **params):
    found, cursor = [], {}
    while True:
        page = http.get(link, params=params | cursor).json()
        assert len(page["items"]) <= params["page_size"]
        found += page["items"]
        between(page["items"])
        if not page["next"]:
            return found
        cursor = {"cursor": page["next"]}


def test_lists_are_paged_and_changes_do_not_shift_them(http, path):
    http.post(f"{path}/exec", json={"command": "mkdir a; touch {1..7} a/b a.c"})

    def remove(items):
        for item in (item for item in items if item["type"] == "file"):
            http.delete(f"{path}/files", params={"path": item["name"]})

    listed = pages(http, f"{path}/files", remove, path=".", recursive="true", page_size=3)
    assert [item["name"] for item in listed] == [*"1234567a", "a/b", "a.c"]
    events = http.get("/api/events").json()["items"]
    assert len(events) > 10 and pages(http, "/api/events", page_size=4) == events
    assert pages(http, "/api/events", page_size=2, limit=5) == events[-5:]
    for bad in ({"cursor": "x"}, {"cursor": "WzFd"}, {"page_size": 0}, {"pagesize": 1}):
        assert error_of(http.get("/api/rooms", params=bad)) == (400, "invalid_request")
    far = base64.urlsafe_b64encode(b'[[0, ""], 99999999]').decode()
    assert error_of(http.get("/api/events", params={"cursor": far}))[0] == 400


def test_an_idempotency_key_makes_one_room(served, http):
    key = {"Idempotency-Key": "k"}
    with ThreadPoolExecutor(4) as workers:
        replies = list(workers.map(lambda _: http.post("/api/rooms", headers=key), range(4)))
    (room,) = {reply.json()["id"] for reply in replies}
    assert [item["id"] for item in http.get("/api/rooms").json()["items"]] == [room]
    assert error_of(http.post("/api/rooms", headers=key, json={"wall": "isolate"}))[0] == 409
    other = served.http().post("/api/run", headers=key, json={"command": "echo other"})
    assert other.json()["stdout"] == "other\n"
    once = {"headers": {"Idempotency-Key": "e"}, "json": {"command": "echo x >> f; cat f"}}
    assert [http.post(f"/api/rooms/{room}/exec", **once).json()["stdout"] for _ in "ab"] == [
        "x\n"
    ] * 2
    http.delete(f"/api/rooms/{room}")
    assert error_of(http.post(f"/api/rooms/{room}/exec", json=once["json"])) == (410, "room_closed")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not JSON"),
        (b"\xff", 400, "not JSON"),
        (b"[]", 400, "object"),
        (b'{"limits": {"cpus": NaN}}', 400, "NaN"),
        (b'{"limits": {"cpus": 1e999999, "memory": ' + b"9" * 5000 + b"}}", 400, "not JSON"),
        (b'{"wall": 7}', 400, "`wall`"),
        (b'{"wal": "x"}', 400, "wal"),
        (b'{"spec": {}}', 400, "spec"),
        (b'{"\\ud800": 1}', 400, "Unicode"),
        (b'{"limits": {"memory": "lots"}}', 400, "limits.memory cannot be"),
        (b'{"functions": {"f": {}}}', 400, "/rpc"),
        (b"[" * 100_000, 400, "nested"),
        (b'{"env": ' + b'{"a":' * 70 + b"1" + b"}" * 71, 400, "nested"),
        (b"[" + b"[]," * 2_000_000, 413, "items"),
        (b'"' + b'\\"' * 2_000_000, 400, "not JSON"),
        (b" " * (17 << 20), 413, "16 MiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_bodies(http, body, status, words):
    for content in (body, iter([body])):  # with a length, and chunked
        reply = http.post("/api/rooms", content=content)
        assert error_of(reply)[0] == status and words in reply.json()["error"]["message"]


def test_a_bom_and_brackets_in_text_are_fine(http):
    body = json.dumps({"command": "wc -c", "stdin": '[{"' * 200_000}).encode("utf-8-sig")
    assert http.post("/api/run", content=body).json()["stdout"] == "600000\n"


def test_what_is_not_http_gets_a_typed_error(served):
    for data in (b"nonsense\r\n\r\n", b"GET / HTTP/1.1\r\nA: " + b"a" * 70_000):
        with socket.create_connection(("127.0.0.1", served.port)) as raw:
            raw.sendall(data)
            assert b'"code":"invalid_request"' in raw.recv(4096)


def test_a_client_that_hangs_up_stops_its_command(served, http, path):
    seconds = unique_seconds()
    body = json.dumps({"command": ["sleep", seconds], "timeout": 600})
    with closing(HTTPConnection("127.0.0.1", served.port)) as connection:
        connection.request("POST", f"{path}/exec", body, dict(http.headers))
        eventually(lambda: host_processes(seconds))
    eventually(lambda: not host_processes(seconds))


def test_host_and_origin_are_checked(served, http):
    assert http.get("/api/rooms", headers={"Origin": served.url}).status_code == 200
    assert http.get("/api/rooms", headers={"Host": f"localhost:{served.port}"}).status_code == 200
    for headers in (
        {"Host": "rebound.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ):
        for link in ("/api/rooms", "/api", "/mcp"):
            assert error_of(http.get(link, headers=headers)) == (403, "forbidden")


def test_the_openapi_document_is_valid_and_whole(served):
    document = served.http("").get("/openapi.json").json()
    validate(document)
    named = {op["operationId"] for methods in document["paths"].values() for op in methods.values()}
    assert named >= set(map(table.name_of, table.operations()))


@pytest.fixture
def served_alone(new_home):
    """With a home of its own, so that a prune removes nothing that other tests have built."""
    with Served() as server:
        yield server
        assert not server.logged("failure")


def test_schemathesis_finds_no_server_error(served_alone, tmp_path):
    """The tenant can reach no registry or host, so nothing that it makes up leaves the machine."""
    served = served_alone
    token = served.token(allow=(), registries=False, max_rooms=8, queue=0, limits=CEILINGS)
    http = served.http(token)
    room = http.post("/api/rooms").json()["id"]
    database = http.post("/api/databases", json={"engine": "sqlite"}).json()["id"]
    process = http.post(f"/api/rooms/{room}/processes", json={"command": "true"}).json()["id"]
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.room" = "{room}"\n"path.database" = "{database}"\n'
        f'"path.process" = "{process}"\n'
    )
    spared = ("close_room", "close_database", "set_lifetime")  # which would end that room
    done = run(
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/openapi.json"),
        *("-H", f"Authorization: Bearer {token}", "--seed", 1, "--max-examples", EXAMPLES),
        *("--phases", "fuzzing", "--generation-database", "none", "--suppress-health-check", "all"),
        *("--checks", "not_a_server_error,content_type_conformance,response_schema_conformance"),
        *("--request-timeout", 120),
        *(word for name in spared for word in ("--exclude-operation-id", name)),
        cwd=tmp_path,
    )
    for item in http.get("/api/rooms").json()["items"]:
        http.delete(f"/api/rooms/{item['id']}")
    assert done.returncode == 0 and "passed" in done.stdout, done.stdout[-8000:] + done.stderr
