"""Repositories, diffs, doors and interfaces, on the quickest of the agents."""

import asyncio
import json
import os
import re
import stat
import sys
import threading

import pytest
from support import (
    PROJECT,
    cli,
    eventually,
    git,
    host_processes,
    must,
    serve_folder,
    unique_seconds,
    unused_port,
)
from support.agents import (
    KEY,
    TOKEN,
    Shell,
    Write,
    agent_for,
    apply,
    make_repository,
    model,  # noqa: F401
    serve_git,
)
from support.server import access, new_token

import sandroom
from sandroom import (
    Agent,
    AsyncAgent,
    ForbiddenError,
    InvalidRequestError,
    Limits,
    Network,
    NotFoundError,
    RepositoryError,
    Room,
    RoomClosedError,
    UnsupportedError,
)
from sandroom.api.operations import table
from sandroom.api.operations.agents import ConnectAgent
from sandroom.api.tenants import TenantPolicy
from sandroom.sdk.transport.embedded import embedded
from sandroom.sdk.transport.routing import call_now

pytestmark = pytest.mark.family("agent")

# ruff: noqa: F811


@pytest.fixture
def agent(model):
    with agent_for(model) as agent:
        yield agent


def files_of(folder, but=".git"):
    return {
        str(path.relative_to(folder)): (
            path.readlink() if path.is_symlink() else path.read_bytes(),
            path.lstat().st_mode & stat.S_IXUSR,
        )
        for path in folder.rglob("*")
        if but not in path.parts and (path.is_symlink() or path.is_file())
    }


CHANGES = r"""
printf 'one\r\nTWO\r\n' > crlf.txt; printf 'caf\351 noir\n' > latin; printf '\0\2' > blob
rm gone gone.bin; mv old 'né w
line'; chmod +x script; ln -s script link; : > empty; printf 'no end' > README
echo changed > kept.log; echo junk > junk.log; rm turns; mkdir turns; echo in > turns/folder
git add -A; git commit -qm 'By the agent'; git config diff.noprefix true
git config --global diff.external false; git config --global core.autocrlf true
mkdir -p inner/deep; git -C inner init -q; git -C inner/deep init -q; echo x > inner/deep/file
"""


def test_the_diff_carries_every_kind_of_change(agent, model, tmp_path):
    files = {"crlf.txt": "one\r\ntwo\r\n", "latin": b"caf\xe9\n", "blob": b"\0\1", "gone": "x\n"}
    files |= {"gone.bin": b"\0", "old": "old\n", "script": "true\n", "README": "hi\n", "turns": "t"}
    folder = make_repository(tmp_path / "app", **files, **{"kept.log": "tracked\n"})
    (folder / ".gitignore").write_text("*.log\n")
    (folder / ".gitattributes").write_text("*.txt text\nREADME -diff\n")
    model.will(Shell(CHANGES), "Done.")
    result = agent.run_on_repo(folder, "Change things")
    assert result.ok and "+no end\n" in result.diff
    assert agent.exec("git log -1 --format=%s").stdout == "By the agent\n"
    agent.exec("rm junk.log; tar -cf /tmp/all.tar --exclude=.git .")
    (tmp_path / "all.tar").write_bytes(agent.read_file("/tmp/all.tar"))
    (tmp_path / "wanted").mkdir()
    must("tar", "-xf", tmp_path / "all.tar", "-C", tmp_path / "wanted")
    (folder / ".gitattributes").rename(tmp_path / "attributes")  # or git would choose line ends
    apply(result.diff, folder)
    (tmp_path / "attributes").rename(folder / ".gitattributes")
    assert files_of(folder) == files_of(tmp_path / "wanted")
    assert "inner/deep/file" in files_of(folder)


