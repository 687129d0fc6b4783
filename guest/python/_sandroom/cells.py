"""Runs cells one after another in one namespace.

Stdin is a socket to the host, with one JSON object a line each way. Stdout and stderr are the
process's own, so output from C code and from child processes is captured too.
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

from _sandroom import display, tagged
from _sandroom.host import host

_COROUTINE = 0x80  # inspect.CO_COROUTINE, without the import
_POSTPONED_ANNOTATIONS = 0x1000000  # from __future__ import annotations


def parse(source: str, name: str) -> ast.Module:
    tree = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    return tree


class Runner:
    """The state that lasts from one cell to the next."""

    def __init__(self, control: int) -> None:
        self.control = control
        # A real __main__, so that pickle and multiprocessing find what cells define.
        self.main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.main.__dict__.update(__builtins__=builtins, host=host, display=display.display)
        self.count = 0
        self.flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.loop: Any = None
        self.parse: Any = parse

    def enable_notebook(self, cwd: str) -> None:
        from _sandroom import notebook

        os.chdir(cwd)
        self.parse = notebook.install(parse)

    def interrupt(self, _: int, frame: types.FrameType | None) -> None:
        """Raises KeyboardInterrupt, but only while `attempt` is on the stack.

        A flag for this would be cleared too late for a second signal.
        """
        while frame:
            if frame.f_code is Runner.attempt.__code__:
                raise KeyboardInterrupt
            frame = frame.f_back

    def evaluate(self, tree: ast.Module | ast.Expression, name: str) -> object:
        mode = "eval" if isinstance(tree, ast.Expression) else "exec"
        code = compile(tree, name, mode, self.flags, dont_inherit=True)
        self.flags |= code.co_flags & _POSTPONED_ANNOTATIONS
        result = eval(code, self.main.__dict__)
        if not code.co_flags & _COROUTINE:
            return result
        import asyncio

        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(result)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()  # or an interrupted cell would resume during the next

    def execute(self, source: str, name: str) -> object:
        """Runs a cell, and returns the value of its last statement if that is an expression."""
        tree = self.parse(source, name)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr):
            self.evaluate(tree, name)
            return None
        tree.body.pop()
        self.evaluate(tree, name)
        return self.evaluate(ast.Expression(last.value), name)

    def attempt(self, source: str, name: str, limit: int) -> dict[str, Any]:
        """The part of running a cell that may be interrupted."""
        os.write(self.control, b" ")
        reply = {}
        if (result := self.execute(source, name)) is not None:
            self.main.__dict__["_"] = result
            reply = display.describe(result, limit)
        display.collect_figures()
        return reply

    def run(self, source: str, limit: int) -> dict[str, Any]:
        self.count += 1
        name, source = f"<cell {self.count}>", source.removeprefix("\ufeff")
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        try:
            reply = self.attempt(source, name, limit)
        except BaseException as error:
            reply = describe_error(error)
        return display.truncate(reply, limit)


def describe_error(error: BaseException) -> dict[str, Any]:
    exit_code = 130 if isinstance(error, KeyboardInterrupt) else 1
    if isinstance(error, SystemExit):
        exit_code = error.code & 255 if isinstance(error.code, int) else int(error.code is not None)
        if not exit_code:
            return {}
    described = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in described.stack if frame.filename != __file__]
    while frames and not frames[0].filename.startswith("<cell "):
        del frames[0]
    described.stack[:] = frames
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
    if tempfile := sys.modules.get("tempfile"):
        tempfile.__dict__.update(tempdir=None, _name_sequence=None)


def serve() -> None:
    """Answers the host's requests until it hangs up, and then exits."""
    control, pid = os.dup(0), os.getpid()
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    sys.argv[:] = [""]
    sys.path.insert(0, "")
    runner = Runner(control)
    with open(control, "rb") as requests, open(control, "wb", closefd=False) as replies:
        for line in requests:
            request = json.loads(line)
            update_environment(request["env"])
            if request["reseed"]:
                reseed()
            if request.get("notebook_in"):
                runner.enable_notebook(request["notebook_in"])
            for number in (signal.SIGINT, signal.SIGURG):
                signal.signal(number, runner.interrupt)
            if request.get("inputs"):
                runner.main.__dict__.update(tagged.decode(request["inputs"])["inputs"])
            before = swap_environment(request.get("cell_env") or {})
            reply = runner.run(request["code"], request["limit"])
            swap_environment(before)
            for stream in (sys.stdout, sys.stderr):
                try:  # noqa: SIM105 (contextlib is slow to import)
                    stream.flush()
                except Exception:  # the cell may have closed or replaced it
                    pass
            if os.getpid() != pid:  # a child that the cell forked
                os._exit(reply.get("exit_code", 0))
            replies.write(display.encode(reply) + b"\n")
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
    os.environ.setdefault("MPLBACKEND", "module://_sandroom.figures")
