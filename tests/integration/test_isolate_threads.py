"""Isolates among threads, signals, forks of the process and event loops."""

import asyncio
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import must

from sandroom import AsyncIsolate, Function, Isolate, RoomClosedError

pytestmark = pytest.mark.family("isolate")

PRELUDE = """
import os, signal, threading
from sandroom import ConflictError, Function, Isolate

def on_thread(work, stack=0):
    threading.stack_size(stack)
    (thread := threading.Thread(target=work)).start()
    thread.join()
"""
BUSY = ["for (;;);", "setTimeout(() => {}, 1e9)", "host.hang()", "await host.hangLater()"]
# The most stack that code can make the host use: a guest that does not look at its own.
DEEP = """
import wasmtime
from sandroom.walls.isolate import guest
from sandroom.walls.isolate.state import State

def overflowing():
    code = wasmtime.wat2wasm('''(module (import "sandroom" "host" (func))
        (memory (export "memory") 1) (func (export "mailbox") (result i32) i32.const 0)
        (func $f (export "enter") call $f))''')
    return object.__new__(Isolate)._start({}, None, State(guest.load(bytes(code)), 65536, {}, {}))
"""


def in_own_process(*parts):
    return must(sys.executable, "-c", PRELUDE + "".join(map(textwrap.dedent, parts)), timeout=120)


@pytest.fixture
def isolate():
    release = threading.Event()
    functions = {"hang": release.wait, "hangLater": lambda: asyncio.sleep(100)}
    with Isolate(functions=functions) as isolate:
        yield isolate
    release.set()


def start(pool, isolate, code):
    started = threading.Event()
    code = f"var kept = 7; console.log(); {code}"
    running = pool.submit(isolate.run, code, on_stdout=lambda _: started.set())
    assert started.wait(20)
    return running


def test_threads_take_turns_on_one_isolate(isolate):
    isolate.run("var n = 0")
    code = "{ const was = n; await new Promise(setImmediate); console.log(was); n = was + 1 }"
    with ThreadPoolExecutor(8) as pool:
        cells = list(pool.map(isolate.run, [code] * 200))
    assert sorted(int(cell.stdout) for cell in cells) == list(range(200))


def test_isolates_run_side_by_side_and_keep_their_own_errors():
    barrier = threading.Barrier(6, timeout=20)

    def work(n):
        def fail(_):
            raise KeyError(n)

        isolate = Isolate(functions={"meet": Function(barrier.wait, inline=True)})
        with pytest.raises(KeyError) as raised:
            isolate.run(f"var n = {n}; host.meet(); console.log()", on_stdout=fail)
        return raised.value.args[0], isolate.run("n").value

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [(n, n) for n in range(6)]


@pytest.mark.parametrize("code", BUSY)
def test_interrupt_stops_only_the_running_cell(isolate, code):
    with ThreadPoolExecutor() as pool:
        running = start(pool, isolate, code)
        isolate.write_file("f", "meanwhile")
        isolate.interrupt()
        assert (running.result().error.name, running.result().exit_code) == ("Interrupted", 130)
    isolate.interrupt()
    assert isolate.run("[kept, fs.readFileSync('f', 'utf8')]").value == [7, "meanwhile"]


@pytest.mark.parametrize("code", BUSY)
def test_close_ends_running_and_waiting_cells(isolate, code):
    with ThreadPoolExecutor() as pool:
        runs = [start(pool, isolate, code), pool.submit(isolate.run, code)]
        isolate.close()
        assert [type(run.exception(20)) for run in runs] == [RoomClosedError] * 2
    for use in (isolate.snapshot, isolate.fork, isolate.list_files):
        with pytest.raises(RoomClosedError):
            use()


@pytest.mark.parametrize("inline", [False, True])
def test_a_function_may_close_its_own_isolate(inline):
    isolate = Isolate(functions={"close": Function(lambda: isolate.close(), inline=inline)})
    with pytest.raises(RoomClosedError):
        isolate.run("host.close(); for (;;);")


@pytest.mark.parametrize("small_stack", [False, True])
def test_ctrl_c_stops_the_cell_and_keeps_the_state(small_stack):
    program = f"""
        import asyncio
        from sandroom.walls.isolate import stacks
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if {small_stack}:
            stacks._stack.spare = 0
        hang = {{"hang": threading.Event().wait, "hangLater": lambda: asyncio.sleep(100)}}
        isolate, main = Isolate(functions=hang), threading.get_ident()
        press = lambda _: threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGINT]).start()
        for n, code in enumerate({BUSY}):
            try:
                isolate.run(f"var n = {{n}}; console.log(); {{code}}", on_stdout=press)
            except KeyboardInterrupt:
                print(isolate.run("n").value)
    """
    assert in_own_process(program).split() == ["0", "1", "2", "3"]


