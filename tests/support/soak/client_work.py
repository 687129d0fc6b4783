"""Work from other kinds of client, and from clients that go away."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import httpx2

from support.soak.excuses import Outcome
from support.soak.tasks import answer, expect, work

_ABANDONER = """
import sandroom
try:
    room = sandroom.Room(lease=2, functions={"f": int})
    room.spawn("yes", backpressure=True)
except sandroom.SandroomError as error:
    # A client that has never been connected does not wait for a server.
    print("unreachable" if error.code == "connection_lost" else error.code, flush=True)
else:
    print(room.id, flush=True)
    room.exec("host f; sleep 600")
"""
# E2B's errors and MCP's have no code of Sandroom's, so they are known by their words.
_CODES_BY_WORDS = {
    "may or may not": "connection_lost",
    "shutting down": "unavailable",
    "was lost": "room_lost",
    "is full": "disk_full",
    "No space left": "disk_full",
    "the shell restarted": "state_lost",
}


def _failure(text):
    codes = [code for words, code in _CODES_BY_WORDS.items() if words in text]
    return Outcome(codes[0] if codes else "unknown", text)


def call_tool(tenant, workbench, tool, **arguments):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    reply = tenant.http.post(
        "/mcp",
        params={"workbench": workbench},
        json=request | {"params": {"name": tool, "arguments": arguments}},
        headers={"Accept": "application/json, text/event-stream"},
    )
    result = answer(reply).json()["result"]
    if result.get("isError"):
        raise _failure(result["content"][0]["text"])
    return result["content"][0]["text"]


def _until_closed(task, room):
    deadline = time.monotonic() + 60
    while answer(task.http.get(f"/api/rooms/{room}")).json()["state"] != "closed":
        assert time.monotonic() < deadline, f"{room} outlived its lease."
        time.sleep(0.2)
    task.walls.append(task.wall)


@work(container=40, isolate=40)
def rest(task):
    given = {"code": f"'{task.word}'"} if task.wall == "isolate" else {"command": "cat"}
    if "command" in given:
        given["stdin"] = task.word
    result = answer(task.http.post("/api/run", json=given | {"wall": task.wall})).json()
    expect(result["value" if "code" in given else "stdout"], task.word)
    task.walls.append(task.wall)


@work(container=15)
def mcp(task):
    call_tool(task.tenant, task.word, "write_file", path="note", content=task.word)
    found = call_tool(task.tenant, task.word, "run_command", command="cat note")
    expect(found.partition("\n")[0], task.word)
    call_tool(task.tenant, task.word, "reset")
    task.walls.append(task.wall)


@work(container=10)
def e2b(task):
    headers = {"X-API-Key": task.tenant.token}

    def call(method, path, **options):
        reply = task.http.request(method, path, headers=headers, **options)
        if reply.is_error:
            raise _failure(reply.text)
        return reply

    request = {"templateID": "base", "allow_internet_access": False}
    sandbox = call("POST", "/sandboxes", json=request).json()
    own = f"/sandboxes/{sandbox['sandboxID']}"
    headers["E2b-Sandbox-Id"] = sandbox["sandboxID"]
    headers["X-Access-Token"] = sandbox["envdAccessToken"]
    call("POST", "/files?path=note", files={"file": ("note", task.word)})
    call("POST", f"{own}/pause")
    call("POST", f"{own}/connect", json={"timeout": 300})
    expect(call("GET", "/files?path=note").text, task.word)
    call("DELETE", own)
    task.walls.append(task.wall)


@work(container=3)
def lease(task):
    room = answer(task.http.post("/api/rooms", json={"wall": task.wall, "lease": 1}))
    _until_closed(task, room.json()["id"])


@work(container=30, gvisor=0.5)
def cancelled_call(task):
    class Cancel(Exception):
        pass

    def cancel(text):
        raise Cancel(text)

    with task.room() as room:
        try:
            result = room.exec(f"echo {task.word}; sleep 600", on_stdout=cancel)
        except Cancel as cancelled:
            result = cancelled.args[0]
        expect(result, f"{task.word}\n")


@work(container=25)
def hung_up_request(task):
    """It counts as no lifecycle, since it may hang up before there is a room."""
    body = {"command": "sleep 600", "wall": task.wall}
    with suppress(httpx2.TimeoutException):
        reply = task.http.post("/api/run", json=body, timeout=task.random.uniform(0.002, 0.1))
        raise AssertionError(answer(reply).text)


@work(container=2)
def killed_client(task):
    env = os.environ | {"SANDROOM_URL": task.tenant.url, "SANDROOM_TOKEN": task.tenant.token}
    command = [sys.executable, "-W", "ignore", "-c", _ABANDONER]
    quiet = {"stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env, **quiet) as client:
        room = client.stdout.readline().strip()
        time.sleep(task.random.random() / 10)
        client.kill()
    if not room.startswith("rm-"):
        raise Outcome(room, "The client could not start its work.")
    _until_closed(task, room)
