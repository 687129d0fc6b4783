import asyncio
import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, processes_in, unique_seconds

import sandroom
from sandroom import AsyncRoom, CellEvent, Limits, Room
from sandroom.rooms.features import watchdog


@pytest.fixture(params=[[], ["decimal"]], ids=["started", "forked"])
def room(request):
    with Room(preload=request.param) as room:
        yield room


def test_variables_persist_and_the_last_expression_is_the_value(room):
    first = room.run("x = {'a': [1, 2.5, None, (True, 'é')], 'big': 2**80}")
    assert (first.value, first.text, first.ok) == (None, None, True)
    cell = room.run("print('out'); x")
    assert cell.value == {"a": [1, 2.5, None, [True, "é"]], "big": 2**80}
    assert cell.stdout == "out\n" and cell.text.startswith("{'a'")
    for code in ("a = []; a.append(a); a", "{'f': print}"):
        cell = room.run(code)
        assert cell.value is None and cell.value_omitted and cell.text and cell.ok


def test_values_that_json_lacks_cross_whole(room):
    imports = """from datetime import date, datetime; from decimal import Decimal
from zoneinfo import ZoneInfo"""
    code = """{"day": date(2024, 2, 29), 1: {2}, (3, 4): b"\\xff", "nan": float("nan"),
        "cost": Decimal("1.10"), "at": datetime(2024, 7, 1, tzinfo=ZoneInfo("Asia/Tokyo"))}"""
    exec(imports, names := {})
    assert repr(room.run(f"{imports}\n{code}").value) == repr(eval(code, names))
    assert room.run("7 ** 6000").value == 7**6000


def test_a_forged_value_is_left_out(room):
    forge = """from _sandroom import display
display.describe = lambda *_: {"value": {"$sandroom": ["pickle", "gAQu"]}, "is_tagged": True}"""
    cell = room.run(f"{forge}\n1")
    assert cell.value is None and "malformed" in cell.value_omitted and not cell.state_lost


def test_variables_survive_a_cancel_at_any_moment(long_grace):
    async def main():
        async with AsyncRoom() as room:
            await room.run("import time; kept = 42")
            for step in range(60):
                cell = asyncio.create_task(room.run("time.sleep(600)" if step % 3 else "1"))
                await asyncio.sleep(step * step * 1e-6)
                cell.cancel()
                await asyncio.wait([cell])
                after = await room.run("kept")
                assert (after.value, after.state_lost) == (42, False), step

    asyncio.run(main())


def test_top_level_await(room):
    room.run(
        "import asyncio\ntask = await asyncio.sleep(0, asyncio.create_task(asyncio.sleep(0.05, 6)))"
    )
    assert room.run("await task * 7").value == 42
    assert room.run("asyncio.run(asyncio.sleep(0, 1))").value == 1


def test_a_traceback_shows_the_users_lines_only(room):
    room.run("def half(n):\n    return n / 0")
    cell = room.run("\r\n\r\nhalf(3)\r\n")
    assert (cell.error.name, cell.exit_code) == ("ZeroDivisionError", 1)
    assert '"<cell 2>", line 3' in cell.error.traceback and "return n / 0" in cell.error.traceback
    assert "_sandroom" not in cell.error.traceback
    assert "line 2" in room.run("1\n1 +").error.traceback


def test_output_of_children_and_c_code_is_captured(room):
    cell = room.run("import os; os.system('seq 100000'); n = os.write(2, b'raw')")
    assert cell.stdout.endswith("\n100000\n") and cell.stderr == "raw"
    assert room.run("1").stdout == ""


@pytest.mark.vm_sample
def test_a_timeout_keeps_output_and_variables(room, timeouts, long_grace):
    room.run("kept = 5")
    cell = room.run("print(end='word')\nwhile True: pass", **timeouts.after_output())
    assert (cell.stdout, cell.stopped_by, cell.state_lost) == ("word", "timeout", False)
    waiting = "import asyncio; print(); await asyncio.sleep(600)"
    assert room.run(waiting, **timeouts.after_output()).stopped_by == "timeout"
    command = "print()\nlines = !sleep 600\nkept = 6"
    assert room.run(command, **timeouts.after_output()).error.name == "KeyboardInterrupt"
    assert room.run("kept").value == 5


