"""Runs the script as `python SCRIPT ARGS` would, with the watcher attached as soon as torch is imported."""

import os
import re
import runpy
import sys
import tempfile
import traceback
import types
from pathlib import Path
from typing import Any, NoReturn

from ...common.after_import import patch
from ..measurement import Measurement, Plan, note_job
from .notebook import run_notebook
from .process import Probe

_PLUMBING = (os.path.dirname(__file__), os.__file__, os.path.join(os.path.dirname(os.__file__), "_collections_abc"))
_READ_AT_IMPORT = re.compile(r"OMP_|MKL_|KMP_|OPENBLAS_|CUDA_|CUBLAS|CUDNN|NVIDIA_|HIP_|(PY)?TORCH|TRITON_|ATEN_|DNNL_")


def run_forked(command: list[str]) -> NoReturn:
    """In a fork of a process that has imported torch, in place of starting the probe with `command`."""
    tempfile.tempdir = None
    sys.path[1:1] = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    sys.path_importer_cache.clear()
    run(command[command.index("-c") + 2 :])


def run(words: list[str]) -> NoReturn:
    """`words` are the plan's file, then what would follow `python`."""
    plan, command, measurement = Plan.read(words[0]), words[1:], Measurement()
    note_job()
    is_module, is_code = command[0] == "-m", command[0] == "-c"
    sys.argv = ["-c", *command[2:]] if is_code else command[is_module:]
    sys.path[0] = os.getcwd() if is_module or is_code else os.path.dirname(os.path.realpath(command[0]))
    sys.path += [os.path.abspath("src")] if is_module else []
    if "torch" in sys.modules:
        measurement.needs_own_start = _shadows_loaded_module(sys.path[0])
        _note_late_settings(measurement)
    # A launch command may first run the same script for another purpose, such as preparing the data.
    Probe(plan, measurement).watch(lambda: _execute(command), must_train=plan.started is None)
    raise SystemExit


def _execute(command: list[str]) -> None:
    if command[0] == "-m":
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    elif command[0] == "-c":
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(command[1], vars(main))
    elif command[0].endswith(".ipynb"):
        run_notebook(command[0])
    else:
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")


def _note_late_settings(measurement: Measurement) -> None:
    """The script's own, that is. Libraries set such variables too, and know that torch is loaded."""

    def note_and_set(putenv: Any, name: Any, value: Any) -> None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        setter = next((file for file in files if not file.startswith(("<frozen", *_PLUMBING))), "")
        is_new = os.environ.get(os.fsdecode(name)) != os.fsdecode(value)
        if is_new and _READ_AT_IMPORT.match(os.fsdecode(name)) and not re.search(r"(site|dist)-packages", setter):
            measurement.needs_own_start = True
        putenv(name, value)

    patch(os, "putenv", note_and_set)


def _shadows_loaded_module(folder: str) -> bool:
    names = {path.stem for path in Path(folder).glob("*.py")} | {
        p.parent.name for p in Path(folder).glob("*/__init__.py")
    }
    return bool(names & (sys.modules.keys() - {"__main__", "autohalf"}))
