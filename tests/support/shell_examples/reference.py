"""The set-ups for the shell examples of the reference, and of the pages at the top of docs/."""

import os
import re
import shutil

from support import PROJECT, git, need, unused_port
from support.agents import KEY, Write
from support.images import Blobs, entry, registry, tar
from support.manual import blocks
from support.services import Postgres, Seaweed
from support.shell_examples.runner import SetUps

SET_UPS = SetUps()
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
PAGES_NOT_RUN = {
    "reference/kubernetes.md": "It needs Docker, and a cluster. test_kubernetes.py does the same."
}


@SET_UPS.page("reference/agents.md", family="agent")
def agents(script):
    scripted = script.fixture("model")
    scripted.will(Write("fixed", "The test passes.\n"), "Done.")
    script.env["ANTHROPIC_BASE_URL"] = scripted.url
    script.replace(r"(?<=API_KEY=)\.\.\.", KEY)
    script.after("grep passes fixed")


@SET_UPS.page("reference/bench.md")
def benchmark(script):
    port = unused_port()
    script.write("task.toml", "code = 'print(6 * 7)'\n[accept]\nstdout = '42'\n")
    script.replace("8700", str(port))
    script.replace("--workload pandas", "--workload basic")  # test_verify_workloads.py has pandas
    script.replace("^sandroom bench", r"\g<0> --samples 1 --no-peers")
    script.before(f"start listening sandroom serve --port {port}")
    script.before("export SANDROOM_TOKEN=$(sandroom token create --tenant reader)")


@SET_UPS.page("reference/cluster.md")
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


@SET_UPS.page("reference/wrap.md")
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


@SET_UPS.page("reference/compose.md")
def compose(script):
    (text,) = re.findall(
        r'"""(.*?)"""', blocks(PROJECT / "docs/reference/compose.md", "python")[0], re.S
    )
    script.write("compose.yaml", text)
    script.prints = ["Directory listing", "running (healthy)", "api  | "]


@SET_UPS.page("reference/dashboard.md")
def dashboard(script):
    script.fixture("new_home")
    script.replace("8700", str(unused_port()))
    script.replace("^(sandroom serve .*) &", r"start listening \1")
    script.prints = ["sr_"]


@SET_UPS.page("reference/databases.md", family="database")
def databases(script):
    script.write("sales.csv", "region,total\nnorth,10\nnorth,32\n")
    script.write("schema.sql", "CREATE TABLE t (n integer);")
    script.replace("^sandroom db start", r"start postgresql:// \g<0>")
    script.prints = ["42"]


@SET_UPS.page("reference/e2b.md")
def e2b(script):
    script.fixture("new_home")
    script.after('test -n "$E2B_API_KEY"')


def _shorten_verify(script):
    """test_verify.py runs all checks. With only one, `fit` exits with 2, for "unresolved"."""
    script.replace("^sandroom verify", r"\g<0> --check launch.fresh --samples 1")
    script.replace("sandroom fit .*", r"\g<0> || test $? = 2")


@SET_UPS.page("reference/fit.md")
def fit(script):
    _shorten_verify(script)
    script.prints = ["One task a night.", "Example Cloud"]


@SET_UPS.page("reference/images.md")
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


@SET_UPS.page("reference/isolates.md")
def isolates(script):
    script.write("lib/six.js", "export default 6;")
    script.write("node_modules/lodash/package.json", '{"main": "index.js"}')
    script.write("node_modules/lodash/index.js", "export default 7;")
    script.write("main.js", 'import seven from "lodash"; console.log(6 * seven);')
    script.prints = ["42"]


@SET_UPS.page("reference/reviews.md")
def reviews(script):
    script.fixture("new_home")
    script.write("agent", "#!/bin/sh\necho reviewed > made\n")
    git(script.folder, "add", "-A")
    script.replace("3f9a", "$(ls $SANDROOM_HOME/reviews | head -c 4)")
    script.after("grep reviewed made")
    script.prints = ["+reviewed"]


@SET_UPS.page("reference/server.md")
def server(script):
    script.fixture("new_home")
    script.env["no_proxy"] = "localhost"
    script.replace("8700", str(unused_port()))
    script.replace("^(sandroom serve .*) &", r"start listening \1")
    script.prints = ['"value":42']


@SET_UPS.page("reference/tenants.md")
def tenants(script):
    script.fixture("new_home")
    shutil.copy(PROJECT / "examples/rates.toml", script.folder)
    script.replace("tk-0123456789ab", "$old")
    script.before("old=$(sandroom token ls | grep -o 'tk-[0-9a-f]*')")
    script.before("sandroom token create --tenant old")
    script.prints = ["*.example.com"]


@SET_UPS.page("reference/verify.md")
def verify(script):
    _shorten_verify(script)
    script.replace("^sandroom verify(?!.*--wall)", r"SANDROOM_RUNSC=absent \g<0>")  # once is enough
    script.write("sandroom.toml", "[limits]\nmemory = '512MiB'\n")
    script.after("test -s report.html")
