"""Runs the script as `python SCRIPT ARGS` would, with the watcher attached as soon as the script imports torch."""

import argparse
import importlib.abc
import importlib.util
import json
import os
import random
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..measurement import Measurement, Plan

SEED = 0


class _AfterImport(importlib.abc.MetaPathFinder):
    """The script imports the package itself, because it may first set variables such as OMP_NUM_THREADS."""

    def __init__(self, name: str, callback: Callable[[Any], object]) -> None:
        self.name, self.callback, self.searching = name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_call(module: Any) -> None:
                execute(module)
                self.callback(module)

            spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec


def _note_integer_flags(measurement: Measurement) -> None:
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_note(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        parsed, rest = parse(parser, *args, **kwargs)
        for action in parser._actions:
            value = getattr(parsed, action.dest, None)
            if action.option_strings and action.nargs is None and type(value) is int:
                measurement.flags[max(action.option_strings, key=len)] = value
        return parsed, rest

    argparse.ArgumentParser.parse_known_args = parse_and_note  # type: ignore[assignment]


def main() -> None:
    plan = Plan(**json.loads(Path(sys.argv[1]).read_text()))
    script, *arguments = sys.argv[2:]
    measurement, watchers, process = Measurement(), [], os.getpid()

    def attach(torch: Any) -> None:
        from .watcher import Watcher

        torch.manual_seed(SEED)
        watchers.append(Watcher(plan, measurement))

    if plan.writable is not None:
        from ..sandbox.write_guard import refuse_writes_outside

        refuse_writes_outside(plan.writable)
    random.seed(SEED)
    _note_integer_flags(measurement)
    sys.meta_path[:0] = [_AfterImport("torch", attach), _AfterImport("numpy.random", lambda module: module.seed(SEED))]
    sys.argv, sys.path[0] = [script, *arguments], os.path.dirname(os.path.realpath(script))
    try:
        runpy.run_path(os.path.abspath(script), run_name="__main__")
    except SystemExit as request:
        if os.getpid() != process:
            raise
        if request.code not in (None, 0):
            measurement.error = f"it exited with: {request.code}"
    except BaseException as error:
        traceback.print_exc()
        measurement.error = "".join(traceback.format_exception_only(error)).strip()
        measurement.out_of_memory = isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__
    if watchers:
        watchers[0].finish()
    measurement.deliver(plan)


main()
