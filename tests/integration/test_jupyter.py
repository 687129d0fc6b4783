"""Python cells against a real ipykernel, and their outputs through REST and MCP."""

import asyncio
import json
import re

import pytest
from support import PROGRAMS

from sandroom import Limits, Room
from sandroom.server.mcp.tools import _report

pytestmark = pytest.mark.family("jupyter")

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
CELLS = [
    "x = 20\nx + 1",
    "x;  # hidden",
    "_ * 2",
    "_, __",
    """class Rich:
    def __repr__(self): return 'rich'
    _repr_html_ = property(lambda self: lambda: ('<i>', {}))  # as in scikit-learn
    def _repr_json_(self): return {'a': [1]}
    def _repr_latex_(self): raise NotImplementedError
    def _repr_mimebundle_(self, **_): return {'text/markdown': '*a*'}
display(Rich(), 'text'); Rich()""",
    "import asyncio\nawait asyncio.sleep(0, 3)",
    "task = asyncio.create_task(asyncio.sleep(0, 4))\nawait task",
    "await task\nasyncio.get_running_loop().is_running()",
    "\n    y = 2\n    if y:\n        print(y)",
    "Rich()",  # now that IPython is loaded
    ">>> for n in (1, 2):\n...     print(n)",
    "In [7]: y + 1",
    "def f(word):\n    !echo {word} $x; echo error >&2\nf('local')",
    "!exit 3\n_exit_code",
    "lines = !printf 'a\\nb\\n'\nlist(lines), lines.s",
    "text = '''\n!kept\n%kept\n'''\n%env A=b\n(text, 7\n% 4)",
    "%%writefile mine.py\nz = 8\nprint('ran')",
    "%run mine.py\nz",
    "cat mine.py",
    "%%time\nw = 5\nw",
    "%%bash\necho $A",
    "%%bash\nexit 1",
    "%%capture kept\n!echo a\ndisplay(1)\n2",
    "kept.stdout.strip(), len(kept.outputs)",
    "%%html\n<hr>",
    "get_ipython().run_line_magic('who_ls', 'function')",
    "from IPython.display import *\nprint('a', flush=True); display(HTML('<b>')); Markdown('# b')",
    f"import base64; Image(base64.b64decode({PNG!r}))",
    "display({'application/x+json': {'a': None}, 'text/plain': 'raw'}, raw=True); JSON([1])",
    "print('gone', flush=True); display(1); clear_output(); display(2); clear_output(wait=True)",
    "display(1, display_id='d'); display(2); update_display(Latex('$x$'), display_id='d')",
    "class Own:\n    def _ipython_display_(self): display('own')\nOwn()",
    "class Pretty:\n    def _repr_pretty_(self, out, cycle): out.text('pretty')\nPretty()",
    "print('before', flush=True); 1 / 0",
    "!true\nif:",
]


def notebook(events):
    """Joins (type, content) pairs into what a notebook shows, without times and terminal codes."""
    shown = []
    for kind, content in events:
        if kind in ("stdout", "stderr") and shown and shown[-1][0] == kind:
            content = shown.pop()[1] + content
        shown.append((kind, content))
    text = json.dumps(shown).replace("\\r\\n", "\\n")
    return json.loads(re.sub(r"[\d.]+(?:e\+\d+)? (?:[nm]|\\u03bc)?s\b", "TIME", text))


def from_jupyter(messages):
    events, places, clear_is_due = [], {}, False
    for kind, content in messages:
        name = content.get("transient", {}).get("display_id")
        if kind == "clear_output":
            events, clear_is_due = (events, True) if content["wait"] else ([], False)
        elif kind == "update_display_data":
            events[places[name]] = "display", content["data"]
        elif kind in ("stream", "display_data", "execute_result", "error"):
            events, clear_is_due = [] if clear_is_due else events, False
            places[name] = len(events)
            kinds = {"display_data": "display", "execute_result": "result", "error": "error"}
            body = content.get("text") or content.get("ename") or content["data"]
            events.append((kinds.get(kind) or content["name"], body))
    return notebook(events)


def from_cell(cell):
    events = [(event.type, event.text or event.data) for event in cell.events]
    return notebook(events + ([("error", cell.error.name)] if cell.error else []))


@pytest.fixture(scope="module")
def jupyter():
    with Room(packages=["ipykernel", "plotly"], limits=Limits(timeout=280)) as room:
        yield room


