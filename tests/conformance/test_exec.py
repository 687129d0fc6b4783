import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, host_processes, processes_in, unique_seconds
from support.walls import wall_of

import sandroom
from sandroom import AsyncRoom, Limits, Room


def test_a_string_goes_to_bash_and_a_list_is_argv(room):
    assert room.exec("echo $((6 * 7)) {a,b}").stdout == "42 a b\n"
    assert room.exec(["echo", "$HOME; `id`", ""]).stdout == "$HOME; `id` \n"


@pytest.mark.rootless_gvisor
@pytest.mark.vm_sample
def test_streams_options_and_exit_code(room):
    command = "cat; echo $PWD $A >/dev/stderr; exit 3"
    result = room.exec(command, stdin="in", cwd="/tmp", env={"A": "b"})
    assert (result.stdout, result.stderr, result.exit_code) == ("in", "/tmp b\n", 3)
    assert room.exec("echo -n $A").stdout == ""


def test_a_background_child_does_not_delay_the_result_and_lives_until_close():
    seconds = unique_seconds()
    with Room() as room:
        result = room.exec(f"sleep {seconds} & echo up")
        assert (result.stdout, result.stopped_by) == ("up\n", None)
        eventually(lambda: processes_in(room, seconds))
    assert not host_processes(seconds)


def test_a_background_child_can_still_print(room):
    room.exec("(sleep 0.2; seq 100000 && touch done) &")
    eventually(lambda: room.exec("test -e done").ok)


def test_a_character_that_arrives_in_pieces_is_whole(room):
    pieces = []
    command = r"for b in '\350' '\252' '\236'; do printf $b; sleep 0.1; done"
    assert room.exec(command, on_stdout=pieces.append).stdout == "語"
    assert pieces == ["語"]


def test_output_is_streamed_before_the_end_and_a_callback_can_use_the_room(room):
    command = "echo waiting; until [ -e go ]; do sleep 0.01; done"
    assert room.exec(command, on_stdout=lambda _: room.write_file("go", "")).ok


@pytest.mark.vm_sample
def test_a_timeout_kills_the_whole_tree_and_spares_other_commands(room, timeouts):
    spared, doomed = unique_seconds(), unique_seconds()
    room.exec(f"sleep {spared} &")
    eventually(lambda: processes_in(room, spared))
    command = f"""(until [ -e go ]; do sleep 0.05; done; touch late) &
        (setsid sleep {doomed} &); setsid sh -c 'echo; exec sleep {doomed}' & wait"""
    result = room.exec(command, **timeouts.after_output())
    assert result.stopped_by == "timeout" and not result.ok
    assert not processes_in(room, doomed) and processes_in(room, spared)
    assert room.exec("touch go; sleep 0.5; ls").stdout == "go\n"


@pytest.mark.parametrize("disguise", ["ulimit -x 1", "ulimit -R 5", "ulimit -x 0 -R 0"])
def test_a_process_cannot_slip_out_of_its_tree(room, disguise, timeouts):
    if wall_of(room.enforced.wall).own_kernel:  # which marks a tree with two other limits
        disguise = disguise.replace("-x 1", "-x 0").replace("-x", "-m").replace("-R", "-f")
    room.exec("true")  # so that tag 1 is another command's
    seconds = unique_seconds()
    command = f"({disguise} && setsid sh -c 'printf set; exec sleep {seconds}' &); sleep 600"
    result = room.exec(command, **timeouts.after_output())
    assert result.stdout == "set" and not processes_in(room, seconds)


@pytest.mark.vm_sample
def test_output_is_exact(room):
    assert room.exec(r"printf '\nq\n\nz'").stdout_bytes == b"\nq\n\nz"
    data = os.urandom(3 << 20)
    assert room.exec(["cat"], stdin=data).stdout_bytes == data


def test_output_is_capped_and_the_exit_code_is_kept():
    with Room(limits=Limits(output="4KiB")) as room:
        result = room.exec("seq 500000; echo why >&2; exit 7")
        assert (len(result.stdout_bytes), result.truncated, result.exit_code) == (4096, True, 7)
        assert result.stderr == "why\n"
        assert not room.exec("head -c 4096 /dev/zero").truncated


def test_unread_and_absent_stdin_do_not_hang(room):
    assert room.exec("true", stdin=b"x" * (2 << 20)).ok
    assert room.exec("cat").ok


@pytest.mark.parametrize(
    ("command", "code"),
    [("exit 124", 124), ("kill -TERM $$", 143), ("kill -KILL $$", 137), (["no-such-thing"], 127)],
)
def test_an_exit_is_not_mistaken_for_a_limit(room, command, code):
    result = room.exec(command)
    assert (result.exit_code, result.stopped_by) == (code, None)


def test_orphans_are_reaped():
    with Room(limits=Limits(processes=16)) as room:
        for _ in range(3):  # more orphans in all than the room may have processes
            result = room.exec("for i in {1..8}; do (sleep 0.01 &); done")
            assert result.ok and not result.stderr
            eventually(lambda: len(room.exec("echo /proc/[0-9]*").stdout.split()) == 2)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(room, method):
    code = f"import multiprocessing as m; m.get_context({method!r}).Pool(2).map(abs, [-4, -7])"
    assert room.run(code).value == [4, 7]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"command": []}, "command"),
        ({"command": 7}, "command"),
        ({"command": "a\0b"}, "NUL"),
        ({"command": ["echo", "x" * 200_000]}, "128 KiB"),
        ({"command": ["x" * 100_000] * 50}, "4 MiB"),
        ({"command": "true", "env": {"A=B": "c"}}, "variable"),
        ({"command": "true", "env": {"A": 1}}, "env"),
        ({"command": "true", "timeout": -1}, "timeout"),
        ({"command": "true", "timeout": float("nan")}, "timeout"),
        ({"command": "true", "on_stdout": 3}, "function"),
        ({"command": "true", "stdin": "\ud800"}, "Unicode"),
        ({"command": "true", "cwd": "nowhere"}, "nowhere"),
    ],
)
def test_bad_input_is_named_and_harms_nothing(room, arguments, words):
    with pytest.raises(sandroom.SandroomError, match=words):
        room.exec(**arguments)
    assert room.exec("true").ok


def test_threads_share_a_room(room):
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda n: room.exec(["echo", str(n)]).stdout, range(100))
        assert list(results) == [f"{n}\n" for n in range(100)]


def test_ctrl_c_stops_the_command_and_keeps_the_room(room):
    seconds, main = unique_seconds(), threading.get_ident()

    def press():
        eventually(lambda: processes_in(room, seconds))
        signal.pthread_kill(main, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        room.exec(["sleep", seconds])
    signal.signal(signal.SIGINT, previous)
    eventually(lambda: not processes_in(room, seconds))
    assert room.exec("true").ok


def test_async_rooms_cancel_and_mix_with_sync_ones():
    seconds, heard = unique_seconds(), []

    async def hear(text):
        heard.append(text)

    async def main():
        async with AsyncRoom() as room:
            sleeping = asyncio.create_task(room.exec(["sleep", seconds]))
            await room.exec("echo hi", on_stdout=hear)
            await asyncio.to_thread(eventually, lambda: processes_in(room, seconds))
            sleeping.cancel()
            await asyncio.to_thread(eventually, lambda: not processes_in(room, seconds))
            assert [text async for text in await room.spawn("echo a")] == ["a\n"]
            with Room() as other:
                assert other.exec("true").ok
        assert room.state == "closed"

    asyncio.run(main())
    assert heard == ["hi\n"]
