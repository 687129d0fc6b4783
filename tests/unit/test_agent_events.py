"""Reading what the CLIs print, and the URLs that callers give. Nothing is started."""

import json
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandroom import InvalidRequestError, Result
from sandroom.api.agents import AgentEvent, Remote, Setup
from sandroom.api.specs import Network
from sandroom.workloads.agents import adapter as limits
from sandroom.workloads.agents.agent import failure
from sandroom.workloads.agents.recipes import ADAPTERS

EXITED = Result(exit_code=0)
CALL = {"type": "tool_use", "id": "t", "name": "Write", "input": {"file_path": "a"}}
OUTPUT = {"type": "tool_result", "tool_use_id": "t", "content": [{"text": "ok"}]}
CHANGE = {"type": "file_change", "changes": [{"path": "a"}], "status": "completed"}
TOKENS = {"input": 6, "output": 2, "reasoning": 1, "cache": {"read": 4, "write": 0}}
STATE = {"input": {"filePath": "a"}, "output": "ok"}
RUNS = {
    "claude-code": [
        {"type": "system", "subtype": "init", "session_id": "c-1"},
        {"type": "system", "subtype": "api_retry", "error_status": 529},
        {"type": "assistant", "message": {"content": [CALL]}},
        {"type": "user", "message": {"content": [OUTPUT]}},
        {"type": "assistant", "message": {"content": [{"type": "text", "text": "é\u2028"}]}},
        {"type": "result", "subtype": "success", "is_error": False, "result": "é\u2028"}
        | {"modelUsage": {"m": {"inputTokens": 6, "cacheReadInputTokens": 4, "outputTokens": 3}}}
        | {"total_cost_usd": 0.5, "permission_denials": []},
    ],
    "codex": [
        {"type": "thread.started", "thread_id": "c-1"},
        {"type": "error", "message": "Reconnecting"},
        {"type": "item.started", "item": CHANGE},
        {"type": "item.completed", "item": CHANGE},
        {"type": "item.completed", "item": {"type": "agent_message", "text": "é\u2028"}},
        {"type": "turn.completed"}
        | {"usage": {"input_tokens": 10, "cached_input_tokens": 4, "output_tokens": 3}},
    ],
    "opencode": [
        {"type": "step_start", "sessionID": "c-1"},
        {"type": "tool_use", "part": {"tool": "write", "state": STATE}},
        {"type": "step_finish", "part": {"reason": "tool-calls", "tokens": {}, "cost": 0}},
        {"type": "text", "part": {"text": "é\u2028"}},
        {"type": "step_finish", "part": {"reason": "stop", "tokens": TOKENS, "cost": 0.5}},
    ],
}
each_agent = pytest.mark.parametrize("name", ADAPTERS)
words = st.sampled_from(["result", "error", "text", "failed", "-x", "\ud800", "EACCES"])
junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)


def printed(messages, **options):
    return "".join(f"{json.dumps(message, **options)}\n" for message in messages).encode()


def read(name, *pieces):
    lines = []
    reader = ADAPTERS[name](lines.append)
    for piece in pieces:
        reader.feed(piece)
    assert [msgspec.json.decode(line, type=AgentEvent) for line in lines] == reader.events
    return reader


def damaged(value, data):
    """With one part of it replaced."""
    if not (value and isinstance(value, dict | list)) or not data.draw(st.integers(0, 4)):
        return data.draw(junk)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = damaged(value[key], data)
    return copy


@each_agent
@given(st.lists(st.integers(0, 1000)), st.binary().filter(lambda noise: b"{" not in noise))
def test_a_run_reads_the_same_however_it_is_cut(name, cuts, noise):
    data = noise + b"\n" + printed(RUNS[name], ensure_ascii=False)
    cuts = [0, *sorted(cuts), len(data) + 1000]
    reader = read(name, *(data[start:end] for start, end in pairwise(cuts)))
    assert reader.events == read(name, data).events and failure(reader, EXITED) is None
    assert (reader.text, reader.conversation) == ("é\u2028", "c-1")
    assert msgspec.structs.astuple(reader.usage) == (10, 4, 3, None if name == "codex" else 0.5)