def test_cells_give_what_ipykernel_gives(jupyter):
    program = (PROGRAMS / "jupyter_control.py").read_text()
    done = jupyter.exec(["python", "-c", program], stdin=json.dumps(CELLS), cwd="/tmp")
    assert done.ok, done.stderr
    expected = [from_jupyter(messages) for messages in json.loads(done.stdout)]
    with Room() as plain:
        for room, source in ((plain, "/.sandroom/"), (jupyter, "/opt/venv/")):
            found = [from_cell(room.run(code)) for code in CELLS]
            assert not [row for row in zip(CELLS, found, expected, strict=True) if row[1] != row[2]]
            assert room.run("import IPython; IPython.__file__").value.startswith(source)


def test_plotly_shows_its_figure(jupyter):
    cell = jupyter.run("import plotly.graph_objects as go; go.Figure(go.Bar(y=[7])).show()")
    assert cell.outputs[0]["application/vnd.plotly.v1+json"]["data"][0]["y"] == [7]


def test_ipython_is_loaded_only_when_needed_and_is_not_installed():
    with Room() as room:
        room.write_file("random.py", "raise SystemExit('shadowed')")
        room.run("In = 'mine'; display(1)")
        assert room.run("if:").error.name == "SyntaxError"
        assert room.run("input()").error.name == "EOFError"
        assert room.run("import pygments").error.name == "ModuleNotFoundError"
        assert room.run("import sys; 'IPython' in sys.modules").value is False
        assert "Return the number of items" in room.run("len?").outputs[0]["text/plain"]
        assert room.run("In").value == "mine"
        assert "No module named" in room.run("!python -c 'import IPython'").stdout
        assert room.run("import importlib.metadata as m; m.version('ipython')").error
        room.run("import os, sys; folder = os.mkdir('lib'); sys.path.append('lib')")
        assert room.run("import late").error
        assert room.run("!echo 'N = 4' > lib/late.py\nimport late; late.N").value == 4


def test_without_ipython_plain_cells_run_and_the_error_says_what_to_do():
    with Room() as room:
        room.run("from _sandroom import imports; imports.BUNDLE = '/absent'")
        assert "pip install --upgrade ipython" in room.run("!ls").error.message
        cell = room.run("class A:\n    def _repr_html_(self): return '<a>'\nA()")
        assert cell.outputs[0]["text/html"] == "<a>"


def test_output_survives_a_cell_that_uses_up_its_descriptors():
    with Room() as room:
        code = """import os, resource; os.system('true')
resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
while True: os.dup(0)"""
        assert room.run(code).error.name == "OSError"
        assert room.run("print(1)").stdout == "1\n"


def test_a_plain_print_runs_no_python_and_earlier_tasks_are_still_told_apart():
    with Room() as room:
        room.run("import logging, sys; calls = []; handler = logging.StreamHandler()")
        count = "sys.setprofile(lambda _, kind, __: calls.append(kind)); print(1)"
        assert room.run(f"{count}; sys.setprofile(None); 'call' in calls").value is False
        cell = room.run("print(1); handler.emit(logging.makeLogRecord({'msg': 2})); print(3)")
        assert [event.text for event in cell.events] == ["1\n", "2\n", "3\n"]
        room.run("""import asyncio
async def late(): await go.wait(); print('late')
go = asyncio.Event(); task = asyncio.create_task(late()); await asyncio.sleep(0)""")
        cell = room.run("print('own'); go.set(); await task")
        assert (cell.stdout, cell.background[0].text) == ("own\n", "late\n")
        assert asyncio.run(_report(cell)).content[0].text.endswith("earlier cells]\nlate")


def test_mcp_has_each_image_in_its_place():
    with Room() as room:
        cell = room.run(
            "from IPython.display import *; import base64; print('a')\n"
            f"display(Image(base64.b64decode({PNG!r}))); print('b'); Markdown('# c')"
        )
    before, image, after = asyncio.run(_report(cell)).content
    assert (before.text, image.data, after.text) == ("a", PNG, "b\n# c")


def test_rest_streams_events(served):
    http, accept = served.http(), {"Accept": "application/x-ndjson"}
    room = "/api/rooms/" + http.post("/api/rooms", json={}).json()["id"]
    code = (
        "import os, time; print('é', end=''); display(1)\nwhile not os.listdir(): time.sleep(.01)"
    )
    with http.stream("POST", f"{room}/run", json={"code": code}, headers=accept) as reply:
        events = map(json.loads, reply.iter_lines())
        assert next(events) == {"type": "stdout", "text": "é"}
        assert next(events)["data"] == {"text/plain": "1"}
        http.post(f"{room}/exec", json={"command": "touch go"})
        (last,) = events
    assert (last["type"], last["result"]["stdout"]) == ("done", "é")
    http.delete(room)
    assert http.post(f"{room}/run", json={"code": "1"}, headers=accept).status_code in (404, 410)
