"""Runs the manual's shell examples: those of one page in order, as one script, in a new folder.

Every line is run unless NOT_RUN gives a reason. A function below gives a page the files and servers
that its reader would have, and replaces the names of outside hosts with ones on loopback.
"""

import os
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import PROJECT, git, must, need, unused_port
from support.agents import KEY, Write, make_repository, model  # noqa: F401
from support.images import Blobs, entry, registry, tar
from support.manual import PAGES, blocks
from support.server import NO_QEMU
from support.services import Postgres, Seaweed

# By the start of the line.
NOT_RUN = {
    "scripts/": "It runs these tests, or the demo that test_installation.py runs.",
    "pip install ": "test_installation.py and support/extras.py install the same.",
    "inspect eval ": "It needs an extra, with which test_inspect.py runs evals.",
    "harbor run ": "It needs an extra, with which test_harbor.py runs it.",
    "mini-extra swebench ": "It needs a model. test_minisweagent.py runs it with a scripted one.",
    "sudo scripts/soak": "It takes minutes. Unit tests check its verdicts.",
    "sandroom wrap claude": "It needs a model. The tests of profiles run it with a scripted one.",
    "sandroom allow": "It needs a second terminal, which test_wrap_doors.py has.",
    "sandroom wrap --allow ssh://": "It needs an SSH server, which test_wrap_doors.py has.",
    "echo typed | python tests/": "test_other_systems.py runs those checks.",
    "sandroom image build images/python-data": "test_dockerfile.py builds it, which is slow.",
}
PAGES_NOT_RUN = {"kubernetes": "It needs Docker, and a cluster. test_kubernetes.py does the same."}

# `start TEXT COMMAND...` leaves a command running, and waits until it has printed the text.
PRELUDE = """
set -ex
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
start() {
    local log=$(mktemp -p "$LOGS")
    "${@:2}" >"$log" 2>&1 &
    { set +x; } 2>/dev/null
    until grep -q "$1" "$log"; do
        kill -0 $! || { cat "$log"; exit 1; }
        sleep 0.1
    done
    set -x
}
"""


def lines_of(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return [re.sub(r"\s+# .*", "", line) for line in text.splitlines() if line]


def lines_to_run(page):
    if page.stem in PAGES_NOT_RUN:
        return []
    return [line for line in lines_of(page) if not line.startswith(tuple(NOT_RUN))]


class Script(ExitStack):
    """A page's examples, and the folder and variables with which they run."""

    def __init__(self, page, request):
        super().__init__()
        self.fixture = request.getfixturevalue
        self.folder = make_repository(self.fixture("tmp_path") / "project")
        self.text = "\n".join(lines_to_run(page))
        self.env = {"LOGS": str(self.folder.parent), "SANDROOM_QEMU": NO_QEMU}
        self.env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.prints = []  # what the output must hold
        shutil.copytree(PROJECT / "examples", self.folder / "examples")

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)

    def replace(self, pattern, replacement):
        self.text, count = re.subn(pattern, replacement, self.text, flags=re.MULTILINE)
        assert count, f"The page no longer has {pattern!r}."

    def before(self, line):
        self.text = f"{line}\n{self.text}"

    def after(self, line):
        self.text = f"{self.text}\n{line}"

    def run(self):
        # Even under `set -e`, bash goes on if the first half of `a && b` fails.
        checked = "".join(f"{line}\ntest $? = 0\n" for line in self.text.splitlines())
        printed = must("bash", "-c", PRELUDE + checked, cwd=self.folder, env=os.environ | self.env)
        for text in self.prints:
            assert text in printed


def agents(script):
    scripted = script.fixture("model")
    scripted.will(Write("fixed", "The test passes.\n"), "Done.")
    script.env["ANTHROPIC_BASE_URL"] = scripted.url
    script.replace(r"(?<=API_KEY=)\.\.\.", KEY)
    script.after("grep passes fixed")


def benchmark(script):
    port = unused_port()
    script.write("task.toml", "code = 'print(6 * 7)'\n[accept]\nstdout = '42'\n")
    script.replace("8700", str(port))
    script.replace("--workload pandas", "--workload basic")  # test_verify_workloads.py has pandas
    script.replace("^sandroom bench", r"\g<0> --samples 1 --no-peers")
    script.before(f"start listening sandroom serve --port {port}")
    script.before("export SANDROOM_TOKEN=$(sandroom token create --tenant reader)")


def cluster(script):
    script.fixture("new_home")
    postgres, bucket = script.enter_context(Postgres()), script.enter_context(Seaweed())
    node, health, gateway = unused_port(), unused_port(), unused_port()
    script.env |= bucket.keys
    script.replace(r"postgresql://\.\.\.", f"'{postgres.database()}'")
    script.replace(r"https://\.\.\.", bucket.bucket())
    script.replace(r"(?<=_KEY=)\.\.\.", os.urandom(16).hex())
    script.replace(r"10\.0\.0\.5", "127.0.0.1")
    script.replace(r"10\.0\.0\.6", "127.0.0.2")  # a node that is down
    script.replace("8710", str(node))
    script.replace("^sandroom node", rf"start listening \g<0> --port {node} --health-port {health}")
    script.replace("^sandroom gateway", rf"start listening \g<0> --port {gateway}")
    script.replace("^sandroom token.*", r"token=$(\g<0>)")
    script.after(f"SANDROOM_URL=http://127.0.0.1:{gateway} SANDROOM_TOKEN=$token sandroom exec id")
    script.prints = ["uid="]