@each_agent
@given(st.data())
def test_damaged_events_give_sound_values(name, data):
    messages = [damaged(m, data) if data.draw(st.booleans()) else m for m in RUNS[name]]
    reader = read(name, printed(messages))
    assert all(n is None or 0 <= n < 2**53 for n in msgspec.structs.astuple(reader.usage))
    assert not (reader.conversation or "").startswith("-")
    msgspec.json.encode([reader.text, failure(reader, EXITED), reader.denials])


@each_agent
def test_only_a_whole_run_with_a_clean_exit_is_success(name):
    data = printed(RUNS[name])
    assert all(failure(read(name, data[:end], b"\n"), EXITED) for end in range(len(data) - 1))
    assert "code 3" in failure(read(name, data), Result(exit_code=3))
    assert "limits.memory" in failure(read(name, data), Result(exit_code=137, stopped_by="memory"))


@each_agent
def test_floods_are_bounded(name, monkeypatch):
    monkeypatch.setattr(limits, "MAX_EVENTS", 1000)
    monkeypatch.setattr(limits, "MAX_LINES", 2000)
    run = printed(RUNS[name])
    for flood in ([b"{" * (1 << 20)] * 40, [b'{"a":' * 100_000], [run] * 100):
        reader = read(name, *flood, b"\n", run)
        assert reader.truncated and len(msgspec.json.encode(reader.events)) <= 1001
        assert reader.text == "é\u2028" and failure(reader, EXITED) is None
    assert "2,000 lines" in failure(read(name, b"\n" * 2001, run), EXITED)


@pytest.mark.parametrize(
    ("url", "token", "in_room", "secret"),
    [
        ("HTTPS://Example.com:443/a/b/\r\n", None, "https://example.com/a/b", None),
        ("https://example.com/a", "t\n", "https://x-access-token:P@example.com/a", "t"),
        ("https://me:a%2Fb@example.com/a", None, "https://me:P@example.com/a", "a/b"),
        ("https://me@example.com/a", "t", "https://me:P@example.com/a", "t"),
        ("https://t@example.com/a", None, "https://P:@example.com/a", "t"),
        ("http://[::1]:81/a.git", None, "http://host.sandroom.internal:81/a.git", None),
    ],
)
def test_a_repositorys_url(url, token, in_room, secret):
    remote = Remote.of(url, token)
    assert remote.site.url(remote.login("P")) == in_room
    assert (remote.token and remote.token.value) == secret


@given(st.text("ab.:/@*%2e?#[] \n\\,1é", max_size=16))
def test_a_url_opens_one_host_or_is_refused(text):
    url = f"https://me:hidden@{text}"
    try:
        remote = Remote.of(url, None)
    except InvalidRequestError as error:
        assert "hidden" not in str(error)
        return
    assert "hidden" not in remote.site.url(remote.login("P")) and "*" not in remote.site.host
    for rule in Network(allow=remote.rules).rules():
        assert (rule.host, rule.ports) == (remote.site.host, {remote.site.port})
        assert not rule.permits("POST", f"{remote.site.path}/git-receive-pack")


@pytest.mark.parametrize(
    ("name", "model", "url"),
    [
        ("claude-code", None, "https://api.anthropic.com"),
        ("codex", None, "https://api.openai.com/v1"),
        ("opencode", "claude-sonnet-4-6", "https://api.anthropic.com/v1"),
        ("opencode", "gpt-6-sol", "https://api.openai.com/v1"),
    ],
)
def test_the_default_hosts(name, model, url):
    setup, kind = Setup.of(name, "made-up", None, model, None), ADAPTERS[name]
    assert setup.key.hosts == (f"{url.split('/')[2]}:443",)
    told = " ".join([*kind.environment(setup).values(), *kind.command(setup, None)])
    assert url in told.replace('"', " ").split() and "made-up" not in told


def test_codexs_calls_of_mcp_tools_and_other_agents_are_events():
    call = {"type": "mcp_tool_call", "server": "docs", "tool": "find", "arguments": {"query": "a"}}
    adapter = ADAPTERS["codex"]()
    for stage, item in (
        ("started", call),
        ("completed", call | {"result": None, "error": {"message": "down"}}),
        ("started", {"type": "collab_tool_call", "tool": "spawn_agent", "prompt": "Look"}),
    ):
        adapter.feed(json.dumps({"type": f"item.{stage}", "item": item}).encode() + b"\n")
    asked, failed, spawned = adapter.events
    assert asked == AgentEvent("tool", "a", "find")
    assert (failed.type, spawned.tool) == ("output", "spawn_agent") and "down" in failed.text
