"""Cells and contexts, through the real code interpreter SDK and through our own API."""

import base64
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from e2b_code_interpreter import Sandbox
from support import eventually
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
    with pytest.raises(e2b.SandboxException, match="does not support 'r' cells"):
        run("1", language="r")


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
    assert {c.cwd for c in sandbox.list_code_contexts()} == {"/tmp", "/home/user"}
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
    (figure,) = run(
        "_, (a, b, c, d, e) = plt.subplots(5); a.bar(['p', 'q'], [5, 6]); b.pie([1, 3]);"
        "c.scatter(pd.to_datetime(['2020-01-02']), [1]); d.boxplot([1, 2]); e.barh(['r'], [7]);"
    ).results
    bars, pie, cloud, box, lying = figure.chart.elements
    assert [(bar.label, bar.value) for bar in bars.elements + lying.elements] == [
        *(("p", 5), ("q", 6), ("r", 7))
    ]
    assert [piece.angle for piece in pie.elements] == [90, 270] and box.type == "unknown"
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
