"""The three real CLIs, each in a room, against a scripted model."""

import base64
import json
import os

import pytest
from support import PROJECT, agents, cli, eventually, host_processes, unique_seconds, unused_port
from support.agents import (
    KEY,
    TOKEN,
    TOKENS,
    Call,
    Model,
    Shell,
    Write,
    apply,
    make_repository,
    model,  # noqa: F401
    serve_git,
)

import sandroom
from sandroom import Image, Room
from sandroom.rooms.features.watchdog import Watchdog

pytestmark = pytest.mark.family("agent")

INNER_SANDBOX = json.dumps({"sandbox": {"enabled": True, "failIfUnavailable": True}})
AGENTS = ("claude-code", "codex", "opencode")
# ruff: noqa: F811

SEARCH = """
import glob, os, sys
needles = sys.stdin.buffer.read().split()
paths = glob.glob("/proc/[0-9]*/environ") + glob.glob("/proc/[0-9]*/cmdline")
for top in set(os.listdir("/")) - set("proc sys usr opt root bin sbin lib lib64".split()):
    paths += [os.path.join(at, name) for at, _, names in os.walk("/" + top) for name in names]
for path in filter(os.path.isfile, paths):
    try:
        data = open(path, "rb").read()
    except OSError:
        continue
    if any(needle in data for needle in needles):
        print(path)
"""


# Codex stands for the agents of a machine with neither Node nor git. That saves an install.
REMOVE = "for p in node npm git; do rm $(type -ap $p | grep ^/usr); done; ! type node && ! type git"
BARE = Image().run(REMOVE, user="root").env(FROM_IMAGE="yes")


def agent_for(model, name="claude-code", /, **options):
    return agents.agent_for(model, name, image=BARE if name == "codex" else None, **options)


def search(agent, *needles):
    """In all that a room's user can write to, and in its processes."""
    done = agent.exec(["python3", "-c", SEARCH], stdin=" ".join(needles))
    assert done.ok, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("name", AGENTS)
def test_it_edits_a_private_repository_and_never_holds_a_secret(name, servers, model, tmp_path):
    model = Model(servers, tls=True)
    origin = make_repository(tmp_path / "app", README="hello\n", doomed="bye\n")
    host = serve_git(servers, tmp_path, tls=True)
    login = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
    seen, found = [], {}

    def last_word():  # while the CLI is alive, and waits for the model
        found["secrets"] = search(agent, KEY, TOKEN, login)
        found["placeholders"] = search(agent, "sandroom-secret-")
        return "All done."

    shell = Shell(r"rm doomed; printf '\0\1\377' > blob; echo $PATH; env > /tmp/env")
    model.will(Write("new.txt", "one\ntwo\n"), shell, last_word, "Still here.")
    with agent_for(model, name) as agent:
        result = agent.run_on_repo(
            f"{host.url}/app", "--first task", git_token=TOKEN, on_event=seen.append
        )
        assert (result.ok, result.error, result.text) == (True, None, "All done.")
        assert seen == result.events and not result.denials
        assert [e.type for e in seen if e.type in ("tool", "text")] == ["tool", "tool", "text"]
        assert any(e.type == "output" and f"/opt/{name}/" in e.text for e in seen)
        usage = result.usage
        counts = (usage.input_tokens, usage.cached_tokens, usage.output_tokens)
        assert counts == tuple(3 * n for n in TOKENS.values())
        assert usage.cost is None if name == "codex" else usage.cost > 0

        assert found["secrets"] == search(agent, KEY, TOKEN, login) == []
        assert {"/tmp/env", "/workspace/.git/config"} < set(found["placeholders"])
        assert sum(path.endswith("/environ") for path in found["placeholders"]) > 1
        assert any(r.headers["Authorization"] == f"Basic {login}" for r in host.requests)
        assert KEY in str(model.server.requests[-1].headers)

        again = agent.run("second task")
        assert (again.ok, again.text, again.diff) == (True, "Still here.", result.diff)
        assert again.conversation == result.conversation
        assert "--first task" in json.dumps(model.turns[-1])
        assert again.usage.input_tokens == TOKENS["input"]
        assert name == "codex" or again.usage.cost == pytest.approx(usage.cost / 3)

        dockerfile = (PROJECT / "images" / name / "Dockerfile").read_text()
        assert f"@{agent.version} " in dockerfile
        assert agent.version in agent.exec([name.removesuffix("-code"), "--version"]).stdout
        log = str(sandroom.events(room=agent.id))
        assert "second task" in log and KEY not in log and TOKEN not in log
    apply(result.diff, origin)
    assert (origin / "new.txt").read_text() == "one\ntwo\n" and not (origin / "doomed").exists()
    assert (origin / "blob").read_bytes() == b"\0\1\377"