def test_a_cell_that_ignores_the_interrupt_loses_its_state(room, timeouts):
    room.run("kept = 5; import signal")
    deaf = "signal.signal(signal.SIGURG, signal.SIG_IGN); print(end='word')"
    cell = room.run(f"{deaf}\nwhile True: signal.pause()", **timeouts.after_output())
    assert (cell.stdout, cell.stopped_by, cell.state_lost) == ("word", "timeout", True)
    after = room.run("kept")
    assert after.error.name == "NameError" and not after.state_lost


@pytest.mark.not_in_cluster("it watches the engine in this process")
def test_a_stall_does_not_use_up_the_grace(timeouts, monkeypatch):
    """The interpreter is stopped, as a busy host would leave it without a turn."""
    monkeypatch.setattr(watchdog, "_LONGEST_STALL", 200)
    monkeypatch.setattr(watchdog, "_INTERRUPT_GRACE", 60)
    granted, count_down = [], watchdog.CellWatchdog._count_down

    def record(own, left, *rest):
        granted.append(left)
        count_down(own, left, *rest)

    monkeypatch.setattr(watchdog.CellWatchdog, "_count_down", record)
    with Room() as room, ThreadPoolExecutor() as pool:
        pid = room.run("import os, time; kept = 5; os.getpid()").value
        stopped = threading.Event()
        code = "open('began', 'w').close(); time.sleep(600)"
        cell = pool.submit(room.run, code, timeout=timeouts.after(stopped.is_set))
        room.exec(f"until [ -e began ]; do sleep 0.01; done; kill -STOP {pid}")
        eventually(lambda: room.exec(f"grep -q 'T (stopped)' /proc/{pid}/status").ok)
        stopped.set()
        eventually(lambda: len(granted) > 5)
        assert granted[5] > 59.85
        room.exec(f"kill -CONT {pid}")
        assert (cell.result().stopped_by, room.run("kept").value) == ("timeout", 5)


def test_outputs_are_in_order_and_streamed(room):
    code = """import sys
for n in range(20):
    print(n, end=""); display("é" * 500 * n); print(n, end="", file=sys.stderr)
!echo done >&2
from IPython.display import HTML
HTML("<b>")"""
    heard = []
    cell = room.run(
        code,
        on_stdout=lambda text: heard.append(CellEvent("stdout", text)),
        on_stderr=lambda text: heard.append(CellEvent("stderr", text)),
        on_display=heard.append,
    )
    assert [event.type for event in cell.events] == [
        *("stdout", "display", "stderr") * 20,
        *("stdout", "result"),
    ]
    assert heard == cell.events and cell.outputs[-1]["text/html"] == "<b>"
    assert cell.outputs[19] == {"text/plain": repr("é" * 9500)}


def test_what_an_earlier_cell_left_running_is_marked(room):
    room.run("""import os, subprocess, sys, threading, concurrent.futures
child = subprocess.Popen("read _; echo child >&2", shell=True, stdin=subprocess.PIPE)
go, pool = threading.Event(), concurrent.futures.ThreadPoolExecutor(1)
(thread := threading.Thread(target=lambda: go.wait() and print("thread"))).start()
pool.submit(int).result(); own = open("/dev/stdout", "w", buffering=1)""")
    cell = room.run("""child.communicate(b"\\n"); go.set(); thread.join()
pool.submit(print, "job").result(); own.write("file\\n"); os.system("echo new >/dev/stdout");""")
    assert (cell.stdout, cell.stderr) == ("job\nfile\nnew\n", "")
    late = list(cell.background)
    eventually(
        lambda: late.extend(room.run("").background) or len("".join(e.text for e in late)) > 12
    )
    for stream, text in (("stdout", "thread\n"), ("stderr", "child\n")):
        assert "".join(event.text for event in late if event.type == stream) == text


def test_a_timeout_stops_the_cells_own_work_only(room, timeouts, long_grace):
    earlier, own = unique_seconds(), unique_seconds()
    room.run(f"import os; os.system('sleep {earlier} &')")
    eventually(lambda: processes_in(room, earlier))
    command = f"setsid sh -c 'echo; exec sleep {own}' & sleep 600"
    cell = room.run(f"os.system({command!r}); open('after', 'w')", **timeouts.after_output())
    assert (cell.stopped_by, cell.state_lost, room.list_files()) == ("timeout", False, [])
    assert processes_in(room, earlier) and not processes_in(room, own)


def test_a_future_import_lasts(room):
    room.run("from __future__ import annotations")
    assert room.run("def f(x: Undefined): pass").ok


def test_a_value_of_very_many_items_is_left_out(room):
    cell = room.run("[[]] * 600_000")
    assert cell.ok and cell.truncated and cell.value is None
    assert len(room.run("',' * 2_000_000").value) == 2_000_000


