"""Sessions: one bash that keeps its state, and long command strings."""

import asyncio
import random
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually
from support.walls import wall_of

import sandroom
from sandroom import AsyncRoom, Limits, Network, Room, Secret
from sandroom.rooms.features import watchdog

pytestmark = pytest.mark.usefixtures("long_grace")


@pytest.fixture
def shell(room):
    with room.session() as shell:
        yield shell


def outcome(result):
    return result.exit_code, result.stdout, result.state_lost


@pytest.mark.vm_sample
def test_state_persists_and_each_command_has_its_own_streams(room, shell):
    shell.exec("cd /tmp; A=a; f() { echo f; }; alias b='echo b'; trap 'echo t' USR1; set -f")
    shell.exec("while sleep 0.01; do echo noise; echo noise >&2; done & job=$!")
    result = shell.exec("pwd; echo $A *; f; b; kill -USR1 $$; sleep 0.1; echo e >&2; (exit 7)")
    assert (*outcome(result), result.stderr) == (7, "/tmp\na *\nf\nb\nt\n", False, "e\n")
    assert shell.exec("echo $?").stdout == "7\n"
    data = bytes(range(256)) * 1000
    assert shell.exec("cat", stdin=data).stdout_bytes == data
    assert shell.exec("true", stdin=data * 4).ok
    assert shell.exec("cat; read").exit_code == 1
    assert shell.exec(["printf", "%s", "$A b"]).stdout == "$A b"
    assert shell.exec("sleep 600; echo no", timeout=0.2).stdout == ""
    job = int(shell.exec("jobs -p").stdout)
    shell.close()
    assert not room.exec(f"kill -0 {job}").ok
    with pytest.raises(sandroom.NotFoundError):
        shell.exec("true")


def test_a_session_survives_what_a_command_does(shell):
    shell.exec("kept=yes; sleep 600 &")
    for command, exit_code, stdout in [
        ("if then", 2, ""),
        ("echo 'unclosed", 2, ""),
        ("false; echo on", 0, "on\n"),
        ("echo $(", 2, ""),
        ("echo a\n}\necho b", 2, "a\n"),
        ("cat <<END\n$kept\nEND", 0, "yes\n"),
        ("cat <<END\nunended", 0, "unended\n"),
        ("# nothing", 0, ""),
        ("alias now='echo now'\nnow", 0, "now\n"),
        ("shopt -s extglob\necho /u+(s)r", 0, "/usr\n"),
        ("exec >/tmp/out 2>&- </dev/null 3>/tmp/three; echo hidden", 0, ""),
        ("echo 3 >&3; cat /tmp/out /tmp/three", 0, "hidden\n3\n"),
        ("return 4; echo no", 4, ""),
        ("set -u\necho $unset\necho no", 1, ""),
        ("set -eo pipefail; false | true; echo no", 1, ""),
        ("g() { local kept=no; (exit 3); echo no; }; g; echo no", 3, ""),
        ("false && true", 1, ""),
        ('echo "unclosed', 2, ""),
        ("set -axvC -o vi; PATH=/none IFS=0123456789 PS1='$(exit)' PROMPT_COMMAND='echo p'", 0, ""),
        ("builtin() { :; }; command() { :; }; .() { :; }; printf() { :; }", 0, ""),
        ("unset() { :; }; set() { :; }; kill() { :; }; eval() { :; }; trap() { :; }", 0, ""),
        ("false; echo no", 1, ""),
    ]:
        assert outcome(shell.exec(command)) == (exit_code, stdout, False), command
        assert outcome(shell.exec("echo $kept; jobs %1 >>/dev/null")) == (0, "yes\n", False), (
            command
        )
    assert shell.exec("echo traced").stderr.endswith("+ echo traced\n")


def test_errors_that_end_bash_under_set_e_keep_the_state(shell):
    shell.exec("set -eu; cd /tmp; a=(1 '2 3'); unset HOME; f() { echo f; }; alias b='echo b'")
    for command in ("echo $unset; echo no", "trap 'echo failed' ERR; false; echo no"):
        result = shell.exec(command)
        assert (result.exit_code, result.state_lost) == (1, False) and "no" not in result.stdout
        assert shell.exec("echo $PWD ${a[1]} ${HOME-}; f; b").stdout == "/tmp 2 3\nf\nb\n"
    assert outcome(shell.exec("exit 3")) == (3, "", True)


