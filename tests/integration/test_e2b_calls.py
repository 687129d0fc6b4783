"""Every public call of E2B's SDKs is either made here, or in the manual's list of refusals."""

import fnmatch
import functools
import inspect
import re

import e2b
import e2b_code_interpreter
import pytest
from e2b import PtySize, Secret, Template, Volume
from e2b.sandbox_async.commands import command as async_commands
from e2b.sandbox_async.commands import pty as async_pty
from e2b.sandbox_async.filesystem import filesystem as async_files
from e2b.sandbox_sync.commands.command import Commands
from e2b.sandbox_sync.commands.pty import Pty
from e2b.sandbox_sync.filesystem.filesystem import Filesystem
from e2b_code_interpreter import Sandbox
from support import PROJECT, eventually
from support.e2b import CLASSES, public_calls, tenant  # noqa: F401

pytestmark = pytest.mark.family("e2b")


def is_listed(call):
    section = (PROJECT / "docs/reference/e2b.md").read_text().partition("## What is refused")[2]
    rows = re.findall(r"^\| (.*?) \| .+ \|$", section.partition("\n## ")[0], re.MULTILINE)
    return any(fnmatch.fnmatchcase(call, it) for it in re.findall(r"`(.+?)`", " ".join(rows)))


@pytest.fixture
def succeeded(monkeypatch):
    """The calls that have returned during the test."""
    names = set()

    class Recording:
        def __init__(self, name, original):
            self.name, self.original = name, original

        def __get__(self, instance, owner):
            return functools.partial(self.call, self.original.__get__(instance, owner))

        def call(self, function, /, *arguments, **options):
            result = function(*arguments, **options)
            names.add(self.name)
            return result

    for call in public_calls():
        kind, name = CLASSES[call.partition(".")[0]], call.partition(".")[2]
        monkeypatch.setattr(kind, name, Recording(call, inspect.getattr_static(kind, name)))
    return names


def use_files(sandbox, http):
    files = sandbox.files
    assert files.make_dir("d")
    watch = files.watch_dir("d")
    files.write_files([{"path": "d/a", "data": "1"}])
    assert eventually(watch.get_new_events)[0].name == "a"
    watch.stop()
    assert files.rename(files.write("d/b", "2").path, "d/c").size == files.get_info("d/a").size
    files.remove("d/a")
    assert not files.exists("d/a") and [entry.name for entry in files.list("d")] == ["c"]
    assert http.post(sandbox.upload_url("d/c"), content=b"3").is_success
    assert http.get(sandbox.download_url("d/c")).text == files.read("d/c") == "3"


def use_commands(sandbox):
    commands, pty = sandbox.commands, sandbox.pty
    first, second = (commands.run("cat", background=True, stdin=True) for _ in "12")
    first.disconnect()
    again = commands.connect(first.pid)
    commands.send_stdin(first.pid, "a"), commands.stream_input(first.pid, ["b"])
    again.send_stdin("c"), again.close_stdin()
    assert again.wait().stdout == "abc" and [it.pid for it in commands.list()] == [second.pid]
    assert second.kill()
    terminal = pty.create(PtySize(rows=10, cols=50))
    pty.resize(terminal.pid, PtySize(rows=3, cols=4))
    pty.send_stdin(terminal.pid, b"stty size "), pty.stream_input(terminal.pid, [">size\n"])
    eventually(lambda: sandbox.files.exists("size") and sandbox.files.read("size") == "3 4\n")
    assert pty.connect(terminal.pid).pid == terminal.pid and pty.kill(terminal.pid)


def use_git(sandbox):
    git = sandbox.git
    git.configure_user("Ann", "ann@example.invalid")
    git.dangerously_authenticate("ann", "made-up", host="git.invalid")
    assert git.get_config("user.name") == "Ann"
    git.init("/tmp/origin", bare=True, initial_branch="main")
    git.init("work", initial_branch="main")
    git.remote_add("work", "origin", "/tmp/origin")
    assert git.remote_get("work", "origin") == "/tmp/origin"
    sandbox.files.write("work/a", "1")
    git.add("work"), git.commit("work", "First"), git.push("work", "origin", "main")
    git.clone("/tmp/origin", "copy"), git.pull("copy")
    git.create_branch("copy", "other"), git.checkout_branch("copy", "main")
    git.delete_branch("copy", "other")
    assert git.branches("copy").branches == ["main"]
    sandbox.files.write("copy/a", "2")
    git.add("copy"), git.reset("copy"), git.restore("copy", ["a"])
    assert git.status("copy").is_clean and sandbox.files.read("copy/a") == "1"


