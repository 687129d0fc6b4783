"""Runs cells one after another in one namespace.

Stdin is a socket to the host, with one JSON object a line each way. Stdout and stderr are the
process's own, so output from C code and from child processes is captured too. Displays go to
stdout as well: see output.py.
A reply starts with a space, which is sent as soon as the cell can be interrupted.
"""

import ast
import builtins
import json
import linecache
import os
import signal
import sys
import time
import traceback
import types
from typing import Any

from _sandroom import display, imports, output, tagged
from _sandroom.host import host

_COROUTINE = 0x80  # inspect.CO_COROUTINE, without the import
_POSTPONED_ANNOTATIONS = 0x1000000  # from __future__ import annotations
_LAST_VALUES = ("_", "__", "___")
# IPython takes these for magics with no %, though they could be Python.
_BARE_MAGICS = ("ls", "pwd", "cd", "cat", "who", "whos")


def parse(source: str, name: str) -> ast.Module:
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    tree = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    return tree


def ends_in_semicolon(source: str, last: ast.stmt) -> bool:
    line = source.encode(errors="replace").splitlines()[(last.end_lineno or 1) - 1]
    return line[last.end_col_offset :].lstrip().startswith(b";")


class Runner:
    """The state that lasts from one cell to the next."""

    def __init__(self, control: int) -> None:
        self.control = control
        # A real __main__, so that pickle and multiprocessing find what cells define.
        self.main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.main.__dict__.update(self.built_in_names(), __builtins__=builtins)
        self.sources: list[str] = []
        self.last_values: dict[str, object] = {}
        self.flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.loop: Any = None

    def built_in_names(self) -> dict[str, object]:
        return {"host": host, "display": display.display, "get_ipython": display.get_ipython}

    def serve_context(self, cwd: str) -> None:
        """A named context has a folder, whole lines, and its tables and charts as data."""
        from _sandroom.as_data import as_data

        os.chdir(cwd)
        output.holds_lines = True
        display.formatters.append(as_data)

    def interrupt(self, _: int, frame: types.FrameType | None) -> None:
        """Raises KeyboardInterrupt, but only while `attempt` is on the stack.

        A flag for this would be cleared too late for a second signal.
        """
        while frame:
            if frame.f_code is Runner.attempt.__code__:
                raise KeyboardInterrupt
            frame = frame.f_back

    def wait_for(self, coroutine: Any) -> object:
        """The loop runs only while a cell awaits, so asyncio.run works in other cells."""
        import asyncio

        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()  # or an interrupted cell would resume during the next

    def evaluate(self, name: str, *trees: ast.Module | ast.Expression) -> object:
        """Returns the last tree's value. If one awaits, all run in the loop, for create_task."""
        codes = []
        for tree in trees:
            mode = "eval" if isinstance(tree, ast.Expression) else "exec"
            codes.append(compile(tree, name, mode, self.flags, dont_inherit=True))
            self.flags |= codes[-1].co_flags & _POSTPONED_ANNOTATIONS
        if any(code.co_flags & _COROUTINE for code in codes):
            return self.wait_for(self.evaluate_in_loop(codes))
        for code in codes:
            result = eval(code, self.main.__dict__)
        return result

    async def evaluate_in_loop(self, codes: list[types.CodeType]) -> object:
        for code in codes:
            result = eval(code, self.main.__dict__)
            if code.co_flags & _COROUTINE:
                result = await result
        return result

    def as_python(self, source: str, name: str) -> tuple[str, ast.Module]:
        """Returns the cell and its tree. Only what is not plain Python goes through IPython."""
        command = source.strip().partition(" ")[0]
        is_bare_magic = command in _BARE_MAGICS and command not in self.main.__dict__
        try:
            tree = parse(source, name)
            kinds = [type(statement) for statement in tree.body]
            has_prompt = command == "In" and kinds[0] is ast.AnnAssign  # In [1]: x
            if not (has_prompt or (is_bare_magic and kinds == [ast.Expr])):
                return source, tree
        except SyntaxError:
            from _sandroom import notebook

            if not (is_bare_magic or notebook.may_be_special(source)):
                raise
        from _sandroom import notebook

        source = notebook.translate(source)
        return source, parse(source, name)

    def execute(self, source: str, name: str) -> object:
        """Runs a cell, and returns the value of its last statement if that is an expression."""
        source, tree = self.as_python(source, name)
        if shell := display.loaded_shell():
            tree = shell.begin_cell(tree)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr) or ends_in_semicolon(source, last):
            return self.evaluate(name, tree)
        tree.body.pop()
        return self.evaluate(name, tree, ast.Expression(last.value))

    def remember(self, value: object) -> None:
        """Sets _, __ and ___, unless the user has taken one of those names."""
        names, last = self.main.__dict__, self.last_values
        if all(names.get(name, last.get(name)) is last.get(name) for name in _LAST_VALUES):
            self.last_values = dict(zip(_LAST_VALUES, [value, *last.values()], strict=False))
            names.update(self.last_values)

    def attempt(self, source: str, name: str, limit: int) -> dict[str, Any]:
        """The part of running a cell that may be interrupted."""
        os.write(self.control, b" ")
        reply = {}
        try:
            if (value := self.execute(source, name)) is not None:
                self.remember(value)
                reply = display.describe(value, limit)
        except (Exception, SystemExit) as error:  # the figures so far are still shown
            display.reported.insert(0, error)
        display.show_figures()
        if shell := display.loaded_shell():
            shell.end_cell()
        return reply

    def run(self, source: str, limit: int) -> dict[str, Any]:
        self.sources.append(source := source.removeprefix("\ufeff"))
        output.begin_cell(len(self.sources))
        display.forget_shown()
        reply = {}
        try:
            reply = self.attempt(source, f"<cell {len(self.sources)}>", limit)
        except BaseException as error:
            display.reported.append(error)
            display.close_figures()
        if display.reported:
            reply |= describe_error(display.reported[0])
            display.reported.clear()
        output.end_cell()
        return display.truncate(reply, limit)