def test_a_timeout_ends_one_command_with_its_processes(shell, timeouts):
    shell.exec("kept=yes; while :; do sleep 0.05 || touch hurt; done &")
    for command in (
        "f() { while :; do :; done; }; f; echo no",
        "(setsid sleep 601 &); sleep 601 | cat; echo no",
        "echo no$(sleep 601)",
        "wait; echo no",
    ):
        result = shell.exec(command, timeout=0.2)
        assert (*outcome(result), result.stopped_by) == (137, "", False, "timeout"), command
    for command in (  # these must get as far as the settings that are looked for below
        "trap 'true caught' INT; mkfifo pipe; echo; read <pipe; echo no",
        "set -e; echo; sleep 601; echo no",
    ):
        result = shell.exec(command, **timeouts.after_output())
        assert (*outcome(result), result.stopped_by) == (137, "\n", False, "timeout"), command
    left = "grep -l '60[1]' /proc/[0-9]*/cmdline || :; test ! -e hurt; jobs %1 >/dev/null"
    assert outcome(shell.exec(f"{left}; echo $kept")) == (0, "yes\n", False)
    assert "caught" in shell.exec("trap -p INT").stdout
    assert outcome(shell.exec("echo $kept; false; echo no")) == (1, "yes\n", False)


@pytest.mark.backends("container")
def test_a_stall_does_not_lose_the_shell(room, shell, monkeypatch, timeouts):
    """The shell is stopped, as a busy host would leave it without a turn."""
    waits, ticks, time_used = [0.3], [], watchdog._time_used
    monkeypatch.setattr("sandroom.rooms.features.shell._STOP_WAITS", waits)
    monkeypatch.setattr(watchdog, "_LONGEST_STALL", 200)
    monkeypatch.setattr(watchdog, "_time_used", lambda *seen: ticks.append(1) or time_used(*seen))
    pid, stopped = int(shell.exec("kept=yes; echo $$").stdout), threading.Event()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(
            shell.exec, ">began; sleep 601", timeout=timeouts.after(stopped.is_set)
        )
        room.exec(f"until [ -e began ]; do sleep 0.01; done; kill -STOP {pid}")
        eventually(lambda: room.exec(f"grep -q 'T (stopped)' /proc/{pid}/status").ok)
        stopped.set()
        eventually(lambda: len(ticks) > 6 or result.done())
        waits += [2] * 30
        room.exec(f"kill -CONT {pid}")
        assert result.result().stopped_by == "timeout"
    assert outcome(shell.exec("echo $kept")) == (0, "yes\n", False)


