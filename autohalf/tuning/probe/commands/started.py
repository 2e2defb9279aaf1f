"""What happens as a Python process of a launch command starts."""

import functools
import getopt
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ....common.after_import import patch_after_import
from ...measurement import Plan, end_job, set_own_rank
from ...sandbox.job import python_module
from ...sandbox.shadow import View
from ..process import protect
from . import FOUND, STARTUP

_PARENT = "AUTOHALF_TRIAL_PARENT"  # how the process was started whose children multiprocessing starts
_PROBE = "autohalf.tuning.probe"


class _Invocation(NamedTuple):
    options: list[str]  # the interpreter's own
    program: list[str]  # a file, or -m or -c with what follows it
    arguments: list[str]


def on_start(plan_path: str) -> None:
    plan = Plan.read(plan_path)
    view, invocation = protect(plan), _invocation()
    if STARTUP not in (path := os.environ.get("PYTHONPATH", "")).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, path]))
    if plan.started is None:
        if not invocation.program[-1].startswith("from multiprocessing."):
            os.environ[_PARENT] = json.dumps(_description(invocation, view))
        patch_after_import("torch", "autograd.backward", functools.partial(_report, plan, view))
    elif _named(invocation.program, view) == plan.started:
        _become_probe(plan_path, plan, invocation, view)


def _invocation() -> _Invocation:
    head = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    given, files = getopt.getopt(head, "bBdEiIOPqRsSuvxVh?X:W:m:c:", ["check-hash-based-pycs=", "version", "help"])
    options = [word for flag, value in given if flag not in ("-m", "-c") for word in (flag, value) if word]
    program = next(([flag, value] for flag, value in given if flag in ("-m", "-c")), files or ["-"])
    return _Invocation(options, program, sys.argv[1:])


def _for_the_user(path: str, view: View | None) -> str:
    real = os.path.realpath(path)
    return view.outside(real) if view else real


def _named(program: list[str], view: View | None) -> list[str]:
    """The same in every trial, whose copies lie in different places."""
    return program if program[0].startswith("-") else [_for_the_user(program[0], view)]


def _description(invocation: _Invocation, view: View | None) -> dict[str, Any]:
    listed = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {
        "python": sys.executable,
        "prefix": sys.prefix,
        "program": _named(invocation.program, view),
        "arguments": [word.replace(view.root, "") if view else word for word in invocation.arguments],
        "folder": _for_the_user(".", view),
        "path": [_for_the_user(entry, view) for entry in listed],
    }


def _report(plan: Plan, view: View | None, *args: Any, **kwargs: Any) -> NoReturn:
    """At the first backward pass. The files are the main one, and those on the stack from the outermost."""
    main = getattr(sys.modules["__main__"], "__file__", None)
    files = [name for name in (main, *(frame.filename for frame in traceback.extract_stack())) if name]
    found = json.loads(os.environ[_PARENT]) | {"files": [_for_the_user(name, view) for name in files]}
    (staged := Path(plan.folder, f"{os.getpid()}.tmp")).write_text(json.dumps(found))
    staged.replace(Path(plan.folder, FOUND))
    end_job()
    os._exit(0)


def _become_probe(plan_path: str, plan: Plan, invocation: _Invocation, view: View | None) -> NoReturn:
    program = invocation.program
    if view:  # the command may name the real project, as in `cd /the/project`
        os.chdir(view.path(os.getcwd(), "change"))
        program = program if program[0].startswith("-") else [view.path(program[0], "read")]
    if (rank := os.environ.get("RANK", "")).isdecimal():
        set_own_rank(int(rank))
    python, *start = python_module(_PROBE)
    words = [*program, *invocation.arguments, *plan.more_arguments]
    os.execv(python, [python, *invocation.options, *start, plan_path, *words])