def test_a_checkout_goes_as_it_is_without_its_secrets_and_stays_unchanged(agent, model, tmp_path):
    folder = make_repository(tmp_path / "app", edited="old\n", deleted="x\n")
    git(folder, "remote", "add", "origin", f"https://me:{TOKEN}@example.com/app")
    git(folder, "switch", "-qc", "feature")
    make_repository(folder / "vendored", part="of it\n")
    (folder / "edited").write_text("uncommitted\n")
    (folder / "deleted").unlink()
    (folder / ".gitignore").write_text(".env\n")
    (tmp_path / "outside").write_text(TOKEN)
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / ".env.local").write_text(TOKEN)
    for name in (".env", ".git-credentials", ".git/hooks/pre-push", "vendored/.git/description"):
        (folder / name).write_text(TOKEN)
    before = files_of(folder, but=None)
    model.will(Shell("echo more >> edited"), "Done.")
    result = agent.run_on_repo(folder, "Go on")
    assert result.ok and files_of(folder, but=None) == before
    assert agent.exec("git status -sb").stdout.split("\n")[:-1] == [
        *("## feature", " D deleted", " M edited"),
        *("?? .gitignore", "?? link", "?? vendored/"),
    ]
    assert (
        agent.exec("git log --format=%s; cat vendored/part").stdout == "The first commit\nof it\n"
    )
    assert agent.exec(["grep", "-rl", "-e", TOKEN, "-e", str(folder), "."]).exit_code == 1
    assert agent.exec("ls /tmp/*.tar").stdout == ""
    apply(result.diff, folder)
    assert (folder / "edited").read_text() == "uncommitted\nmore\n"


