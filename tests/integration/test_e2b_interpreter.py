"""Cells and contexts, through the real code interpreter SDK and through our own API."""

import base64
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from e2b_code_interpreter import Sandbox
from support import eventually, need
from support.e2b import tenant  # noqa: F401

pytestmark = pytest.mark.family("e2b")

# ruff: noqa: F811


def test_cells():
    run, seen = Sandbox.create(envs={"A": "room"}).run_code, []
    assert run("import os, sys; x = 41").results == []
    cell = run("print('a'); print('b', file=sys.stderr); x + 1", on_stdout=seen.append)
    assert (cell.text, cell.logs.stdout, cell.logs.stderr) == ("42", ["a\n"], ["b\n"])
    assert cell.execution_count == 2 and [message.line for message in seen] == ["a\n"]
    assert run("os.getcwd()").text == "/home/user" and run("x;").results == []
    assert run("{'a': [1]}").results[0].json == {"a": [1]}
    dated = run("import datetime; {1: datetime.date(2024, 2, 29), 'set': {2}}").results[0]
    assert dated.json == {"1": "2024-02-29", "set": [2]}
    error = run("1 / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert run("os.environ['A']", envs={"A": "cell"}).text == "cell"
    assert run("os.environ['A']").text == "room"
    assert run("echo $A $PWD", language="bash").logs.stdout == ["room /home/user\n"]
    with pytest.raises(e2b.TimeoutException):
        run("while True: pass", timeout=0.5)
    assert run("x").text == "41"
    assert run("os._exit(1)").error.name == "InterpreterDied" and run("1").text == "1"
    with pytest.raises(e2b.SandboxException, match="does not support 'java' cells"):
        run("1", language="java")


def test_javascript_and_typescript():
    need("node")
    sandbox = Sandbox.create()
    run, context = sandbox.run_code, sandbox.create_code_context("/tmp", "typescript")
    cell = run("const n = await 41; console.log(process.env.A); ({n})", "js", envs={"A": "1"})
    assert (cell.logs.stdout, cell.results[0].json) == (["1\n"], {"n": 41})
    assert run("n + 1", language="javascript").text == "42"
    assert run("const at: string = process.cwd(); at", context=context).text == "/tmp"
    assert run("n", context=context).error.name == "ReferenceError"


def test_results_arrive_while_the_cell_runs():
    sandbox, seen = Sandbox.create(), []

    def on_result(result):
        seen.append(result.text)
        sandbox.files.write("go", "")

    code = """
import os, time
display(1)
while not os.path.exists("go"): time.sleep(0.01)
class Rich:
    def _repr_mimebundle_(self, **_):
        return {"text/plain": "rich", "application/json": [1], "application/pdf": "cA==",
                "a/b": "c"}
Rich()"""
    first, rich = sandbox.run_code(code, on_result=on_result).results
    assert seen == ["1", "rich"] and (first.is_main_result, rich.is_main_result) == (False, True)
    assert (rich.json, rich.pdf, rich.extra) == ([1], "cA==", {"a/b": "c"})


def test_what_an_earlier_cell_left_running_is_not_lost():
    run = Sandbox.create().run_code
    run("from multiprocessing.pool import ThreadPool; pool = ThreadPool(1)")
    cell = run("pool.apply(print, ['late']); pool.apply(display, [1]); print('own')")
    assert cell.logs.stdout == ["own\n"] and [result.text for result in cell.results] == ["1"]
    assert cell.logs.stderr == ["[from threads or processes of earlier cells]\n", "late\n"]


def test_a_notebooks_lines():
    run = Sandbox.create().run_code
    for code, printed in {
        '!true\r\nfor n in (1, 2):\r\n    !echo {n} "it\'s"': "1 it's\n2 it's\n",
        "text = '''\n!kept\n'''\n%cd /tmp\n%env A=b\n!echo $A $PWD\nprint(text, 7\n% 4)": (
            "/tmp\nenv: A=b\nb /tmp\n\n!kept\n 3\n"
        ),
        "%%bash\nfor n in 1 2; do\n echo $n\ndone": "1\n2\n",
    }.items():
        cell = run(code)
        assert not cell.error and "".join(cell.logs.stdout) == printed
    assert run("%pip --version").logs.stdout[0].startswith("pip ")
    assert run("%absent 1").error.name == "UsageError"
    assert run("!true\nif:").error.name == "SyntaxError"


def test_contexts():
    sandbox = Sandbox.create()
    run, other = sandbox.run_code, sandbox.create_code_context(cwd="/tmp")
    run("x = 1"), run("import os; x = os.getcwd()", context=other)
    assert (run("x").text, run("x", context=other).text) == ("1", "/tmp")
    listed = sandbox.list_code_contexts()
    assert (listed[0].language, listed[0].cwd, listed[-1].id) == ("python", "/home/user", other.id)
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(run, "open('begun', 'w')\nwhile True: pass", context=other)
        eventually(lambda: sandbox.files.exists("/tmp/begun"))
        assert run("x").text == "1"
        sandbox.restart_code_context(other)
        assert busy.result().error.name == "InterpreterDied"
    assert run("x", context=other).error.name == "NameError"
    sandbox.remove_code_context(other)
    for call in (lambda: run("1", context=other), lambda: sandbox.create_code_context("/absent")):
        with pytest.raises(e2b.NotFoundException):
            call()
    assert sandbox.commands.run("cat /proc/*/comm | grep -c python").stdout == "1\n"


def test_tables_and_charts(tenant):
    tenant(registries=True)
    run = Sandbox.create(allow_internet_access=False, request_timeout=250).run_code
    cell = run("import pandas as pd, matplotlib.pyplot as plt; pd.DataFrame({'a': [1, None]})")
    assert cell.results[0].data == {"a": [1, None]} and "<table" in cell.results[0].html
    (line,) = run("plt.plot([1, 2], [3, 4], label='up'); plt.xlabel('t (s)'); plt.show()").results
    assert base64.b64decode(line.png).startswith(b"\x89PNG") and not line.is_main_result
    assert (line.chart.type, line.chart.x_unit) == ("line", "s")
    assert (line.chart.elements[0].label, line.chart.elements[0].points) == ("up", [(1, 3), (2, 4)])
    assert [bool(result.png) for result in run("plt.plot([1])").results] == [False, True]
    (figure,) = run(
        "_, (a, b, c, d, e, f) = plt.subplots(6); a.bar(['p', 'q'], [5, 6]);"
        "b.pie([15, 30, 45, 10]); e.set_xlabel('m (kg)');"
        "c.scatter(pd.to_datetime(['2020-01-02']), [1]); e.barh(['r'], [7]);"
        "d.boxplot([[1, 2, 3, 4, 99], [5, 5]], tick_labels='uv', showmeans=True);"
        "f.boxplot([1, 2, 3, 4, 99], orientation='horizontal', patch_artist=True, showcaps=False);"
    ).results
    bars, pie, cloud, boxes, lying, lying_box = figure.chart.elements
    assert [(bar.label, bar.value) for bar in bars.elements + lying.elements] == [
        *(("p", 5), ("q", 6), ("r", 7))
    ]
    assert [piece.angle for piece in pie.elements] == [54, 108, 162, 36] and lying.y_unit == "kg"
    assert [tuple(vars(box).values()) for box in boxes.elements + lying_box.elements] == [
        *(("u", 1, 2, 3, 4, 4, [99]), ("v", 5, 5, 5, 5, 5, []), ("1", 1, 2, 3, 4, 4, [99]))
    ]
    assert cloud.x_scale == "datetime" and cloud.elements[0].points[0][0].startswith("2020-01-02")


def test_contexts_labels_and_late_sleep_in_our_own_api(served):
    http = served.http()
    room = (
        "/api/rooms/" + http.post("/api/rooms", json={"labels": {"a": "1", "b": "2"}}).json()["id"]
    )
    assert http.post(f"{room}/run", json={"code": "1", "context": "c0"}).status_code == 404
    statuses = [http.put(f"{room}/contexts/c{n}", json={}).status_code for n in range(65)]
    assert statuses == [200] * 64 + [409]
    assert http.get(f"{room}/contexts?page_size=2").json()["items"][1]["id"] == "c1"
    assert http.post(f"{room}/run", json={"code": "!true", "context": "c0"}).json()["error"] is None
    changed = http.post(f"{room}/labels", json={"labels": {"a": None, "c": "3"}})
    assert changed.json()["labels"] == {"b": "2", "c": "3"}
    assert http.post(f"{room}/labels", json={"labels": {"d": "x" * 65536}}).status_code == 400
    for after in (0.5, "unlimited"):
        http.post(f"{room}/sleep", json={"after": after})
    http.post(f"{room}/exec", json={"command": "sleep 0.6"})
    assert http.get(room).json()["state"] == "running"
    http.delete(room)
