"""Calls that need approval in a bare isolate, and retries of calls whose outcome is unknown."""

import asyncio
import base64
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from types import SimpleNamespace

import pytest
from support import FORMATS, eventually
from support.js import opened, run_node, sealed

from sandroom import (
    AsyncIsolate,
    ConflictError,
    Function,
    InvalidRequestError,
    Isolate,
    Limits,
    NotFoundError,
    SnapshotError,
    StoreError,
    call_key,
)
from sandroom.api import retries
from sandroom.walls.isolate import approvals

pytestmark = pytest.mark.family("isolate")


class Shop:
    def __init__(self):
        self.refunds, self.keys = [], []
        self.functions = {"refund": Function(self.refund, approval=True)}

    def refund(self, order: int, amount: Decimal = Decimal(1)):
        self.refunds.append((order, amount))
        self.keys.append(call_key())
        return f"refunded {order}"

    def isolate(self, **options):
        return Isolate(functions=self.functions, **options)


@pytest.fixture
def shop():
    return Shop()


def ids(calls):
    return [call.id for call in calls]


def test_a_cell_stops_and_goes_on_in_a_restored_isolate(shop):
    isolate = shop.isolate()
    cell = isolate.run('console.log("a"); const r = await host.refund(7, "2.50"); console.log(r)')
    (call,) = cell.pending
    assert (cell.stopped_by, cell.ok, cell.stdout, shop.refunds) == ("approval", False, "a\n", [])
    assert (call.name, call.arguments) == ("refund", {"order": 7, "amount": "2.50"})
    later = shop.isolate(snapshot=isolate.snapshot())
    assert later.pending() == [call]
    cell = later.resume(approve=[call.id])
    assert (cell.ok, cell.stdout, cell.pending) == (True, "refunded 7\n", [])
    assert (shop.refunds, shop.keys) == ([(7, Decimal("2.50"))], [call.id])
    with pytest.raises(ConflictError, match="No cell"):
        later.resume(approve=[call.id])


def test_what_runs_is_what_was_checked_and_shown():
    got = []

    def send(to: list[str]):
        got.append(to)

    isolate = Isolate(functions={"send": Function(send, approval=True)})
    refused = isolate.run("await host.send(5)")
    assert "'to' must be" in refused.error.message and not refused.pending
    (call,) = isolate.run(
        "const to = ['a']; const p = host.send(to); to.push('b'); await p"
    ).pending
    call.arguments["to"].append("c")
    assert isolate.pending()[0].arguments == {"to": ["a"]}
    assert isolate.resume(approve=[call.id]).ok and got == [["a"]]


def test_a_denial_that_ends_the_cell_does_not_cut_short_the_calls_approved_with_it():
    done = []

    async def pay(number):
        await asyncio.sleep(0.01)
        done.append(number)

    isolate = Isolate(functions={"pay": Function(pay, approval=True)})
    first, *rest = ids(
        isolate.run("await Promise.all([...Array(20).keys()].map(n => host.pay(n)))").pending
    )
    cell = isolate.resume(approve=rest, deny={first: "too much"})
    assert (cell.error.name, cell.error.message) == ("HostError", "pay was denied: too much")
    assert sorted(done) == list(range(1, 20))


def test_a_wrong_answer_changes_nothing(shop):
    isolate = shop.isolate()
    (call,) = ids(isolate.run("await host.refund(7)").pending)
    for error, answers in [
        (NotFoundError, {"approve": [call, "other"]}),
        (InvalidRequestError, {"approve": [call], "deny": [call]}),
        (InvalidRequestError, {"approve": call}),
    ]:
        with pytest.raises(error):
            isolate.resume(**answers)
    with pytest.raises(NotFoundError, match="not granted"):
        isolate.fork(functions={}).resume(approve=[call])
    assert not shop.refunds and ids(isolate.resume().pending) == [call]
    assert isolate.resume(approve=[call]).value == "refunded 7"


def test_only_one_copy_runs_a_call(shop):
    isolate = shop.isolate()
    calls = ids(isolate.run("await Promise.all([host.refund(1), host.refund(2)])").pending)
    copies = [isolate, isolate.fork(), shop.isolate(snapshot=isolate.snapshot(with_guest=False))]
    with ThreadPoolExecutor() as pool:
        results = [pool.submit(copy.resume, approve=calls) for copy in copies]
    errors = [result.exception() for result in results]
    assert errors.count(None) == 1 and [order for order, _ in shop.refunds] == [1, 2]
    loser = next(copy for copy, error in zip(copies, errors, strict=True) if error)
    assert "may have run" in loser.resume(deny=calls).error.message


