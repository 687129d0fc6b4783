"""The generated projects of the rows for real work. real_work.py runs them."""

from sandroom.verify.bench.rows.real_work import Project

GIT_FILES = 50_000
_TEST_FILES, _CASES = 20, 10
_C_FILES, _C_FUNCTIONS = 8, 8
_NPM_PACKAGES = 20

_TESTS = """
import json, pytest

@pytest.mark.parametrize("size", range({cases}))
def test_in_memory(size):
    numbers = [n * {number} for n in range(100 * size)]
    assert sorted(reversed(numbers)) == numbers

@pytest.mark.parametrize("size", range({cases}))
def test_with_files(size, tmp_path):
    (tmp_path / "draft").write_text(json.dumps([{number}] * size))
    (tmp_path / "draft").rename(tmp_path / "saved")
    assert json.loads((tmp_path / "saved").read_text()) == [{number}] * size
"""
_C_FUNCTION = """
int {name}(void) {{
    char text[32];
    int sum = 0;
    for (int i = 0; i < 10; i++) sum += snprintf(text, sizeof text, "%d", i) * atoi(text);
    return sum;
}}
"""
_IGNORED = "".join(f"*.out{number}\ncache{number}/\n" for number in range(50))


def _test_files() -> dict[str, str]:
    return {f"test_{n}.py": _TESTS.format(number=n, cases=_CASES) for n in range(_TEST_FILES)}


def _c_files() -> dict[str, str]:
    """The program prints the sum of all the functions, each of which returns 45."""
    headers = "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n"
    files, calls = {}, ""
    for number in range(_C_FILES):
        names = [f"f{number}_{n}" for n in range(_C_FUNCTIONS)]
        files[f"m{number}.c"] = headers + "".join(_C_FUNCTION.format(name=name) for name in names)
        calls += "".join(f"int {name}(void); sum += {name}();\n" for name in names)
    files["main.c"] = (
        f'{headers}int main(void) {{ int sum = 0; {calls} printf("sum %d\\n", sum); }}'
    )
    files["Makefile"] = "CFLAGS = -O2\nmain: $(patsubst %.c,%.o,$(wildcard *.c))\n"
    return files


def git_commit(count: int) -> str:
    """A commit for `git fast-import`, with ten files of about 500 bytes in each folder."""
    files = {f"p{n // 1000}/m{n // 10 % 100}/f{n}.py": f"x = {n}\n" * 50 for n in range(count)}
    files |= {".gitignore": _IGNORED} if count else {}
    parts = [f"M 644 inline {path}\ndata {len(text)}\n{text}\n" for path, text in files.items()]
    head = "commit refs/heads/main\ncommitter Bench <bench@example.com> 0 +0000\ndata 0\n"
    return "".join([head, *parts])


pytest = Project(
    files=_test_files,
    packages=("pytest",),
    command="python -m pytest -q",
    output=f"\n{_TEST_FILES * 2 * _CASES} passed in",
)
npm = Project(
    files=lambda: {"package.json": '{"dependencies": {"p1": "^1.0.0"}}'},
    npm_packages=_NPM_PACKAGES,
    clean="rm -rf node_modules package-lock.json ~/.npm",
    command="npm install --registry $REGISTRY --no-audit --no-fund --no-update-notifier",
    check="""node -p '`loaded ${require("p1")} packages`'""",
    output=f"loaded {_NPM_PACKAGES} packages",
)
make = Project(
    files=_c_files,
    clean="rm -f main *.o",
    command="make -s",
    check="./main",
    output=f"sum {45 * _C_FILES * _C_FUNCTIONS}\n",
)
git = Project(
    files=lambda: {"commit": git_commit(GIT_FILES)},
    setup="""
        git init -q -b main
        git -c core.compression=0 fast-import --quiet --depth=0 < commit
        git reset -q --hard
        echo >> p0/m0/f0.py""",
    command="git status --porcelain --branch",
    output="## main\n M p0/m0/f0.py\n?? commit\n",
)
