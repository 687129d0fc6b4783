import signal

import pytest
from support import eventually, processes_in, unique_seconds

import sandroom
from sandroom import Limits, Room


def read_until(process, wanted):
    seen = ""
    for text in process:
        if wanted in (seen := seen + text):
            return seen
    raise AssertionError(seen)


def test_write_read_and_wait(room):
    process = room.spawn("cat; echo bye >&2; exit 4")
    process.write("one\n")
    assert next(process.output()) == ("stdout", b"one\n")
    process.close_stdin()
    assert list(process.output()) == [("stderr", b"bye\n")]
    result = process.wait()
    assert (result.exit_code, result.stdout, result.stderr) == (4, "one\n", "bye\n")


@pytest.mark.vm_sample
def test_a_terminal_resizes_and_takes_ctrl_c(room):
    shell = room.spawn(["bash"], pty=True, rows=30, columns=100)
    shell.write("stty size\n")
    read_until(shell, "30 100")
    shell.resize(41, 123)
    shell.write("stty size\n")
    read_until(shell, "41 123")
    seconds = unique_seconds()
    shell.write(f"sleep {seconds}\n")
    eventually(lambda: processes_in(room, seconds))
    shell.write("\x03")
    eventually(lambda: not processes_in(room, seconds))
    shell.write("exit 5\n")
    assert shell.wait(20).exit_code == 5


def test_signals(room):
    process = room.spawn("trap 'exit 9' USR1; echo set; while :; do sleep 0.05; done")
    read_until(process, "set")
    with pytest.raises(TimeoutError):
        process.wait(0.05)
    process.kill(signal.SIGUSR1)
    assert process.wait(20).exit_code == 9


def test_kill_reaches_what_left_the_group(room):
    seconds = unique_seconds()
    process = room.spawn(f"setsid sleep {seconds} & wait")
    eventually(lambda: processes_in(room, seconds))
    process.kill()
    assert process.wait().exit_code == 137
    assert not processes_in(room, seconds)


def test_attaching_again_replays_the_output(room):
    first = room.spawn("echo before; read line; echo $line")
    read_until(first, "before")
    assert [(info.id, info.exit_code) for info in room.processes()] == [(first.id, None)]
    second = room.attach(first.id)
    second.write("after\n")
    assert "".join(second) == "before\nafter\n"
    with pytest.raises(sandroom.NotFoundError):
        room.attach("p999")


def test_unread_output_keeps_its_end_and_backpressure_keeps_all():
    whole = "".join(f"{n}\n" for n in range(1, 1_000_001))
    with Room(limits=Limits(output="4KiB")) as room:
        result = room.spawn("seq 1000000").wait()
        assert result.truncated and result.stdout == whole[-4096:]
        paced = room.spawn("seq 1000000", backpressure=True)
        with pytest.raises(TimeoutError):
            paced.wait(0.5)
        assert "".join(paced) == whole


def test_a_timeout_reaches_a_process_that_nobody_reads(room):
    assert room.spawn("yes", backpressure=True, timeout=0.5).wait().stopped_by == "timeout"