def test_nothing_runs_if_the_approval_of_a_saved_call_cannot_be_recorded(shop, monkeypatch):
    monkeypatch.setenv("SANDROOM_HOME", f"{os.devnull}/home")
    isolate = shop.isolate()
    assert isolate.resume(approve=ids(isolate.run("await host.refund(1)").pending)).ok
    calls = ids(isolate.run("await host.refund(2)").pending)
    isolate.fork()
    with pytest.raises(StoreError):
        isolate.resume(approve=calls)
    assert len(shop.refunds) == 1 and ids(isolate.pending()) == calls


def test_an_answer_fits_no_altered_snapshot(shop):
    isolate = shop.isolate()
    calls = ids(isolate.run("await host.refund(7)").pending)
    build, guest, index, contents = opened(isolate.snapshot(with_guest=False))
    (call,) = index["cell"]["calls"]

    def restored(*calls, version=2):
        cell = index["cell"] | {"calls": calls}
        return shop.isolate(
            snapshot=sealed(build, guest, index | {"cell": cell}, contents, version)
        )

    def asking(request):
        return call | {"request": base64.b64encode(request).decode()}

    assert ids(restored(call).pending()) == calls
    altered = restored(asking(b'["call","refund",[8]]'))
    assert altered.pending()[0].arguments == {"order": 8}
    with pytest.raises(NotFoundError):
        altered.resume(approve=calls)
    assert ids(restored(call | {"time": call["time"] + 1}).pending()) != calls
    for damaged in ([], [call, call], [asking(b"[1]")], [call | {"number": 9}]):
        with pytest.raises(SnapshotError):
            restored(*damaged)
    with pytest.raises(SnapshotError):
        restored(call, version=1)


def test_format_2_is_written_only_for_a_stopped_cell_and_its_sample_opens(shop):
    isolate = shop.isolate()
    calls = ids(isolate.run("await host.refund(7)").pending)
    assert isolate.snapshot(with_guest=False)[16] == 2
    isolate.resume(deny=calls)
    assert isolate.snapshot(with_guest=False)[16] == 1
    sample = (FORMATS / "isolate-v2.snapshot").read_bytes()  # the one of format 1, and a call
    (call,) = shop.isolate(snapshot=sample, trust_guest=True).pending()
    assert (call.id, call.arguments) == ("b8575c51b6512bdc6e0292462a0eb3ce", {"order": 7})


def set_clock(monkeypatch, now):
    monkeypatch.setattr(approvals, "time", SimpleNamespace(time=lambda: now))


def test_the_sample_record_of_spent_calls_is_honoured(shop, tmp_path, monkeypatch):
    shutil.copytree(FORMATS / "spent-calls-v1", tmp_path / "spent-calls-v1")
    set_clock(monkeypatch, made := 1798700000.5)  # that of the samples
    for record in (tmp_path / "spent-calls-v1").iterdir():
        os.utime(record, (made, made))
    monkeypatch.setenv("SANDROOM_HOME", str(tmp_path))
    sample = (FORMATS / "isolate-v2.snapshot").read_bytes()
    isolate = shop.isolate(snapshot=sample, trust_guest=True)
    with pytest.raises(ConflictError, match="already approved"):
        isolate.resume(approve=ids(isolate.pending()))


APPROVE_A_COPY_MUCH_LATER = """
import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { Isolate } from "sandroom";
const functions = { pay: { function: () => 1, approval: true } };
async function saved() {
  const isolate = await Isolate.create({ functions });
  const approve = (await isolate.run("await host.pay()")).pending.map((call) => call.id);
  return [isolate, await isolate.fork(), approve];
}
const [first, copy, old] = await saved();
await first.resume({ approve: old });
const now = Date.now();
Date.now = () => now + 401 * 86400_000;
const [next, , approve] = await saved();
await next.resume({ approve });
const left = readdirSync(`${process.env.SANDROOM_HOME}/spent-calls-v1`);
assert.deepEqual(left.filter((name) => name !== ".pruned"), approve);
await assert.rejects(copy.resume({ approve: old }), /over a year old/);
"""