def test_a_small_stack_is_never_overflowed():
    program = """
        def work():
            me = threading.get_ident()
            isolate = Isolate(functions={
                "isHere": Function(lambda: threading.get_ident() == me, inline=True),
                "apart": lambda: overflowing().run("").error.name,
            })
            print(overflowing().run("").error.name)
            print(isolate.run("var a = 7; ({get b() { return this.b }}).b").error.name)
            print(*isolate.run("[a, host.isHere(), host.apart()]").value, threading.stack_size())
        on_thread(work, 256 << 10)
    """
    assert in_own_process(DEEP, program) == "RangeError\nRangeError\n7 True RangeError 262144\n"


def test_isolates_within_isolates_never_overflow_the_stack():
    program = """
        def nest(levels):
            if not levels:
                return overflowing().run("").error.name
            isolate = Isolate(functions={"nest": Function(nest, inline=True)})
            isolate.run(f"const f = (n) => n ? f(n - 1) : host.nest({levels - 1})")
            return isolate.run("f(1000)").value
        on_thread(lambda: print(nest(12)), 4 << 20)
    """
    assert in_own_process(DEEP, program) == "RangeError\n"


def test_after_os_fork_idle_isolates_work_and_busy_ones_say_so():
    program = """
        async def later():
            return 5
        idle, busy = Isolate(functions={"now": lambda: 2, "later": later}), Isolate()
        idle.run("var n = host.now() + await host.later()")
        started = threading.Event()
        spin = lambda: busy.run("console.log(); for (;;);", on_stdout=lambda _: started.set())
        threading.Thread(target=spin).start()
        started.wait()
        if not (child := os.fork()):
            signal.alarm(30)
            print(idle.run("n += host.now() + await host.later()").value, flush=True)
            try:
                busy.run("1")
            except ConflictError:
                busy.close()
                print("busy", flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        busy.interrupt()
        print(idle.run("n").value, busy.run("1").value)
    """
    assert in_own_process(program) == "14\nbusy\n7 1\n"


@pytest.mark.parametrize(
    ("slowed", "work"),
    [
        ("paging.capture_state", "Isolate"),
        ("files._cost", "lambda: idle.write_file('f', '')"),
        ("guest._load", "Isolate"),
    ],
)
def test_os_fork_leaves_no_lock_held(slowed, work):
    program = f"""
        import time
        from sandroom.walls.isolate import files, guest, paging
        os.environ["SANDROOM_HOT_ISOLATES"] = "1"
        idle, inside, usual = Isolate(), threading.Event(), {slowed}
        idle.run("var n = 7; fs.writeFileSync('f', '')")

        def slowly(*arguments):
            {slowed} = usual
            inside.set()
            time.sleep(0.3)
            return usual(*arguments)

        {slowed} = slowly
        threading.Thread(target={work}).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(10)
            print(idle.run("n").value, len(idle.list_files()), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert in_own_process(program) == "7 1\n"


def test_after_os_fork_randomness_differs():
    program = """
        isolate = Isolate()
        isolate.run("Math.random()")
        if child := os.fork():
            os.waitpid(child, 0)
        print(isolate.run("Math.random()").value, flush=True)
    """
    assert len(set(in_own_process(program).split())) == 2


def test_a_sync_isolate_works_inside_an_event_loop():
    async def main():
        return Isolate(functions={"f": lambda: asyncio.sleep(0, 7)}).run("await host.f()").value

    assert asyncio.run(main()) == 7


def test_an_async_isolate_uses_the_callers_loop():
    async def main():
        loop, seen = asyncio.get_running_loop(), []

        async def is_home():
            return asyncio.get_running_loop() is loop

        async def note(text):
            seen.append((text, await is_home()))

        async with AsyncIsolate(functions={"isHome": is_home}) as isolate:
            await isolate.write_file("f", "text")
            await isolate.run("var a = await host.isHome(); console.log(a)", on_stdout=note)
            assert seen == [("true\n", True)]
            copies = [await isolate.fork(), await AsyncIsolate(snapshot=await isolate.snapshot())]
        for copy in copies:
            assert ((await copy.run("a")).value, await copy.read_file("f")) == (True, b"text")
        assert (await copies[0].run("await host.isHome()")).value is True
        with pytest.raises(RoomClosedError):
            await isolate.run("1")

    asyncio.run(main())


@pytest.mark.parametrize("code", ["for (;;);", "await host.hang()"])
def test_the_loop_goes_on_and_cancelling_interrupts(code):
    async def main():
        started = asyncio.Event()
        async with AsyncIsolate(functions={"hang": lambda: asyncio.sleep(100)}) as isolate:
            source = f"var n = 7; console.log(); {code}"
            running = asyncio.create_task(isolate.run(source, on_stdout=lambda _: started.set()))
            await started.wait()
            waiting = asyncio.create_task(isolate.run("n = 8"))
            await asyncio.sleep(0.05)
            assert not running.done()
            for task in (waiting, running):
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
            return (await asyncio.wait_for(isolate.run("n"), 20)).value

    assert asyncio.run(main()) == 7