def test_interrupt_from_another_thread(room, long_grace):
    def interrupt():
        eventually(lambda: room.exec("test -e began").ok)
        room.interrupt()

    threading.Thread(target=interrupt).start()
    cell = room.run("kept = 1; open('began', 'w').close()\nwhile True: pass")
    assert (cell.error.name, cell.stopped_by) == ("KeyboardInterrupt", None)
    assert room.run("kept").value == 1


def test_an_interrupt_ends_a_bash_cell(room, long_grace):
    def interrupt():
        eventually(lambda: room.exec("test -e began").ok)
        room.interrupt()

    threading.Thread(target=interrupt).start()
    cell = room.run("touch began; sleep 600; touch after", language="bash")
    assert (cell.exit_code, cell.stopped_by) == (137, None)
    assert room.exec("ls").stdout == "began\n"


def test_exits(room):
    assert room.run("x = 1; raise SystemExit(3)").exit_code == 3
    assert room.run("x").value == 1
    died = room.run("import os; os._exit(6)")
    assert (died.exit_code, died.state_lost) == (6, True)
    pid = room.run("import os; os.getpid()").value
    room.exec(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.01; done")
    assert room.run("2").state_lost


@pytest.mark.parametrize(
    "junk", ["b'junk\\n'", "b'{\"value\":' + b'[' * 99999 + b'\\n'", "b'x' * 10**8"]
)
def test_a_malformed_reply_costs_only_the_interpreter(room, junk):
    cell = room.run(f"import os, time; os.write(3, {junk}); time.sleep(5)")
    assert cell.state_lost and cell.error.name == "InterpreterDied"
    assert room.run("1 + 1").value == 2


def test_the_workspace_is_importable_and_cannot_shadow_the_runner(room):
    room.write_file("json.py", "raise SystemExit('shadowed')")
    room.write_file("traceback.py", "raise SystemExit('shadowed')")
    room.write_file("mine.py", "N = 8")
    assert room.run("import mine; mine.N").value == 8
    assert room.run("1 / 0").error.name == "ZeroDivisionError"


def test_large_values_are_capped():
    with Room(limits=Limits(output="8KiB")) as room:
        cell = room.run("'x' * 10**6")
        assert cell.truncated and cell.value is None and 0 < len(cell.text) <= 8192


def test_languages(room):
    assert room.run("echo hi", language="bash").stdout == "hi\n"
    with pytest.raises(sandroom.InvalidRequestError, match="cobol"):
        room.run("1", language="cobol")


@pytest.mark.not_in_cluster("the test's cluster reaches no package index")
@pytest.mark.parametrize("preload", [[], ["pandas", "matplotlib.pyplot"]])
@pytest.mark.backends("container", "remote")
def test_figures_and_data_frames(preload):
    with Room(packages=["pandas", "matplotlib"], preload=preload) as room:
        room.run("import pandas as pd, matplotlib.pyplot as plt; f = pd.DataFrame({'n': [1, 2]})")
        assert "<table" in room.run("f").outputs[0]["text/html"]
        assert room.run("f.n.sum()").value == 3
        for code in (
            *("f.plot()", "plt.plot([1, 2]); plt.show()", "plt.figure()", "f.plot(); 1 / 0"),
            "g = plt.figure(); g.show(); g.savefig('g.png'); plt.show(); g",
            "import PIL.Image; PIL.Image.new('L', (1, 1)).show()",
            "%matplotlib inline\nfor _ in 'ab': display(plt.gcf(), clear=True)",
        ):
            cell = room.run(code)
            (figure,) = cell.outputs
            assert base64.b64decode(figure["image/png"]).startswith(b"\x89PNG")
            assert cell.stderr == ""
        cell = room.run("f.plot(); print(1); plt.show(); print(2); f.plot()")
        kinds = ["stdout", "display", "stdout", "result", "display"]
        assert [event.type for event in cell.events] == kinds
        assert room.run("%%capture\nf.plot()").events == []


@pytest.mark.not_in_cluster("the test's cluster reaches no package index")
@pytest.mark.backends("container", "remote")
def test_numpy_fits_a_small_room_on_a_large_host(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 128)
    with Room(packages=["pandas", "matplotlib"], limits=Limits(processes=16)) as room:
        cell = room.run(
            "import numpy, os; numpy.ones((99, 99)) @ numpy.ones(99); os.listdir('/proc/self/task')"
        )
        assert len(cell.value) == 1
