"""IPython's shell, set up to share the cell runner's variables and outputs.

The runner executes every cell itself, so a cell acts the same before and after IPython is loaded.
IPython translates its syntax, runs magics and formats displays. It may be the user's own.
"""

import importlib
import os
import shutil
import site
import subprocess
import sys
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import DisplayFormatter, PlainTextFormatter
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell
from IPython.utils.text import LSString, SList
from traitlets.config import Config

from _sandroom import display, imports, output


class _Publisher(DisplayPublisher):
    def publish(
        self, data: Any, *_: Any, transient: Any = None, update: bool = False, **__: Any
    ) -> None:
        name = (transient or {}).get("display_id")
        display.publish("update" if update else "display", data, name and str(name))

    def clear_output(self, wait: bool = False) -> None:
        display.forget_shown()
        output.send("clear", wait=bool(wait))


class _Hook(DisplayHook):
    """Shows the value of code that a magic runs as a cell of its own."""

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
        display.publish("display", format_dict)

    def update_user_ns(self, result: object) -> None:
        self.shell.runner.remember(result)

    def finish_displayhook(self) -> None:
        self._is_active = False


class _PlainText(PlainTextFormatter):
    def __call__(self, value: object) -> Any:
        """A value has the same text as it has without IPython, unless it asks for another."""
        is_pretty = hasattr(type(value), "_repr_pretty_") or type(value) in self.own_printers()
        return super().__call__(value) if is_pretty else display.text_of(value)

    def own_printers(self) -> Any:
        from IPython.lib.pretty import _type_pprinters

        return self.type_printers.keys() - _type_pprinters.keys()


class _Formatter(DisplayFormatter):
    def format(self, value: object, include: Any = None, exclude: Any = None) -> Any:
        data, metadata = super().format(value, include, exclude)
        return data and display.further_forms(value) | data, metadata


class Shell(InteractiveShell):
    runner: Any
    user_ns: dict[str, Any]
    info: Any = None  # about the running cell
    recorded = 0  # how many cells are in the history

    def init_ipython_dir(self, ipython_dir: object) -> None:
        """It has no profile, so that it needs no folder to write to."""
        self.ipython_dir = os.path.expanduser("~/.ipython")

    def init_profile_dir(self, profile_dir: object) -> None:
        pass

    def init_virtualenv(self) -> None:
        pass

    def init_prompts(self) -> None:
        """Without sys.ps1, libraries go on as they did before IPython was loaded."""

    def init_user_ns(self) -> None:
        """%reset calls this too. It leaves the cell's own names, and Python's exit and open."""
        before = self.runner.built_in_names() | self.user_ns
        super().init_user_ns()
        for name in ("exit", "quit", "open"):
            self.user_ns.pop(name, None)
        self.user_ns.update(before)
        self.user_ns_hidden.update({name: before[name] for name in self.runner.built_in_names()})

    def init_displayhook(self) -> None:
        """The hook would set _, __ and ___, which are the runner's."""
        names, self.user_ns = self.user_ns, {}
        super().init_displayhook()
        self.user_ns = names

    def init_display_formatter(self) -> None:
        self.display_formatter = _Formatter(parent=self)
        self.display_formatter.formatters["text/plain"] = _PlainText(parent=self.display_formatter)
        self.configurables.append(self.display_formatter)

    def begin_cell(self, tree: Any) -> Any:
        """Does what extensions such as autoreload expect before a cell. Returns the tree to run."""
        self.record_inputs()
        self.info = ExecutionInfo(self.runner.sources[-1], True, False, True, None)
        self.events.trigger("pre_execute")
        self.events.trigger("pre_run_cell", self.info)
        return self.transform_ast(tree)

    def end_cell(self) -> None:
        result = ExecutionResult(self.info)
        result.error_in_exec = display.reported[0] if display.reported else None
        self.events.trigger("post_execute")
        self.events.trigger("post_run_cell", result)

    def record_inputs(self) -> None:
        for source in self.runner.sources[self.recorded :]:
            self.recorded += 1
            self.history_manager.store_inputs(self.recorded, source)
        self.execution_count = self.recorded + 1

    def enable_gui(self, gui: object = None) -> None:
        pass

    def enable_matplotlib(self, gui: object = None) -> tuple[None, str]:
        """Whichever backend %matplotlib names, figures become outputs."""
        importlib.import_module("matplotlib").use(display.BACKEND)
        return None, "inline"

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        """A magic such as %run or %%capture reports an error here, and does not raise it."""
        if error := (exc_tuple or sys.exc_info())[1] or getattr(sys, "last_value", None):
            display.report(error)

    def showsyntaxerror(self, *_: Any, **__: Any) -> None:
        self.showtraceback()

    showindentationerror = showsyntaxerror

    def system(self, command: str) -> None:
        """Runs a ! line. As in Jupyter, its stderr goes to stdout, but it has no terminal."""
        is_captured = sys.stdout is not sys.__stdout__
        if printed := self._run_command(self.var_expand(command, depth=1), is_captured):
            sys.stdout.write(printed)

    def getoutput(self, command: str, split: bool = True, depth: int = 0) -> Any:
        """Runs `x = !command`. IPython's own would let the cell go on after an interrupt."""
        printed = self._run_command(self.var_expand(command, depth=depth + 1), True)
        return SList(printed.splitlines()) if split else LSString(printed)

    def _run_command(self, command: str, is_captured: bool) -> str:
        output.before_command()
        done = subprocess.run(
            [shutil.which("bash") or "/bin/sh", "-c", command],
            stdout=subprocess.PIPE if is_captured else None,
            stderr=subprocess.STDOUT,
        )
        self.user_ns["_exit_code"] = done.returncode
        _find_new_packages()
        return (done.stdout or b"").decode(errors="replace")


def _find_new_packages() -> None:
    """Lets the cell import what a command has just installed."""
    own = site.getusersitepackages()
    if site.ENABLE_USER_SITE and own not in sys.path and os.path.isdir(own):
        site.addsitedir(own)
    importlib.invalidate_caches()


def make_shell(runner: Any) -> Shell:
    Shell.runner = runner
    shell: Shell = Shell.instance(
        user_module=runner.main,
        config=Config(HistoryManager={"enabled": False, "hist_file": ":memory:"}),
        colors="nocolor",
        display_page=True,
        display_pub_class=_Publisher,
        displayhook_class=_Hook,
    )
    shell.db = {}
    shell.display_trap.__enter__()  # as during a cell of IPython's, which %%capture relies on
    shell.loop_runner = runner.wait_for
    shell.alias_manager.define_alias("ls", "ls -F")  # IPython's has colours
    shell.events.register("post_execute", display.show_figures)
    shell.record_inputs()
    # Packages ask for a newest version of this one, so a later install must be able to replace it.
    if getattr(sys.modules.get("typing_extensions"), "__file__", "").startswith(imports.BUNDLE):
        del sys.modules["typing_extensions"]
    return shell