def use_cells(sandbox):
    context = sandbox.create_code_context()
    assert sandbox.run_code("x = 1; x", context=context).text == "1"
    assert sandbox.list_code_contexts()[-1].id == context.id
    sandbox.restart_code_context(context)
    sandbox.remove_code_context(context)


def use_lifecycle(sandbox):
    sandbox.set_timeout(100), sandbox.set_paused_retention(200), sandbox.update_network({})
    assert sandbox.get_metrics() and sandbox.get_host(80).startswith(f"80-{sandbox.sandbox_id}.")
    assert sandbox.beta_pause() and sandbox.get_info().state == "paused"
    assert sandbox.connect().is_running() and sandbox.fork()[0].kill()
    assert [info.sandbox_id for info in Sandbox.list().next_items()] == [sandbox.sandbox_id]
    one, _ = sandbox.create_snapshot("one"), sandbox.create_snapshot("two")
    assert Template.exists("two") and Template.delete("two") and not Template.exists("two")
    assert sandbox.list_snapshots().next_items() == [one] and Sandbox.delete_snapshot("one")


def test_each_call_works_or_is_listed(served, succeeded):
    sandbox = Sandbox.create()
    use_files(sandbox, served.http(""))
    for use in (use_commands, use_git, use_cells, use_lifecycle):
        use(sandbox)
    assert public_calls() - succeeded == set(filter(is_listed, public_calls()))


def test_each_listed_call_says_that_it_is_refused():
    recipe, build = Template().from_base_image(), e2b.BuildInfo("t", "b", "name", "name")
    tried = {
        "Template.build": lambda: Template.build(recipe, "name"),
        "Template.build_in_background": lambda: Template.build_in_background(recipe, "name"),
        "Template.get_build_status": lambda: Template.get_build_status(build),
        "Template.list_builds": lambda: Template.list_builds("name").next_items(),
        "Template.list": lambda: Template.list().next_items(),
        "Template.get_info": lambda: Template.get_info("name"),
        "Template.assign_tags": lambda: Template.assign_tags("name", "tag"),
        "Template.remove_tags": lambda: Template.remove_tags("name", "tag"),
        "Template.get_tags": lambda: Template.get_tags("name"),
        "Secret.create": lambda: Secret.create("name", "value"),
        "Secret.update": lambda: Secret.update("name", "value"),
        "Secret.get_info": lambda: Secret.get_info("name"),
        "Secret.list": lambda: Secret.list().next_items(),
        "Secret.exists": lambda: Secret.exists("name"),
        "Secret.destroy": lambda: Secret.destroy("name"),
        "Volume.create": lambda: Volume.create("name"),
        "Volume.connect": lambda: Volume.connect("name"),
        "Volume.get_info": lambda: Volume.get_info("name"),
        "Volume.list": Volume.list,
        "Volume.destroy": lambda: Volume.destroy("name"),
    }
    for call in tried.values():
        with pytest.raises(Exception, match="Sandroom does not support"):
            call()
    # The others need a volume, or a sandbox with the MCP gateway, and neither can be made.
    others = set(filter(is_listed, public_calls())) - tried.keys()
    assert all(re.match(r"Volume\.|Sandbox\.get_mcp_", call) for call in others), others


def test_the_async_sdk_has_no_other_calls():
    twins = {
        e2b_code_interpreter.AsyncSandbox: Sandbox,
        async_files.Filesystem: Filesystem,
        async_commands.Commands: Commands,
        async_pty.Pty: Pty,
        e2b.AsyncTemplate: Template,
        e2b.AsyncVolume: Volume,
        e2b.AsyncSecret: Secret,
    }
    for twin, kind in twins.items():
        assert {name for name in {*dir(twin)} - {*dir(kind)} if name[0] != "_"} == set(), twin
