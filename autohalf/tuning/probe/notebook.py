"""Runs a notebook's cells in order, as one script. Of its magics, only %time, %cd and %env take effect."""

import os
import re
import sys
import types
from pathlib import Path

from ...convert.sources.notebooks import CELL_END, MAGIC, Notebook


def run_notebook(path: str) -> None:
    notebook = Notebook(Path(path).read_text(encoding="utf-8-sig"), path)
    python, futures = notebook.python.replace(CELL_END, "pass"), []
    for number, magic in enumerate(notebook.magics):
        python = python.replace(MAGIC.format(number), _statement_for(magic))
        futures += [magic] if magic.startswith("from __future__") else []
    os.chdir(os.path.dirname(path := os.path.abspath(path)))  # as Jupyter does
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["display"] = print
    flags = compile("\n".join(futures), path, "exec", dont_inherit=True).co_flags
    exec(compile(python, path, "exec", flags & ~0x1FF, dont_inherit=True), vars(main))


def _statement_for(magic: str) -> str:
    if match := re.fullmatch(r"%?cd +(.+)", magic):
        return f"__import__('os').chdir({os.path.expanduser(match[1].strip(chr(34) + chr(39) + ' '))!r})"
    if match := re.fullmatch(r"%env +(\w+) *[= ] *(.*)", magic):
        return f"__import__('os').environ.update({{{match[1]!r}: {match[2]!r}}})"
    return "pass"