@pytest.mark.parametrize(
    ("name", "mode", "step"),
    [
        ("claude-code", "default", Write("note", "x\n")),
        ("claude-code", "plan", Write("note", "x\n")),
        ("claude-code", "accept-edits", Shell("python3 -c \"open('note', 'w')\"")),
        ("claude-code", None, Write("/usr/note", "x\n")),
        ("codex", None, Write("/usr/note", "x\n")),
        ("opencode", "default", Write("note", "x\n")),
        ("opencode", "plan", Write("note", "x\n")),
    ],
)
def test_a_denied_edit_is_not_success(name, mode, step, model):
    model.will(step, "I did it.")
    with agent_for(model, name, permission_mode=mode) as agent:
        result = agent.run("Write a note")
    assert not result.ok and "was denied" in result.error
    assert [denial.type for denial in result.denials] == ["denial"] and result.diff == ""


@pytest.mark.parametrize(
    ("name", "wanted", "sent", "route"),
    [
        ("claude-code", "made-up-model", "made-up-model", "/v1/messages"),
        ("codex", "gpt-6-sol", "gpt-6-sol", "/v1/responses"),
        ("opencode", "openai/made-up-model", "made-up-model", "/v1/responses"),
    ],
)
def test_a_model_and_a_mode_that_allows_edits(name, wanted, sent, route, model):
    searches = [Call("grep", {"pattern": "^x"})] if name == "opencode" else []  # with ripgrep
    model.will(Write("note", "x\n"), *searches, "Done.")
    mode = None if name == "codex" else "acceptEdits"
    url = f"{model.url.replace('127.0.0.1', 'localhost')}/v1/"
    with agent_for(model, name, model=wanted, permission_mode=mode, base_url=url) as agent:
        agent.write_file(".claude/settings.json", INNER_SANDBOX)
        result = agent.run("Write a note")
        assert result.ok and agent.read_file("note") == b"x\n" and "+x\n" in result.diff
    assert not searches or "Found 1 match" in result.events[-2].text
    assert model.turns[0]["model"] == sent and model.server.requests[-1].path.startswith(route)