def test_other_shapes_of_local_repository(agent, tmp_path, monkeypatch):
    folder = make_repository(tmp_path / "app", README="first\n")
    git(folder, "tag", "v1")
    (folder / "README").write_text("second\n")
    git(folder, "commit", "-qam", "Second")
    git(tmp_path, "clone", "-q", "--bare", "app", "bare.git")
    git(tmp_path, "clone", "-q", "--depth=1", folder.as_uri(), "shallow")
    git(folder, "worktree", "add", "-q", "--detach", tmp_path / "linked", "v1")
    git(tmp_path, "init", "-q", "unborn")
    (tmp_path / "plain folder").mkdir()
    for name in ("unborn", "plain folder"):
        (tmp_path / name / "README").write_text(f"{name}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "bare.git"))  # as in a hook
    for repo, ref, text in [
        ("bare.git", None, "second\n2\n"),
        ("shallow", None, "second\n1\n"),
        ("linked", None, "first\n1\n"),
        ("app", "v1", "first\n1\n"),
        ("unborn", None, "unborn\n"),
        ((tmp_path / "plain folder").as_uri(), None, "plain folder\n"),
    ]:
        result = agent.run_on_repo(repo, "Look", ref=ref)
        assert (result.ok, result.diff) == (True, "")
        assert agent.exec("cat README; git rev-list --count HEAD").stdout == text
        assert agent.exec("ls -A; touch stale").stdout.split() == [".git", "README"]


def test_the_room_reaches_only_the_model_and_reads_only_its_repository(
    agent, servers, model, tmp_path
):
    folder = make_repository(tmp_path / "app")
    first = git(folder, "rev-parse", "HEAD").strip()
    git(folder, "commit", "-q", "--allow-empty", "-m", "Second")
    git(folder, "branch", "side")
    make_repository(tmp_path / "other")
    host, stranger = serve_git(servers, tmp_path), servers.start()
    url = host.url.replace("://", f"://me:{TOKEN}@")
    assert agent.run_on_repo(f"{url}/app/", "Look", ref=first).ok
    assert agent.exec("git rev-parse HEAD").stdout.strip() == first
    assert agent.run_on_repo(f"{url}/app", "Look", ref="side").ok
    assert agent.exec("git fetch -q && git branch --show-current").stdout == "side\n"
    other = "git ls-remote $(git remote get-url origin | sed s/app$/other/)"
    for command in ("git push origin HEAD:pushed", other, f"curl -fsS {stranger.url}"):
        assert "403" in agent.exec(command).stderr
    assert not stranger.requests and "pushed" not in git(folder, "branch")

    with pytest.raises(RepositoryError, match="nope"):
        agent.run_on_repo(f"{url}/other", "Look", ref="nope")
    assert agent.exec("git fetch -q && git branch --show-current").stdout == "side\n"
    assert agent.run_on_repo(folder, "Look").ok
    assert "403" in agent.exec(["git", "ls-remote", f"{host.url}/app"]).stderr

    with agent_for(model, network=Network(allow=[host.rule, stranger.rule])) as trusted:
        trusted.run_on_repo(f"{host.url}/app", "Look", git_token=TOKEN)
        assert trusted.exec(f"git push -q origin HEAD:pushed && curl -f {stranger.url}").ok
        assert not trusted.exec(other).ok  # the token is for the one repository


def test_a_public_repository_on_a_plain_web_server(agent, servers, tmp_path):
    git(make_repository(tmp_path / "app"), "clone", "-q", "--bare", ".", "../app.git")
    git(tmp_path / "app.git", "update-server-info")
    port = servers.start(serve_folder(tmp_path)).server_port
    assert agent.run_on_repo(f"http://localhost:{port}/app.git", "Look").ok
    assert agent.read_file("README") == b"hello\n"


def test_conversations_and_files_without_a_repository(agent, model, tmp_path):
    agent.write_file("README", "mine\n")
    model.will(Shell("echo more >> README"), "One.", "Two.", "Three.")
    first = agent.run("about apples " + "é" * 200_000)
    assert first.ok and " mine\n+more\n" in first.diff
    second = agent.run("about quinces", resume=False)
    assert second.conversation != first.conversation and "apples" not in json.dumps(model.turns[-1])
    assert agent.run("more", resume=first.conversation).text == "Three."
    assert "apples" in (sent := json.dumps(model.turns[-1])) and "quinces" not in sent
    with pytest.raises(NotFoundError, match="no conversation"):
        agent.run("more", resume="--help")
    with pytest.raises(RepositoryError, match="README is in the way"):
        agent.run_on_repo(make_repository(tmp_path / "app"), "Look")
    assert agent.run_on_repo(make_repository(tmp_path / "other", code="x"), "Look").diff == ""
    assert agent.read_file("README") == b"mine\nmore\n"
    assert "apples" not in json.dumps(model.turns[-1])


def test_a_diff_that_cannot_be_given_is_not_success(model):
    model.will(Shell("seq 100000 > numbers"), "Done.")
    with agent_for(model, limits=Limits(output="100KiB")) as agent:
        result = agent.run("Count")
        assert (result.ok, result.text, result.diff) == (False, "Done.", "")
        assert "limits.output" in result.error and agent.exec("test -s numbers").ok


def test_mistakes_are_found_before_anything_is_installed(served, servers, model, tmp_path):
    client, private = served.client(served.token(host_access=True)), serve_git(servers, tmp_path)
    page = servers.start(lambda request: b"<!doctype html>")
    (make_repository(tmp_path / "app") / "src").mkdir()
    for error, words, name, options in [
        (InvalidRequestError, "Did you mean 'claude-code'", "claude", {}),
        (InvalidRequestError, "ANTHROPIC_API_KEY", "claude-code", {"api_key": None}),
        (InvalidRequestError, "OPENAI_API_KEY", "codex", {"api_key": " "}),
        (InvalidRequestError, "no permission mode", "opencode", {"permission_mode": "yolo"}),
        (UnsupportedError, "sandbox cannot start", "codex", {"permission_mode": "plan"}),
        (UnsupportedError, "anthropic/NAME", "opencode", {"model": "other/model"}),
        (InvalidRequestError, "cannot name a model", "codex", {"model": "--help"}),
        (InvalidRequestError, "unencrypted", "codex", {"base_url": "http://example.com"}),
        (InvalidRequestError, "not an http", "codex", {"base_url": "example.com"}),
        (InvalidRequestError, "Did you mean 'model'", "codex", {"modle": "x"}),
        (InvalidRequestError, "no wall", "codex", {"wall": "brick"}),
        (UnsupportedError, "isolate wall", "codex", {"wall": "isolate"}),
        (NotFoundError, "no image", "codex", {"image": "nope"}),
    ]:
        with pytest.raises(error, match=words):
            Agent(
                name, **{"api_key": KEY, "base_url": model.url, "client": client} | options
            ).init()
    with agent_for(model, client=client) as agent:
        for error, words, repo, options in [
            (RepositoryError, "cannot be reached", f"http://127.0.0.1:{unused_port()}/app", {}),
            (RepositoryError, "401", f"{private.url}/app", {}),
            (RepositoryError, "401", f"{private.url}/app", {"git_token": "not-the-token"}),
            (RepositoryError, "404", f"{private.url}/nope", {"git_token": TOKEN}),
            (RepositoryError, "web page", f"{page.url}/app", {}),
            (RepositoryError, "no folder", tmp_path / "nope", {}),
            (RepositoryError, "inside the repository", tmp_path / "app/src", {}),
            (RepositoryError, "nope", tmp_path / "app", {"ref": "nope"}),
            (InvalidRequestError, "SSH", "git@example.com:team/app.git", {}),
            (InvalidRequestError, "not an http", f"https://me:{TOKEN}@example.com/a?b", {}),
            (InvalidRequestError, "cannot name a branch", f"{private.url}/app", {"ref": "-x"}),
            (InvalidRequestError, "prompt is empty", tmp_path / "app", {"prompt": " \n"}),
        ]:
            with pytest.raises(error, match=words) as raised:
                agent.run_on_repo(repo, **{"prompt": "Look"} | options)
            assert TOKEN not in str(raised.value)
    created = sandroom.events(type="room.created", client=client)
    assert len(created) == 5 and not sandroom.events(type="exec", client=client)


def test_first_calls_from_threads_share_one_room(agent):
    names = []
    threads = [threading.Thread(target=lambda: names.append(agent.id)) for _ in range(4)]
    for step in ("start", "join"):
        [getattr(thread, step)() for thread in threads]
    assert len(names) == 4 and len(set(names)) == 1
    assert Room.connect(agent.id).exec("claude --version").ok and KEY not in repr(
        vars(agent._inner)
    )
    assert agent.state == "running"
    Room.connect(agent.id).sleep()
    assert agent.state == "sleeping"
    agent.close()
    assert agent.state == "closed"
    with pytest.raises(RoomClosedError):
        agent.run("Anything")


def test_async_events_are_live_and_a_cancelled_run_is_stopped(model):
    seconds = unique_seconds()
    model.will(Shell(f"python3 -c 'import time; time.sleep(600)' {seconds}"), "Stopped.")

    async def main():
        events = asyncio.Queue()
        async with AsyncAgent(api_key=KEY, base_url=model.url) as agent:
            running = asyncio.create_task(agent.run("Wait", on_event=events.put))
            assert seconds in (await events.get()).text
            await asyncio.to_thread(eventually, lambda: host_processes(seconds))
            running.cancel()
            await asyncio.to_thread(eventually, lambda: not host_processes(seconds))
            assert (await agent.run("And?", resume=False)).text == "Stopped."

    asyncio.run(main())


def test_the_command(model, tmp_path):
    folder = make_repository(tmp_path / "app")
    env = os.environ | {"ANTHROPIC_API_KEY": f"{KEY}\r\n", "ANTHROPIC_BASE_URL": model.url}
    model.will(Write("note", "x\n"), "Done \x1b[2J.")
    done = cli("agent", "Claude-Code", folder, "Write a note", env=env)
    assert done.returncode == 0 and not (folder / "note").exists()
    assert "> Write /workspace/note\nDone \\x1b[2J.\nsandroom: 1 file changed" in done.stderr
    apply(done.stdout, folder)
    assert (folder / "note").read_text() == "x\n"
    model.will(Write("other", "x\n"), "Done.")
    flags = ["--json", "--permission-mode", "default"]
    done = cli("agent", "claude-code", ".", "-", *flags, env=env, cwd=folder, input="\ufeffWrite")
    assert done.returncode == 1 and json.loads(done.stdout)["denials"][0]["tool"] == "Write"
    done = cli("agent", "codex", folder, "Write", "--base-url", model.url, env=env)
    assert done.returncode == 125 and "OPENAI_API_KEY" in done.stderr


def test_the_manuals_example(model, tmp_path):
    (example,) = re.findall(
        r"```py\n(.*?)```", (PROJECT / "docs/reference/agents.md").read_text(), re.DOTALL
    )
    folder = make_repository(tmp_path / "app")
    model.will(Write("fix", "x\n"), "Fixed.", Write("test", "y\n"), "Added.")
    env = os.environ | {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    assert "Added." in must(sys.executable, "-c", example, cwd=folder, env=env)
    assert git(folder, "status", "-s") == "?? fix\n?? test\n"


@pytest.fixture
def owner(served, model):
    """A token of the tenant whose images the embedded engine has built."""
    kept = []
    policy = TenantPolicy(allow=(model.server.rule,), limits=Limits(disk="1GiB", timeout=100))
    access().change_policy("local", lambda earlier: kept.append(earlier) or policy)
    yield lambda *scopes: new_token("local", scopes)
    access().change_policy("local", lambda _: kept[0])


def test_through_a_server(served, owner, model, servers, tmp_path):
    client, seen = served.client(owner("agents")), []
    model.will(Write("note", "x\n"), "Done.")
    with agent_for(model, client=client) as agent:
        folder = make_repository(tmp_path / "app")
        result = agent.run_on_repo(folder, "Write a note", on_event=seen.append)
        assert result.ok and seen == result.events and result.usage.output_tokens == 14
        agent.write_file("data", data := os.urandom(5 << 20))
        assert agent.read_file("data") == data and agent.exec("cat note").stdout == "x\n"
        assert (agent.enforced.disk, agent.enforced.timeout) == (1 << 30, 100)
        with pytest.raises(ForbiddenError, match="ceiling"):
            agent.run("Anything", timeout=101)
        closed = servers.start()
        for each in (agent, agent_for(model, client=client)):
            with pytest.raises(ForbiddenError, match="may not allow"):
                each.run_on_repo(f"{closed.url}/app", "Look")
    apply(result.diff, folder)
    for words, options in [
        ("may not allow", {"base_url": closed.url}),
        ("'doors' scope", {"network": Network(allow=[model.server.rule])}),
        ("ceiling", {"limits": Limits(disk="2GiB")}),
        ("'agents' scope", {"client": served.client(owner("rooms", "exec"))}),
    ]:
        with pytest.raises(ForbiddenError, match=words):
            agent_for(model, **{"client": client} | options).init()
    assert not closed.requests


def test_over_http_and_another_tenants_agent_does_not_exist(served, owner, model, tmp_path):
    http, other = served.http(owner("agents", "rooms")), served.http()
    assert "API key" in http.post("/api/agents", json={"name": "codex"}).json()["error"]["message"]
    reply = http.post(
        "/api/agents", json={"name": "claude-code", "api_key": KEY, "base_url": model.url}
    )
    assert reply.status_code == 201 and KEY not in reply.text
    link = f"/api/agents/{(name := reply.json()['id'])}"
    assert http.get(f"/api/rooms/{name}").json()["labels"]["kind"] == "agent"
    assert [item["id"] for item in http.get("/api/agents").json()["items"]] == [name]
    assert http.put(f"{link}/files", json={"path": "a", "data": "one\n"}).status_code == 204
    model.will(Shell("echo two >> a"), "Done.")
    result = http.post(f"{link}/run", json={"prompt": "Add a line"}).json()
    assert result["ok"] and " one\n+two\n" in result["diff"]
    assert http.get(f"{link}/files", params={"path": "a"}).text == "one\ntwo\n"

    folder = make_repository(tmp_path / "app")  # a path is never the server's
    for field, status in (("repo", 400), ("archive", 422)):
        reply = http.post(f"{link}/run", json={"prompt": "Look", field: str(folder)})
        assert reply.status_code == status, reply.text

    bodies = {"prompt": "Look", "command": "true", "path": "a", "data": ""}
    kinds = [kind for kind in table.operations() if "{agent}" in kind.route]
    for kind in kinds:
        method, route = kind.route.format(agent=name, transfer="t").split()
        fields = {field: bodies[field] for field in kind.__struct_fields__ if field in bodies}
        where = "json" if method in ("POST", "PUT") else "params"
        assert other.request(method, route, **{where: fields}).status_code == 404
    assert len(kinds) == 8 and other.get("/api/agents").json()["items"] == []
    assert http.post(f"{link}/exec", json={"command": "cat a"}).json()["stdout"] == "one\ntwo\n"
    room = http.post("/api/rooms", json={}).json()["id"]  # the scope opens no other room
    assert http.post(f"/api/agents/{room}/exec", json={"command": "true"}).status_code == 404
    for each in (link, f"/api/rooms/{room}"):
        assert http.delete(each).status_code == 204
    assert http.get("/api/agents").json()["items"] == []


def test_a_saved_agent_goes_on_with_its_conversation_once_it_has_its_key(agent, model, tmp_path):
    model.will(Write("first", "1\n"), "Done.", "Still here.")
    before = agent.run_on_repo(make_repository(tmp_path / "app"), "Remember the word plum.")
    engine = embedded()
    release = engine.wiring.keeper.release(engine.wiring.registry.find("local", agent.id))
    asyncio.run_coroutine_threadsafe(release, engine._loop).result()
    sandroom.shutdown()
    with pytest.raises(sandroom.ConflictError, match="given again"):
        agent.run("Go on.")
    call_now(None, ConnectAgent(agent=agent.id, api_key=KEY))
    after = agent.run("Go on.")
    assert after.ok and "plum" in json.dumps(model.turns[-1])
    assert (after.conversation, after.diff) == (before.conversation, before.diff)