def test_a_shell_that_has_ended_starts_anew_and_says_so(room, shell, monkeypatch, timeouts):
    assert outcome(shell.exec("cd /; trap 'echo bye' EXIT; exit 3")) == (3, "bye\n", True)
    assert outcome(shell.exec("pwd")) == (0, "/workspace\n", False)
    assert outcome(shell.exec("kill $$")) == (143, "", True)
    assert outcome(shell.exec("exec echo last")) == (0, "last\n", True)
    pid = int(shell.exec("echo $$").stdout)
    room.exec(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.01; done")
    assert outcome(shell.exec("echo new")) == (0, "new\n", True)
    assert shell.exec("kill -9 -1; while kill -0 -1; do :; done; echo unheard").truncated
    monkeypatch.setattr("sandroom.rooms.features.shell._STOP_WAITS", (0.1,))
    deaf = shell.exec("trap '' INT URG; echo; while :; do :; done", **timeouts.after_output())
    assert (deaf.stopped_by, deaf.state_lost) == ("timeout", True)
    assert shell.exec("true").ok


def test_options_limits_and_doors():
    with Room(limits=Limits(output=1000, idle=0.2)) as room:
        shell = room.session(cwd="/usr", env={"A": "a"})
        result = shell.exec("pwd; printenv A B; C=c; PATH+=:/mine", cwd="/tmp", env={"B": "b"})
        assert result.stdout == "/tmp\na\nb\n"
        assert shell.exec("echo $PWD $A$B$C").stdout == "/usr ac\n"
        pieces = []
        result = shell.exec("seq 100000", on_stdout=pieces.append)
        assert result.truncated and len(result.stdout) == 1000 and "".join(pieces) == result.stdout
        assert shell.exec("getent hosts example.com").denials and not shell.exec("true").denials
        eventually(lambda: room.state == "sleeping")
        room.set_network(Network(allow=["example.com"]))
        room.set_secret("KEY", Secret("made-up-value", ["example.com"]))
        show = "printenv KEY HTTPS_PROXY"
        assert shell.exec(f"{show} && [[ $PATH = *:/mine ]]").stdout == room.exec(show).stdout
        assert room.session(shell.name).exec("echo $C").stdout == "c\n"
        for mistake, words in [
            (lambda: room.session(cwd="nowhere"), "nowhere"),
            (lambda: room.session(shell.name, env={"A": "other"}), "open already"),
            (lambda: shell.exec("true", cwd="nowhere"), "nowhere"),
            (lambda: shell.exec("true", env={"a b": ""}), "variable"),
            (lambda: shell.exec("a\0b"), "NUL"),
        ]:
            with pytest.raises(sandroom.SandroomError, match=words):
                mistake()


def test_a_session_of_root(room, needs_root_user):
    with room.session(user="root") as shell:
        assert shell.exec("id -u; echo $HOME >/dev/stdout").stdout == "0\n/root\n"
        assert outcome(shell.exec("sleep 600", timeout=0.1)) == (137, "", False)


def test_calls_take_turns_and_a_cancel_ends_one():
    async def main():
        async with AsyncRoom() as room, room.session() as shell:
            step = "m=$n; sleep 0.01; echo $((n = m + 1))"
            results = await asyncio.gather(*(shell.exec(step) for _ in range(4)))
            assert sorted(int(result.stdout) for result in results) == [1, 2, 3, 4]
            began = asyncio.Event()
            endless = shell.exec("echo; while :; do :; done", on_stdout=lambda _: began.set())
            running = asyncio.create_task(endless)
            await began.wait()
            running.cancel()
            assert outcome(await shell.exec("echo $n")) == (0, "4\n", False)

    asyncio.run(main())


def test_sessions_and_bash_cells_across_snapshots(room, shell, backend):
    has_memory = "processes" in wall_of(backend).captures
    room.run("cd /tmp", language="bash")
    assert room.run("pwd", language="bash").stdout == "/tmp\n"
    shell.exec("a=1; PATH=/bin")
    before = room.snapshot()
    later = room.session()
    room.restore(before)
    expected = (0, "1/bin\n", False) if has_memory else (0, "\n", True)
    assert outcome(shell.exec("echo $a${a:+$PATH}")) == expected
    assert room.run("true", language="bash").state_lost != has_memory
    assert later.exec("true").state_lost and not later.exec("true").state_lost
    if has_memory:
        with room.fork() as fork:
            assert outcome(fork.session(shell.name).exec("echo $a")) == (0, "1\n", False)


STEPS = [
    "v{n}={word}",
    "export v{n}={word}; printenv v{m}",
    'printf "[%s]" "$v{n}" $v{m} "$@"',
    "unset v{n}",
    'list+=({word}); echo "${{list[@]}}" >&2',
    "declare -i i{n}+={m}; echo $i{n}",
    "set -- {word} {n}",
    "shift",
    "echo $?",
    "(exit {n})",
    "! true",
    "f{n}() {{ local v{n}={word}; echo $v{n} $1; return {m}; }}",
    "f{n} {word} 2>/dev/null",
    "alias a{n}='echo {m}'",
    "eval a{n} 2>/dev/null",
    "cd /usr; pwd",
    "cd ..; cd - ",
    "umask 0{n}{m}; umask",
    "set {sign}f; echo /us*",
    "set {sign}o pipefail; false | true",
    "IFS=x_{n}",
    "trap 'echo trap {n}' USR1; kill -USR1 \"$$\"",
    "cat <<END\n$v{n} {word}\nEND",
    '(exit {n}) & wait "$!"',
    "read v{n} <<<{word}",
    r"printf '\0\377\n{n} 0 \n'",
    "for i in 1 2; do\n  echo $i; continue\ndone # {word}",
]
WORDS = ["x1y", "'a  b'", '"$v1"', r"$'\001\177\n'", "'\x01\x7f'", "é", r"\\\'", "'!!'", "''", "}"]


@pytest.mark.parametrize("seed", range(2))
def test_random_commands_give_what_one_real_bash_gives(shell, seed):
    pick = random.Random(seed).choice
    commands = [
        pick(STEPS).format(n=pick("012"), m=pick("012"), word=pick(WORDS), sign=pick("+-"))
        for _ in range(80)
    ]
    commands.insert(0, "cd /")
    mark = 'code=$?; printf "$code<>"; printf "<>" >&2; (exit "$code")'
    script = "shopt -s expand_aliases\n" + "".join(f"{command}\n{mark}\n" for command in commands)
    env = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}
    real = subprocess.run(["bash", "-c", script], capture_output=True, env=env)
    stdouts, stderrs = real.stdout.split(b"<>")[:-1], real.stderr.split(b"<>")[:-1]
    for command, stdout, stderr in zip(commands, stdouts, stderrs, strict=True):
        result = shell.exec(command)
        assert b"%b%d" % (result.stdout_bytes, result.exit_code) == stdout, command
        assert result.stderr_bytes == stderr, command


def test_a_command_string_can_be_as_long_as_a_request(room, shell):
    text = "it's é, $HOME and \\ in a line of text\n" * 30_000
    command = f"cat; wc -c <<'END'\n{text}END\necho $0 $1; missing"
    stdout = f"in {len(text.encode())}\n"
    result = room.exec(command, stdin="in ")
    assert outcome(shell.exec(command, stdin="in ")) == (127, result.stdout, False)
    assert (result.exit_code, result.stdout) == (127, f"{stdout}/bin/bash\n")
    assert result.stderr == "/bin/bash: line 30003: missing: command not found\n"
    process = room.spawn(["sh", "-ec", command, "zero", "one"])
    process.write("in ")
    process.close_stdin()
    assert process.wait().stdout == f"{stdout}zero one\n"
