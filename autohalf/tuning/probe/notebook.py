"""Runs a notebook's cells in order, as one script, with a stand-in for the IPython shell."""

import ast
import asyncio
import functools
import os
import re
import runpy
import shlex
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

from ...common.after_import import patch_after_import
from ...convert.sources.notebooks import CELL_END, MAGIC, Notebook

_SHELL = "__autohalf_shell__"
_ASSIGNED = re.compile(r"([\w, .]+=\s*)([%!].*)", re.DOTALL)
_VARIABLE = re.compile(r"\$\$|\{\{|\}\}|\$?\{([^{}]+)\}|\$([\w.]*\w)")


def run_notebook(path: str) -> None:
    path = os.path.abspath(path)
    os.chdir(os.path.dirname(path))  # as Jupyter does
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    shell = _Shell(vars(main))
    vars(main).update({_SHELL: shell, "display": lambda *shown, **_: print(*shown), "get_ipython": lambda: shell})
    # Libraries ask too, and must not take the stand-in for a real shell.
    patch_after_import("IPython", "get_ipython", lambda ask: shell if shell.is_asked_by_a_cell() else ask())
    shell.run_cells(path)


class _Shell:
    """Only the magics that later cells depend on take effect. Shell commands run only if their output is kept."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.user_ns = self.user_global_ns = namespace
        self.config: dict[str, Any] = {}
        self._previous_folder = os.getcwd()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Ignored()

    def is_asked_by_a_cell(self) -> bool:
        return sys._getframe(3).f_globals is self.user_ns

    def run_cells(self, path: str) -> None:
        notebook = Notebook(Path(path).read_text(encoding="utf-8-sig"), path)

        def runnable(python: str) -> str:
            return re.sub(MAGIC.format(r"(\d+)"), lambda match: statement(int(match[1])), python)

        def statement(number: int) -> str:
            if number in notebook.awaiting:
                return f"{_SHELL}.run_cell({runnable(notebook.awaiting[number])!r})"
            return "pass" if number in notebook.timed else _statement_for(notebook.magics[number])

        futures = "\n".join(magic for magic in notebook.magics if magic.startswith("from __future__"))
        flags = compile(futures, path, "exec", dont_inherit=True).co_flags & ~0x1FF
        python = runnable(notebook.python).replace(CELL_END, "pass")
        exec(compile(python, path, "exec", flags, dont_inherit=True), self.user_ns)

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def run_cell(self, python: str) -> None:
        code = compile(python, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        if waiting := eval(code, self.user_ns):
            self._loop.run_until_complete(waiting)

    def getoutput(self, command: str) -> list[str]:
        command = _expanded(command, sys._getframe(1))
        return subprocess.getoutput(command).splitlines()

    def magic(self, text: str) -> Any:
        name, _, line = text.lstrip("%").partition(" ")
        return self.run_line_magic(name, line, _stack_depth=2)

    def run_line_magic(self, name: str, line: str = "", _stack_depth: int = 1) -> Any:
        frame = sys._getframe(_stack_depth)
        if name == "time":
            is_expression = isinstance(ast.parse(line.strip()).body[-1], ast.Expr) and ";" not in line
            return (eval if is_expression else exec)(line.strip(), frame.f_globals, frame.f_locals)
        actions = {"cd": self._cd, "env": _env, "set_env": _env, "run": self._run, "pwd": lambda _: os.getcwd()}
        return actions[name](_expanded(line, frame).strip()) if name in actions else None

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        if name in ("time", "capture", "prun"):
            self.run_cell(cell)
        elif name in ("writefile", "file"):
            *options, target = shlex.split(_expanded(line, sys._getframe(1)))
            with open(os.path.expanduser(target), "a" if options else "w", encoding="utf-8") as file:
                file.write(cell if cell.endswith("\n") else f"{cell}\n")

    def _cd(self, line: str) -> None:
        named = re.sub(r"^-q(\s+|$)", "", line).strip("\"'").replace("\\ ", " ") or "~"
        folder, self._previous_folder = self._previous_folder if named == "-" else named, os.getcwd()
        try:
            os.chdir(os.path.expanduser(folder))
        except OSError as error:  # IPython goes on too, which notebooks that were written for Colab rely on
            print(error)

    def _run(self, line: str) -> None:
        words = shlex.split(line)
        options = words[: next(at for at, word in enumerate(words) if not word.startswith("-"))]
        before, sys.argv = sys.argv, words[len(options) :]
        path = sys.argv[0] if os.path.exists(sys.argv[0]) else f"{sys.argv[0]}.py"
        shared = self.user_ns if "-i" in options else None
        try:
            if "-m" in options:
                defined = runpy.run_module(sys.argv[0], shared, "__main__")
            elif path.endswith(".ipynb"):
                return self.run_cells(path)
            else:
                defined = runpy.run_path(path, shared, "__main__")
        finally:
            sys.argv = before
        return self.user_ns.update({name: value for name, value in defined.items() if not name.startswith("__")})


class _Ignored:
    """Whatever else a cell asks of the shell, such as `system(...)` or `events.register(...)`."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> "_Ignored":
        return self


def _statement_for(magic: str) -> str:
    if magic.lstrip().startswith("%%"):
        first, _, cell = magic.lstrip().partition("\n")
        name, _, line = first.strip()[2:].partition(" ")
        return f"{_SHELL}.run_cell_magic({name!r}, {line!r}, {cell!r})" if cell else "pass"
    target, text = assigned.groups() if (assigned := _ASSIGNED.fullmatch(magic)) else ("", magic)
    text = text.replace("\\\n", " ")
    if "\n" in text.rstrip():  # a cell that is not Python
        return "pass"
    if text.startswith("!"):
        return f"{target}{_SHELL}.getoutput({text[1:]!r})" if target else "pass"
    return f"{target}{_SHELL}.magic({text!r})" if re.match(r"%(?!time\b)|(cd|env|set_env|run)\b", text) else "pass"


def _env(line: str) -> Any:
    if match := re.fullmatch(r"([^\s=]+)\s*[=\s]\s*(.*)", line):
        return os.environ.update({match[1]: match[2]})
    return os.environ.get(line) if line else dict(os.environ)


def _expanded(line: str, frame: types.FrameType) -> str:
    """`{expression}` and `$name` stand for their values. As in IPython, one that fails leaves the line as it is."""

    def value(match: re.Match) -> str:
        code = match[1] or match[2]
        return str(eval(code, frame.f_globals, frame.f_locals)) if code else match[0][0]

    try:
        return _VARIABLE.sub(value, line)
    except Exception:
        return line