@pytest.mark.parametrize("name", AGENTS if os.environ.get("EVERY_CASE") else AGENTS[:2])
def test_wrap_needs_no_flag_for_it_and_keeps_its_history(name, model, tmp_path):
    """The agent is in its image here, so the mock is the only host that the profile opens."""
    with agent_for(model, name) as agent:
        agent.init()
        (created,) = sandroom.events(room=agent.id, type="room.created")
    project = make_repository(tmp_path / "app")
    env = {key: value for key, value in os.environ.items() if key.startswith("SANDROOM_")}
    env |= {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    if name == "codex":  # with a ChatGPT login
        (tmp_path / ".codex").mkdir()
        login = {"tokens": {"access_token": KEY, "account_id": "made-up-account"}}
        (tmp_path / ".codex/auth.json").write_text(json.dumps(login))
        env["CHATGPT_BASE_URL"] = f"{model.url}/v1"
    else:
        env |= {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}

    def wrap(*command):
        image = created.detail["image"]
        done = cli("wrap", "--image", image, *command, cwd=project, env=env, input="")
        assert done.returncode == 0, done.stderr
        return done.stdout

    task = {
        "claude-code": ["claude", "--dangerously-skip-permissions", "-p"],
        "codex": ["codex", "exec"],
        "opencode": ["opencode", "run", "--title", "x"],
    }[name]
    (project / ".opencode").mkdir()
    (project / ".claude").mkdir()
    (project / ".claude/settings.json").write_text(INNER_SANDBOX)
    model.will(Shell("env > seen"), "All done.")
    assert "All done." in wrap(*task, "remember-this")
    assert KEY not in (project / "seen").read_text()
    account = model.server.requests[-1].headers["ChatGPT-Account-ID"]
    assert account == ("made-up-account" if name == "codex" else None)
    search = f"grep -rl remember-this /run/sandroom-home && ! grep -r {KEY} /run/sandroom-home"
    if name == "claude-code":  # or it would ask whether to use the key
        search += " && grep -q $(printf $ANTHROPIC_API_KEY | tail -c 20) ~/.claude/.claude.json"
    wrap("--profile", task[0], "sh", "-c", search)


@pytest.mark.parametrize("name", AGENTS)
def test_a_refused_key_is_not_success(name, model):
    with agent_for(model, name, api_key="another-made-up-key") as agent:
        result = agent.run("Anything")
    assert not result.ok and "401" in result.error
    assert (result.text, result.conversation, result.stopped_by) == ("", None, None)
    assert len(model.server.requests) < 4


def test_a_model_that_fails_or_is_not_there(model):
    with agent_for(model, base_url=f"http://127.0.0.1:{unused_port()}") as agent:
        result = agent.run("Anything")
    assert not result.ok and "cannot be reached" in result.error and not result.stopped_by
    body = b'{"type": "error", "error": {"type": "invalid_request_error", "message": "no credit"}}'
    model.server.respond = lambda request: (400, {"Content-Type": "application/json"}, body)
    for name in ("claude-code", "codex"):
        with agent_for(model, name) as agent:
            result = agent.run("Anything")
        assert not result.ok and "no credit" in result.error and result.text == ""


@pytest.mark.parametrize("name", ["claude-code", "codex"])
def test_a_timeout_is_not_success_and_keeps_the_work(name, model, monkeypatch):
    seconds, time_out, events = unique_seconds(), Watchdog._time_out, []
    saved = "grep -rls 'your time' ~/.claude/projects ~/.codex/sessions | grep -q ."
    wait = f"python3 -c 'import time; time.sleep(600)' {seconds}"
    model.will(Shell(f"echo half > work; until {saved}; do sleep 0.1; done; {wait}"))

    def time_out_once_waiting(own):  # however long the CLI takes to get there
        # Codex reports a command a moment after it has started it.
        if host_processes(seconds) and any(event.type == "tool" for event in events):
            time_out(own)
        else:
            own._after(0.2, own._time_out)

    monkeypatch.setattr(Watchdog, "_time_out", time_out_once_waiting)
    with agent_for(model, name) as agent:
        result = agent.run("Take your time", timeout=1, on_event=events.append)
        assert (result.ok, result.stopped_by) == (False, "timeout") and "+half\n" in result.diff
        eventually(lambda: not host_processes(seconds))
        model.will("Sorry.")
        assert agent.run("Go on").text == "Sorry."
        assert "Take your time" in json.dumps(model.turns[-1])


@pytest.mark.parametrize("name", ["claude-code", "codex"])
def test_a_lost_conversation_fails_once(name, model):
    model.will("One.", "Two.")
    with agent_for(model, name) as agent:
        agent.run("First")
        agent.exec("rm -r ~/.claude ~/.codex")
        assert "no longer has that conversation" in agent.run("Second").error
        assert agent.run("Second").text == "Two."


def test_the_dockerfile_gives_the_image_that_an_agent_uses(model):
    with agent_for(model) as agent:
        used = agent.exec("stat -Lc '%i %Y' $(which claude)").stdout
    with Room(image=Image.from_dockerfile(PROJECT / "images/claude-code")) as room:
        assert room.exec("stat -Lc '%i %Y' $(which claude)").stdout == used != ""


def test_node_and_git_are_provided_where_they_are_lacking(model, tmp_path):
    model.will(Shell("echo $FROM_IMAGE $(which node git) > found"), "Done.")
    with agent_for(model, "codex") as agent:
        result = agent.run_on_repo(make_repository(tmp_path / "app"), "Look around")
    assert result.ok and "+yes /opt/conda/bin/node /opt/conda/bin/git\n" in result.diff


def test_on_gvisor(model, tmp_path):
    origin = make_repository(tmp_path / "app")
    model.will(Write("new.txt", "one\n"), "All done.")
    with agent_for(model, wall="gvisor") as agent:
        result = agent.run_on_repo(origin, "Add a file.")
        assert result.ok and "+one" in result.diff
        assert "gVisor" in agent.exec("dmesg").stdout
