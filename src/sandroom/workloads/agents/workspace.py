"""Puts a repository in an agent's folder, and works out what has changed there since.

All of it is the room's git. The changes are kept track of in a repository of our own, so that it
does not matter whether the agent commits, stashes, or reconfigures or removes its own.
"""

import re

from sandroom.api.agents import RepositoryError
from sandroom.api.operations.rooms import Exec
from sandroom.api.results import Result, describe_stop
from sandroom.api.settings import printable
from sandroom.api.stored_rooms import AgentState
from sandroom.api.units import format_size
from sandroom.rooms.features import commands
from sandroom.rooms.linux_room import LinuxRoom

_STATE = "/var/tmp/sandroom-agent"
_DEPTH = 100  # commits
_DEEPEST_NESTING = 16
_SECTION = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_ENVIRONMENT = {"GIT_TERMINAL_PROMPT": "0", "GIT_LFS_SKIP_SMUDGE": "1", "LC_ALL": "C"}

_INCOMING = f"mkdir -p {_STATE}; cd {_STATE}; rm -rf incoming; mkdir incoming; cd incoming\n"
_CLONE = f"""{_INCOMING} url=$1; shift
git clone -q --depth {_DEPTH} "$@" -- "$url" . 2>../errors && exit
grep -q 'dumb http' ../errors || {{ cat ../errors >&2; exit 1; }}
git clone -q "$@" -- "$url" .
"""
_FETCH_COMMIT = f"""{_INCOMING} git init -q; git remote add origin "$1"
git fetch -q --depth {_DEPTH} origin "$2" 2>/dev/null || git fetch -q origin
git checkout -q "$2" --
"""
_UNPACK = f"""trap 'rm -f "$1"' EXIT; {_INCOMING} tar -x -o -f "$1"
git init -q
[ -e .git/index ] || git reset -q
"""
_INSTALL = f"""cd {_STATE}/incoming
git config user.name Agent; git config user.email agent@sandroom.invalid
if [ "$2" = replace ]; then
    chmod -R u+rwX "$1" 2>/dev/null || true
    find "$1/" -mindepth 1 -maxdepth 1 -exec rm -rf {{}} +
fi
for name in * .[!.]* ..?*; do
    [ -e "$name" ] || [ -L "$name" ] || continue
    [ ! -e "$1/$name" ] && [ ! -L "$1/$name" ] || {{ echo "$1/$name is in the way." >&2; exit 1; }}
done
find . -mindepth 1 -maxdepth 1 -exec sh -c 'mv "$@" "$0/"' "$1" {{}} +
"""
# The user's settings must not shape the diff. A file is taken byte for byte.
_PRIVATE_GIT = f"""export GIT_DIR={_STATE}/git GIT_WORK_TREE="$PWD" GIT_CONFIG_NOSYSTEM=1
export HOME={_STATE} XDG_CONFIG_HOME={_STATE}
rm -f $GIT_DIR/index.lock
attributes() {{
    echo "* -text -filter -ident -working-tree-encoding $1" >$GIT_DIR/info/attributes
}}
"""
_BEGIN = f"""rm -rf {_STATE}/git; mkdir -p {_STATE}/git/info
git ls-files -z --cached --ignored --exclude-standard >{_STATE}/ignored 2>/dev/null || true
{_PRIVATE_GIT} git init -q; git config core.looseCompression 1; attributes '!diff'
git update-index -z --add --remove --stdin <{_STATE}/ignored
"""
_NESTED = rf"""{_PRIVATE_GIT} swap() {{ tr '\n\0' '\0\n'; }}
git ls-files -z --others --exclude-standard | swap | grep -a '/$' | swap
"""
# git would skip a repository inside this one, unless the index has something in its folder.
_OPEN_NESTED = f"""{_PRIVATE_GIT} empty=$(git hash-object -w /dev/null)
xargs -0 sh -c 'for folder; do
    git update-index --add --replace --cacheinfo "100644,$0,$folder.sandroom-none"; done' "$empty"
"""
_SAVE = f"{_PRIVATE_GIT} git add -A; git write-tree"
_DIFF = f"""{_PRIVATE_GIT} attributes "$3"; git diff-tree -r -p --binary "$1" "$2" """


