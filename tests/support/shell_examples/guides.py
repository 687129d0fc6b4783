"""The set-ups for the shell examples of the README and the guides."""

from support import unused_port
from support.manual import DOCS, blocks
from support.shell_examples.runner import SetUps

SET_UPS = SetUps()
NOT_RUN = {
    "python3 -m venv ": "test_installation.py installs into new environments.",
    "source .venv/": "The tests already have Sandroom on their PATH.",
    "claude mcp add ": "It changes Claude Code's settings. The page's own client runs the server.",
    "sandroom serve --host 0.0.0.0 --hostname sandroom.": "Tests listen only on loopback.",
}
PAGES_NOT_RUN = {}


def _save(script, guide, language, name):
    """Writes the one block that a guide tells its reader to save as a file."""
    (text,) = blocks(DOCS / "guides" / guide, language)
    script.write(name, text)


def _serve_on_a_free_port(script):
    script.fixture("new_home")
    script.env["no_proxy"] = "localhost,127.0.0.1"
    script.replace("8700", str(unused_port()))
    script.replace("^(sandroom serve .*) &", r"start listening \1")


@SET_UPS.page("README.md")
def readme(script):
    _serve_on_a_free_port(script)
    script.before("sandroom wrap -- touch made")  # in place of the agent
    script.after("test ! -e made")
    script.prints = ['"value":42']


@SET_UPS.page("guides/getting-started.md")
def getting_started(script):
    script.fixture("new_home")
    _save(script, "getting-started.md", "py", "total.py")
    script.replace("^sandroom shell", r"echo 'echo in a shell' | \g<0>")
    script.prints = ["container    works", "in a shell", "file.read"]


@SET_UPS.page("guides/coding-agent.md")
def coding_agent(script):
    script.fixture("new_home")
    script.replace("^sandroom wrap -- .*", r"\g<0> 2>&1")
    script.replace("^sandroom undo$", r"\g<0>; test ! -e hello.txt")
    script.replace("3f9a", "$(ls $SANDROOM_HOME/reviews | head -c 4)")
    script.after("grep hello hello.txt")
    script.prints = [*blocks(DOCS / "guides/coding-agent.md", "text"), "+hello"]


@SET_UPS.page("guides/mcp.md")
def mcp(script):
    script.fixture("new_home")
    _save(script, "mcp.md", "toml", "sandbox.toml")
    _save(script, "mcp.md", "py", "check.py")
    script.after("grep south results/best.csv")


@SET_UPS.page("guides/server.md")
def server(script):
    _serve_on_a_free_port(script)
    _save(script, "server.md", "py", "client.py")
    script.prints = ['"value":42', "acme", 'code="6 * 7"']


@SET_UPS.page("guides/from-docker-or-e2b.md")
def from_docker_or_e2b(script):
    script.fixture("new_home")
    script.after('test -n "$E2B_API_KEY"')