def wrap(script):
    need("npm")
    script.fixture("new_home")
    npm_registry = script.fixture("servers").start(lambda request: (404, {}, b""))
    script.env["npm_config_registry"] = f"http://127.0.0.1:{npm_registry.server_port}/"
    script.env["API_KEY"] = "made-up-key"
    script.write("package.json", "{}")
    script.write("agent", "#!/bin/sh\necho $API_KEY\n")
    script.after("test -f package-lock.json")
    script.prints = ["sandroom-secret-"]


def compose(script):
    (text,) = re.findall(r'"""(.*?)"""', blocks(PROJECT / "docs/compose.md", "python")[0], re.S)
    script.write("compose.yaml", text)
    script.prints = ["Directory listing", "running (healthy)", "api  | "]


def dashboard(script):
    script.fixture("new_home")
    script.replace("8700", str(unused_port()))
    script.replace("^(sandroom serve .*) &", r"start listening \1")
    script.prints = ["sr_"]


def databases(script):
    script.write("sales.csv", "region,total\nnorth,10\nnorth,32\n")
    script.write("schema.sql", "CREATE TABLE t (n integer);")
    script.replace("^sandroom db start", r"start postgresql:// \g<0>")
    script.prints = ["42"]


def e2b(script):
    script.fixture("new_home")
    script.after('test -n "$E2B_API_KEY"')


def _shorten_verify(script):
    """test_verify.py runs all checks. With only one, `fit` exits with 2, for "unresolved"."""
    script.replace("^sandroom verify", r"\g<0> --check launch.fresh --samples 1")
    script.replace("sandroom fit .*", r"\g<0> || test $? = 2")


def fit(script):
    _shorten_verify(script)
    script.prints = ["One task a night.", "Example Cloud"]


def getting_started(script):
    script.write("sales.csv", "total\n10\n33\n")
    script.write("script.py", "import pandas; print(pandas.read_csv('sales.csv').total.sum())")
    script.replace("^sandroom shell", r"echo 'expr 4 \\* 11' | \g<0>")
    script.prints = ["42\n", "43\n", "44"]


def images(script):
    need("make")
    script.fixture("new_home")
    address = script.enter_context(registry(script.folder.parent / "registry"))
    blobs = Blobs()
    blobs.push(address, "team/tool", "1.2", blobs.image(tar(entry("tool", "text"))))
    script.replace(r"registry\.example\.com", address)
    script.write("Dockerfile", "FROM host\nWORKDIR /workspace\nCOPY Makefile .\n")
    script.write("Makefile", "test:\n\t@echo The tests pass.\n")
    script.prints = ["The tests pass."]


def isolates(script):
    script.write("lib/six.js", "export default 6;")
    script.write("node_modules/lodash/package.json", '{"main": "index.js"}')
    script.write("node_modules/lodash/index.js", "export default 7;")
    script.write("main.js", 'import seven from "lodash"; console.log(6 * seven);')
    script.prints = ["42"]


def reviews(script):
    script.fixture("new_home")
    script.write("agent", "#!/bin/sh\necho reviewed > made\n")
    git(script.folder, "add", "-A")
    script.replace("3f9a", "$(ls $SANDROOM_HOME/reviews | head -c 4)")
    script.after("grep reviewed made")
    script.prints = ["+reviewed"]


def server(script):
    script.fixture("new_home")
    shutil.copy(PROJECT / "examples/rates.toml", script.folder)
    script.env["no_proxy"] = "localhost"
    script.replace("8700", str(unused_port()))
    script.replace("^(sandroom serve .*) &", r"start listening \1")
    script.replace("tk-0123456789ab", "$old")
    script.before("old=$(sandroom token ls | grep -o 'tk-[0-9a-f]*')")
    script.before("sandroom token create --tenant old")
    script.prints = ['"value":42', "*.example.com"]


def verify(script):
    _shorten_verify(script)
    script.replace("^sandroom verify(?!.*--wall)", r"SANDROOM_RUNSC=absent \g<0>")  # once is enough
    script.write("sandroom.toml", "[limits]\nmemory = '512MiB'\n")
    script.after("test -s report.html")


SET_UP = {
    "agents": agents,
    "benchmark": benchmark,
    "cluster": cluster,
    "compose": compose,
    "dashboard": dashboard,
    "databases": databases,
    "e2b": e2b,
    "fit": fit,
    "getting-started": getting_started,
    "images": images,
    "isolates": isolates,
    "reviews": reviews,
    "server": server,
    "verify": verify,
    "wrap": wrap,
}
# These pages go to the worker that has already installed what they need.
FAMILIES = {"agents": "agent", "databases": "database"}


def case_of(page):
    marks = [pytest.mark.family(FAMILIES[page.stem])] if page.stem in FAMILIES else []
    return pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.parametrize("page", [case_of(page) for page in PAGES if lines_to_run(page)])
def test_shell_examples(page, request):
    with Script(page, request) as script:
        if set_up := SET_UP.get(page.stem):
            set_up(script)
        script.run()


def test_the_lists_above_name_only_what_the_manual_has():
    lines = [line for page in PAGES for line in lines_of(page)]
    assert all(any(line.startswith(start) for line in lines) for start in NOT_RUN)
    assert {*SET_UP, *PAGES_NOT_RUN} <= {page.stem for page in PAGES if lines_of(page)}