def _is_text(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data


class Workspace:
    """An agent's working folder, and the private git repository that tracks its changes."""

    def __init__(self, room: LinuxRoom, state: AgentState) -> None:
        self._room = room
        self._state = state

    async def _run_script(self, script: str, *arguments: str, stdin: bytes = b"") -> Result:
        argv = ["/bin/sh", "-ec", script, "sh", *arguments]
        op = Exec(room=self._room.id, command=argv, env=_ENVIRONMENT, stdin=stdin)
        return await commands.execute(self._room, op)

    async def _run_checked(
        self, what: str, script: str, *arguments: str, stdin: bytes = b""
    ) -> bytes:
        done = await self._run_script(script, *arguments, stdin=stdin)
        if done.truncated:
            raise RepositoryError(
                f"Cannot {what}: that is over {format_size(self._room.quota.output or 0)}.",
                "Add what is generated to .gitignore, or raise limits.output.",
            )
        if not done.ok:
            raise RepositoryError(f"Cannot {what}: {why_failed(done)}", _hint(done))
        return done.stdout_bytes

    async def fetch(self, url: str, ref: str | None) -> Result:
        """Clones into a staging folder, so that a failure leaves the workspace as it was."""
        if ref and _COMMIT.fullmatch(ref):
            return await self._run_script(_FETCH_COMMIT, url, ref)
        return await self._run_script(_CLONE, url, *(["--branch", ref] if ref else []))

    async def unpack(self, archive: str) -> None:
        await self._run_checked("unpack the repository", _UNPACK, self._room.path(archive))

    async def install(self) -> None:
        """Moves the staged files into the workspace, replacing those of an earlier repository."""
        how = "replace" if self._state.holds_repository else "add"
        await self._run_checked(
            "place the repository", _INSTALL, self._room.exec_defaults.workdir, how
        )
        self._state.holds_repository, self._state.first_tree = True, None

    async def _save(self) -> str:
        what = "list the changes"
        for _ in range(_DEEPEST_NESTING):
            if not (folders := await self._run_checked(what, _NESTED)):
                break
            await self._run_checked(what, _OPEN_NESTED, stdin=folders)
        tree = (await self._run_checked(what, _SAVE)).decode(errors="replace").strip()
        if not _COMMIT.fullmatch(tree):
            raise RepositoryError(f"Cannot {what}: git named no tree.", "Use another agent.")
        return tree

    async def begin(self) -> None:
        """Records the tree that diffs are made against, once for each repository."""
        if not self._state.first_tree:
            await self._run_checked("record the files", _BEGIN)
            self._state.first_tree = await self._save()

    async def diff(self) -> str:
        assert self._state.first_tree
        trees = (self._state.first_tree, await self._save())
        diff = await self._run_checked("make the diff", _DIFF, *trees, "!diff")
        if not _is_text(diff):  # files in other encodings go as binary ones, to survive in a str
            binary = await self._run_checked("make the diff", _DIFF, *trees, "-diff")
            pairs = zip(_SECTION.split(diff), _SECTION.split(binary), strict=False)
            diff = b"".join(text if _is_text(text) else other for text, other in pairs)
        return diff.decode(errors="replace")


def why_failed(done: Result) -> str:
    if done.stopped_by:
        return f"It was stopped {describe_stop(done.stopped_by)}."
    return printable(done.stderr.strip()[-600:]) or f"It exited with code {done.exit_code}."


def _hint(done: Result) -> str:
    if "No space left" in done.stderr:
        return "Raise limits.disk."
    return "Correct that with exec(), or use a new agent."
