"""A trial runs a notebook's cells as IPython would."""

import os
import sys
from pathlib import Path

import pytest

from autohalf.tuning.probe.notebook import run_notebook
from convert.sources.test_notebooks import notebook

CASES = {
    "timed assignment": (["def f(): return 1, 2", "a, b = %time f()", "x = a + b"], 3),
    "timed in a function": (["def f(n):\n    y = %time n + 1\n    return y", "x = f(1)"], 2),
    "indented cell": (["  x = 1\n  if x:\n      %time x = 2\n"], 2),
    "await": (["import asyncio\nasync def f(): return 4", "%env V=1\nawait asyncio.sleep(0)\nx = await f()"], 4),
    "cd to a variable": (["p = 'my data'", "%cd {p}", "x = open('here').read()"], "found"),
    "quiet cd and back": (["%cd -q 'my data'\n%cd -\n%cd -q my\\ data", "x = open('here').read()"], "found"),
    "cd without a percent sign": (["cd my data", "pwd", "ls -l", "x = open('here').read()"], "found"),
    "cd to nowhere": (["%cd /content/drive/nowhere", "x = open('my data/here').read()"], "found"),
    "pwd": (["p = %pwd", "import os; x = p == os.getcwd()"], True),
    "env": (["v = 7", "%env V=$v-{v + 1}-$$", "x = %env V"], "7-8-$"),
    "get_ipython": (["get_ipython().run_line_magic('cd', 'my data')\nget_ipython().system('rm here')", "x = open('here').read()"], "found"),
    "kept output of a command": (["w = 'a'\nx = !echo {w}; echo b"], ["a", "b"]),
    "written file": (["%%writefile made.py\nx = 5", "%run made.py"], 5),
    "other languages": (["x = 1", "%%bash\nrm -r 'my data'", "!rm -r 'my data'", "open('my data/here').close()"], 1),
}  # fmt: skip


@pytest.mark.parametrize(("cells", "expected"), CASES.values(), ids=CASES)
def test_cells(cells, expected, project, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("V", "")
    os.mkdir("my data")
    Path("my data/here").write_text("found")
    Path("work.ipynb").write_text(notebook(cells))
    run_notebook("work.ipynb")
    assert sys.modules["__main__"].x == expected