def test_a_record_goes_only_once_its_call_is_too_old_to_approve(shop, tmp_path, monkeypatch):
    def approve_a_saved_call():
        isolate = shop.isolate()
        calls = ids(isolate.run("await host.refund(7)").pending)
        copy = isolate.fork()
        isolate.resume(approve=calls)
        return copy, calls

    monkeypatch.setenv("SANDROOM_HOME", str(tmp_path))
    (copy, calls), now = approve_a_saved_call(), time.time()
    for days, why in ((364, "already approved"), (366, "a year old"), (401, "a year old")):
        set_clock(monkeypatch, now + days * 86400)
        approve_a_saved_call()
        assert (tmp_path / "spent-calls-v1" / calls[0]).exists() == (days < 400)
        with pytest.raises(ConflictError, match=why):
            copy.resume(approve=calls)
    assert "denied" in copy.resume(deny=calls).error.message


def test_node_prunes_the_same_records(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDROOM_HOME", str(tmp_path))
    run_node(APPROVE_A_COPY_MUCH_LATER)


def test_gas_is_the_whole_cells(shop):
    code = "for (;;) { for (let i = 0; i < 2000; i++); await host.refund(1) }"
    isolate = shop.isolate(limits=Limits(gas=2_000_000))
    cells = [isolate.run(code)]
    while cells[-1].pending and len(cells) < 1000:
        isolate = isolate.fork() if len(cells) == 2 else isolate
        cells.append(isolate.resume(approve=ids(cells[-1].pending)))
    assert cells[-1].stopped_by == "gas" and len(cells) > 3
    assert sum(cell.gas_used for cell in cells) == 2_000_000


def test_a_resumed_copy_reads_its_grants_and_draws_randomness_again(shop):
    isolate = shop.isolate(env={"N": "1"})
    code = "process.env.N, Math.random(); await host.refund(7).catch(() => {});"
    calls = ids(isolate.run(code + "[process.env.N, Math.random()]").pending)
    one, two = (isolate.fork(env={"N": "2"}).resume(deny=calls).value for _ in range(2))
    assert one[0] == "2" and one[1] != two[1]


def test_a_resumed_copy_has_only_the_functions_that_it_was_given(shop):
    isolate = Isolate(functions=shop.functions | {"old": lambda: "ran", "pay": lambda: "ran"})
    code = """const { old, pay } = host; await host.refund(7).catch(() => {});
        try { old() } catch ({ message }) { console.log(message, host.added()) } await pay()"""
    calls = ids(isolate.run(code).pending)
    functions = {"added": lambda: "new", "pay": Function(lambda: "ran", approval=True)}
    cell = Isolate(snapshot=isolate.snapshot(), functions=functions).resume(deny=calls)
    assert cell.stdout == "'old' was not granted. Granted: added, pay. new\n"
    assert [call.name for call in cell.pending] == ["pay"]


def test_waiting_calls_are_bounded(shop):
    code = "try { for (;;) host.refund(1) } catch (error) { console.log(error.message) }"
    cell = shop.isolate().run(code)
    assert len(cell.pending) == 256 and "Too many" in cell.stdout
    isolate = Isolate(functions={"f": Function(lambda text: None, approval=True)})
    assert "1 MiB" in isolate.run("host.f('x'.repeat(1 << 20))").error.message


def test_an_async_isolate(shop):
    async def main():
        async with AsyncIsolate(functions=shop.functions) as isolate:
            await isolate.run("await host.refund(7)")
            return await isolate.resume(approve=ids(await isolate.pending()))

    assert asyncio.run(main()).value == "refunded 7"


def test_python_and_node_resume_each_others_cells_once(shop):
    isolate = shop.isolate()
    (first,) = ids(isolate.run("[await host.refund(1), await host.refund(2)]").pending)
    stored = isolate.snapshot(with_guest=False)
    printed = run_node(f"""
        import {{ callKey, Isolate }} from "sandroom";
        const functions = {{ refund: {{ function: callKey, approval: true }} }};
        const stored = Buffer.from("{stored.hex()}", "hex");
        const isolate = await Isolate.restore(stored, {{ functions }});
        await isolate.resume({{ approve: ["{first}"] }});
        console.log(Buffer.from(await isolate.snapshot({{ withGuest: false }})).toString("hex"));
    """)
    with pytest.raises(ConflictError, match="already approved"):
        isolate.resume(approve=[first])
    back = shop.isolate(snapshot=bytes.fromhex(printed))
    assert back.resume(approve=ids(back.pending())).value == [first, "refunded 2"]


def outcome(isolate, code):
    cell = isolate.run(code)
    return cell.error.message if cell.error else cell.value


@pytest.mark.parametrize("approval", [False, True])
def test_a_retry_after_the_deadline_gets_the_first_calls_result(approval):
    keys, release, ended = [], threading.Event(), threading.Event()

    def refund(order):
        keys.append(call_key())
        release.wait()
        ended.set()
        return order

    isolate = Isolate(functions={"refund": Function(refund, timeout=0.02, approval=approval)})
    cell = isolate.run("await host.refund(7)")
    cell = isolate.resume(approve=ids(cell.pending)) if approval else cell
    assert "outcome is unknown" in cell.error.message
    assert "outcome is unknown" in outcome(isolate, "await host.refund(7)")
    release.set()
    ended.wait()
    retrying = "for (;;) try { return await host.refund(7) } catch {}"
    assert outcome(isolate, f"await (async () => {{ {retrying} }})()") == 7 and len(keys) == 1
    again = isolate.run("await host.refund(7)")
    assert again.pending if approval else eventually(lambda: len(set(keys)) == 2)


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_cancelled_function_runs_again_only_if_it_is_idempotent(idempotent):
    keys = []

    def refund():
        keys.append(call_key())
        return asyncio.Event().wait()

    isolate = Isolate(
        functions={"f": Function(refund, timeout=0.02, idempotent=idempotent, inline=True)}
    )
    assert "outcome is unknown" in outcome(isolate, "await host.f()")
    assert ("not run again" in outcome(isolate, "await host.f()")) != idempotent
    assert keys == [keys[0]] * (1 + idempotent)


def test_no_unknown_call_is_forgotten_to_make_space(monkeypatch):
    monkeypatch.setattr(retries, "MAX_UNKNOWN", 300)
    orders = []

    def refund(order):
        orders.append(order)
        return asyncio.Event().wait()

    isolate = Isolate(functions={"f": Function(refund, timeout=0.001, inline=True)})
    isolate.run("for (let n = 0; n < 310; n++) try { await host.f(n) } catch {}")
    assert "not run again" in outcome(isolate, "await host.f(0)")
    assert "Too many host calls have an unknown" in outcome(isolate, "await host.f(309)")
    assert orders == list(range(300))


def test_under_node_no_unknown_call_is_forgotten_to_make_space():
    printed = run_node("""
        import { Isolate } from "sandroom";
        const running = [];
        const refund = () => new Promise((...ends) => running.push(ends));
        const functions = { f: { function: refund, timeout: 0.001 } };
        const isolate = await Isolate.create({ functions });
        const call = async (order) => {
          const { error } = await isolate.run(`await host.f(${order})`);
          console.log(running.length, error.message);
        };
        await isolate.run("for (let n = 0; n < 260; n++) try { await host.f(n) } catch {}");
        await call(0);
        await call(259);
        for (const [, fail] of running) await fail(new Error());
        await call(259);
        await call(0);
    """)
    assert printed.splitlines() == [
        f"256 {retries.overdue('f')}",
        f"256 {retries.TOO_MANY_UNKNOWN}",
        f"257 {retries.overdue('f')}",
        f"257 {retries.not_repeated('f')}",
    ]


def test_a_retry_under_node():
    printed = run_node("""
        import { callKey, Isolate } from "sandroom";
        const keys = [];
        let finish;
        const refund = () => (keys.push(callKey()), new Promise((resolve) => (finish = resolve)));
        const functions = { refund: { function: refund, timeout: 0.02 } };
        const isolate = await Isolate.create({ functions });
        const call = async () => {
          const { error, value } = await isolate.run("await host.refund(7)");
          console.log(error?.message.includes("outcome is unknown") ?? value, new Set(keys).size);
        };
        await call();
        await call();
        finish("done");
        await call();
        await call();
    """)
    assert printed.split("\n")[:4] == ["true 1", "true 1", "done 1", "true 2"]


def test_under_node_a_retry_waits_for_the_call_that_a_failed_cell_left_running():
    printed = run_node("""
        import { Isolate } from "sandroom";
        const running = [];
        const refund = () => new Promise((resolve) => running.push(resolve));
        const finish = () => running.forEach((resolve) => resolve("done"));
        const isolate = await Isolate.create({ functions: { refund, finish } });
        await isolate.run("host.refund(7); throw new Error()");
        const { value } = await isolate.run("const p = host.refund(7); host.finish(); await p");
        console.log(value, running.length);
    """)
    assert printed.split() == ["done", "1"]