def _hide_own_frames(described: traceback.TracebackException) -> None:
    own = (os.path.dirname(__file__), imports.BUNDLE)
    described.stack[:] = [frame for frame in described.stack if not frame.filename.startswith(own)]


def describe_error(error: BaseException) -> dict[str, Any]:
    exit_code = 130 if isinstance(error, KeyboardInterrupt) else 1
    if isinstance(error, SystemExit):
        exit_code = error.code & 255 if isinstance(error.code, int) else int(error.code is not None)
        if not exit_code:
            return {}
    described = traceback.TracebackException.from_exception(error)
    cause: traceback.TracebackException | None = described
    while cause:
        _hide_own_frames(cause)
        cause = cause.__cause__ or cause.__context__
    in_cells = [frame.filename.startswith("<cell ") for frame in described.stack]
    del described.stack[: in_cells.index(True) if True in in_cells else 0]  # as of the event loop
    lines = "".join(described.format())
    details = {"name": type(error).__name__, "message": str(described), "traceback": lines}
    return {"exit_code": exit_code, "error": details}


def update_environment(env: dict[str, str]) -> None:
    os.environ.update(env)
    time.tzset()
    sys.path[1:1] = [p for p in env.get("PYTHONPATH", "").split(":") if p and p not in sys.path]


def swap_environment(env: dict[str, str | None]) -> dict[str, str | None]:
    """Sets or removes variables, and returns the argument that would undo that."""
    before = {name: os.environ.pop(name, None) for name in env}
    os.environ.update({name: value for name, value in env.items() if value is not None})
    return before


def reseed() -> None:
    """Gives a forked or restored interpreter its own random numbers and temporary names."""
    for name in ("random", "numpy.random", "torch"):
        if module := sys.modules.get(name):
            module.seed()
    if ssl := sys.modules.get("_ssl"):
        ssl.RAND_add(os.urandom(32), 32)
    if tempfile := sys.modules.get("tempfile"):
        tempfile.__dict__.update(tempdir=None, _name_sequence=None)


def warm_up() -> None:
    """Does what any cell will do, so that its first-use costs come while nobody waits."""
    reseed()
    sample = "import a; b = a.c({'d': 1})"
    compile(ast.parse(sample), "", "exec")
    json.loads(output.encode({"code": sample}))
    update_environment({})


def read_requests(control: int) -> Any:
    """Yields the host's requests. Between two of them, roomd may send new pipes."""
    data, receiver = bytearray(), None
    while True:
        if receiver:
            piece, attached, _, _ = receiver.recvmsg(1 << 16, 64)
            for _, _, fds in attached:
                output.renew_pipes(list(memoryview(fds).cast("i")))
        else:
            piece = os.read(control, 1 << 16)
        if not piece:
            return
        data += piece
        if data.endswith(b"\n") and not data.isspace():
            request, data = json.loads(data), bytearray()
            yield request
            # Only now, so that the first cell does not wait for the import.
            if not receiver and output.can_renew_pipes():
                import _socket

                receiver = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, control)
                receiver.setblocking(True)  # whatever default timeout the cell has set


def serve() -> None:
    """Answers the host's requests until it hangs up, and then exits."""
    control, pid = os.dup(0), os.getpid()
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    output.connect()
    sys.argv[:] = [""]
    sys.path.insert(0, "")
    runner = display.runner = Runner(control)
    imports.adapt_if_imported("IPython")  # which could not start in a template
    with open(control, "wb", closefd=False) as replies:
        for request in read_requests(control):
            update_environment(request["env"])
            if request["reseed"]:
                reseed()
            if request.get("notebook_in"):
                runner.serve_context(request["notebook_in"])
            for number in (signal.SIGINT, signal.SIGURG):
                signal.signal(number, runner.interrupt)
            if request.get("inputs"):
                runner.main.__dict__.update(tagged.decode(request["inputs"])["inputs"])
            before = swap_environment(request.get("cell_env") or {})
            reply = runner.run(request["code"], request["limit"])
            swap_environment(before)
            if os.getpid() != pid:  # a child that the cell forked
                os._exit(reply.get("exit_code", 0))
            replies.write(output.encode(reply | {"renews_pipes": output.can_renew_pipes()}) + b"\n")
            replies.flush()
    os._exit(0)


def preload(names: list[str]) -> None:
    """Imports the modules, or exits with the error of the first that fails."""
    for name in names:
        try:
            __import__(name)
        except BaseException as error:
            sys.exit("".join(traceback.format_exception_only(error)))


def prepare() -> None:
    """Sets what has to be in place before any other module is imported."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    output.replace_streams()
    imports.install()
