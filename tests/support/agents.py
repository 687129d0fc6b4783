"""A scripted model and a git server, both on loopback, for the real coding agents."""

import base64
import gzip
import json
import os
import subprocess
from typing import NamedTuple

import pytest

import sandroom
from support import git, must

KEY = "made-up-key-" + os.urandom(8).hex()
TOKEN = "made-up-token-" + os.urandom(8).hex()
TOKENS = {"input": 100, "cached": 40, "output": 7}  # of each reply; the cached are among the input


class Write(NamedTuple):
    name: str
    text: str


class Shell(NamedTuple):
    command: str


class Call(NamedTuple):
    tool: str
    arguments: dict


def _events(*events):
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return 200, {"Content-Type": "text/event-stream"}, text.encode()


def _tools_of(part):
    tools = part.get("tools", ())
    return {name for tool in tools for name in (tool.get("name"), *_tools_of(tool))}


def _tool_call(step, tools):
    """In the words of the agent that offers these tools."""
    if isinstance(step, Call):
        return step
    if isinstance(step, Shell):
        if "exec" in tools:  # Codex calls its tools from JavaScript
            return "exec", f"text(await tools.exec_command({json.dumps({'cmd': step.command})}))"
        return "Bash" if "Bash" in tools else "bash", {"command": step.command, "description": "x"}
    path = os.path.join("/workspace", step.name)
    if "exec" in tools:
        lines = "".join(f"+{line}\n" for line in step.text.splitlines())
        patch = f"*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch\n"
        return "exec", f"text(await tools.apply_patch({json.dumps(patch)}))"
    if "Write" in tools:
        return "Write", {"file_path": path, "content": step.text}
    return "write", {"filePath": path, "content": step.text}


def _as_message(step, tools, model):
    serial = os.urandom(6).hex()
    if isinstance(step, str):
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": step}
    else:
        name, arguments = _tool_call(step, tools)
        block = {"type": "tool_use", "id": f"toolu_{serial}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    usage = {"input_tokens": TOKENS["input"] - TOKENS["cached"], "output_tokens": 1}
    usage["cache_read_input_tokens"] = TOKENS["cached"]
    message = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "model": model}
    return _events(
        {"type": "message_start", "message": message | {"content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn" if isinstance(step, str) else "tool_use"},
            "usage": {"output_tokens": TOKENS["output"]},
        },
        {"type": "message_stop"},
    )


def _as_response(step, tools, model):
    serial = os.urandom(6).hex()
    if isinstance(step, str):
        content = [{"type": "output_text", "text": step, "annotations": []}]
        item = {"type": "message", "id": f"msg_{serial}", "role": "assistant", "content": content}
        delta = {"type": "response.output_text.delta", "item_id": item["id"], "delta": step}
        pieces = [delta | {"output_index": 0, "content_index": 0}]
    else:
        name, arguments = _tool_call(step, tools)
        item = {"type": "function_call", "id": f"fc_{serial}", "call_id": f"call_{serial}"}
        item |= {"name": name, "arguments": json.dumps(arguments), "status": "completed"}
        if isinstance(arguments, str):
            item |= {"type": "custom_tool_call", "input": arguments}
        pieces = []
    usage = {"input_tokens": TOKENS["input"], "output_tokens": TOKENS["output"]}
    usage["total_tokens"] = sum(usage.values())
    usage["input_tokens_details"] = {"cached_tokens": TOKENS["cached"]}
    response = {"id": f"resp_{serial}", "created_at": 1, "model": model}
    return _events(
        {"type": "response.created", "response": response},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        *pieces,
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response | {"usage": usage}},
    )


class Model:
    """Answers each turn with the next of `steps`: a tool call, a last word, or a function's."""

    def __init__(self, servers, **options):
        self.steps, self.turns = [], []
        self.server = servers.start(self._respond, **options)
        self.url = self.server.url.replace(self.server.rule.partition(":")[0], "127.0.0.1")

    def will(self, *steps):
        self.steps = list(steps)

    def _respond(self, request):
        speak = {"/v1/messages": _as_message, "/v1/responses": _as_response}
        if request.method != "POST" or not (reply := speak.get(request.path.partition("?")[0])):
            return 404, {}, b""
        keys = (request.headers["x-api-key"], request.headers["authorization"])
        if KEY not in keys and f"Bearer {KEY}" not in keys:
            error = {"type": "authentication_error", "message": "invalid key"}
            body = json.dumps({"type": "error", "error": error}).encode()
            return 401, {"Content-Type": "application/json"}, body
        body = json.loads(request.body)
        if not (tools := _tools_of(body) | _tools_of(body.get("input", [{}])[0])):
            return reply("A title", tools, body["model"])
        self.turns.append(body)
        step = self.steps.pop(0) if self.steps else "The script has run out."
        return reply(step() if callable(step) else step, tools, body["model"])


@pytest.fixture
def model(servers, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OPENAI_")):
            monkeypatch.delenv(name)
    return Model(servers)


def agent_for(model, name="claude-code", /, **options):
    return sandroom.Agent(name, **{"api_key": KEY, "base_url": model.url} | options)


def apply(diff, folder):
    must("git", "apply", cwd=folder, input=diff.encode(), text=False)


def make_repository(folder, **files):
    folder.mkdir()
    git(folder, "init", "-q", "-b", "main")
    for name, text in (files or {"README": "hello\n"}).items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "-m", "The first commit")
    return folder


def serve_git(servers, root, **options):
    """Serves, and takes pushes to, the repositories under `root`, for those who have TOKEN."""

    def respond(request):
        login = base64.b64decode((request.headers["Authorization"] or "")[6:])
        if login.partition(b":")[2] != TOKEN.encode():
            return 401, {"WWW-Authenticate": 'Basic realm="git"'}, b""
        path, _, query = request.path.partition("?")
        env = {"GIT_PROJECT_ROOT": str(root), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "test"}
        env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": request.method}
        env |= {"CONTENT_TYPE": request.headers["Content-Type"] or "", "PATH": os.environ["PATH"]}
        body = request.body
        body = gzip.decompress(body) if request.headers["Content-Encoding"] else body
        done = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), headers, body

    return servers.start(respond, **options)
