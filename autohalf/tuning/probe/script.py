"""Runs the script as `python SCRIPT ARGS` would, with the watcher attached as soon as torch is imported."""

import argparse
import json
import os
import re
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, NoReturn

from ...common.after_import import after_import, patch, patch_after_import
from ..measurement import Measurement, Plan, own_rank
from ..sandbox import redirect, write_guard
from ..sandbox.shadow import View
from . import services
from .file_survey import FileSurvey
from .notebook import run_notebook
from .seeds import Seeds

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
    plan, command = Plan(**json.loads(Path(words[0]).read_text())), words[1:]
    measurement, watchers, process = Measurement(), [], os.getpid()
    is_module = command[0] == "-m"
    sys.argv = command[is_module:]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))
    sys.path += [os.path.abspath("src")] if is_module else []
    if "torch" in sys.modules:
        measurement.needs_own_start = _shadows_loaded_module(sys.path[0])
        _note_late_settings(measurement)

    view = View(plan.copy, plan.writable) if plan.copy else None
    if view:
        redirect.install(view, plan.project)
        write_guard.refuse_writes_outside(plan.writable)
    survey = FileSurvey(plan, measurement, view) if plan.survey and not own_rank() else None
    seeds = Seeds([] if own_rank() else plan.seeds, measurement.seeds)

    def attach(torch: Any) -> None:
        from .watcher import Watcher

        watchers.append(Watcher(plan, measurement, seeds, survey.finish if survey else lambda: None))

    services.keep_off()
    _note_integer_flags(measurement)
    after_import("torch", attach)
    try:
        if is_module:
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        elif command[0].endswith(".ipynb"):
            run_notebook(command[0])
        else:
            runpy.run_path(os.path.abspath(command[0]), run_name="__main__")
    except SystemExit as request:
        if os.getpid() != process:
            _leave_child(request)
        if request.code not in (None, 0):
            measurement.error = f"it exited with: {request.code}"
    except BaseException as error:
        traceback.print_exc()
        measurement.error = "".join(traceback.format_exception_only(error)).strip()
        lacks_memory = "OutOfMemory" in type(error).__name__ or "can't allocate memory" in measurement.error
        measurement.out_of_memory = isinstance(error, MemoryError) or lacks_memory
    if os.getpid() != process:
        _leave_child(SystemExit(bool(measurement.error)))
    if watchers:
        watchers[0].finish()
    measurement.deliver(plan)


def _leave_child(request: SystemExit) -> NoReturn:
    """A process that the script forked has no result to give."""
    os._exit(request.code if isinstance(request.code, int) else bool(request.code))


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


def _note_integer_flags(measurement: Measurement) -> None:
    def parse_and_note(parse: Any, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        parsed, rest = parse(parser, *args, **kwargs)
        for action in parser._actions:
            value = getattr(parsed, action.dest, None)
            if action.option_strings and action.nargs is None and type(value) is int:
                measurement.flags[max(action.option_strings, key=len)] = value
        return parsed, rest

    def invoke_and_note(invoke: Any, command: Any, context: Any) -> Any:
        for option in command.params:
            if option.param_type_name == "option" and type(value := context.params.get(option.name)) is int:
                measurement.flags[max(option.opts, key=len)] = value
        return invoke(command, context)

    patch(argparse.ArgumentParser, "parse_known_args", parse_and_note)
    patch_after_import("click", "Command.invoke", invoke_and_note)
