"""Carries the guard into the processes that a trial starts, through PYTHONPATH and PATH."""

import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from ....common.after_import import patch_after_import
from . import loggers, policy

STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_PYTHON_VARIABLE = "AUTOHALF_TRIAL_PYTHON"


def prepare(folder: str) -> None:
    """Makes the folder for a trial's notes and stand-in programs, and has this process's children use it."""
    from .programs import HOSTS

    # Links, because nothing may be run from the temporary folder of some machines.
    if not os.access(stand_in := os.path.join(STARTUP, "program.sh"), os.X_OK):
        raise PermissionError(f"{stand_in} is not executable; install autohalf again")
    os.makedirs(os.path.join(folder, "bin"))
    for name in filter(shutil.which, HOSTS):
        os.symlink(stand_in, os.path.join(folder, "bin", name))
    os.environ.update({policy.FOLDER_VARIABLE: folder, _PYTHON_VARIABLE: sys.executable} | loggers.variables())
    os.environ.update(_guarded(os.environ, _own_variables()))


def _own_variables() -> dict[str, str]:
    names = (policy.FOLDER_VARIABLE, _PYTHON_VARIABLE, "AUTOHALF_ALLOW_UPLOAD")
    return {name: os.environ[name] for name in names if name in os.environ}


def _guarded(environment: Mapping, own: dict[str, str]) -> dict[str, str]:
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()} | own
    programs = os.path.join(own[policy.FOLDER_VARIABLE], "bin")
    for name, first, default in (("PYTHONPATH", STARTUP, ""), ("PATH", programs, os.defpath)):
        if (entries := variables.get(name, default)).split(os.pathsep)[0] != first:
            variables[name] = os.pathsep.join(filter(None, [first, entries]))
    return variables


def guard_children() -> None:
    """Also those that the script gives an environment of its own, or names by their full path."""
    own = _own_variables()

    def start(initialise: Any, process: Any, args: Any, *more: Any, **options: Any) -> Any:
        if len(more) < 10:  # `env` is Popen's eleventh parameter
            options["env"] = _guarded(os.environ if options.get("env") is None else options["env"], own)
        if isinstance(args, list | tuple) and args and not options.get("shell"):
            program, *words = map(os.fsdecode, args)
            stand_in = os.path.join(own[policy.FOLDER_VARIABLE], "bin", os.path.basename(program))
            if os.path.isabs(program) and os.path.lexists(stand_in) and "env" in options:
                args, options["env"]["AUTOHALF_TRIAL_PROGRAM"] = [stand_in, *words], program
        return initialise(process, args, *more, **options)

    if policy.FOLDER_VARIABLE in own:
        patch_after_import("subprocess", "Popen.__init__", start)


def run_unless_it_uploads(stand_in: str, words: list[str]) -> NoReturn:
    """A command that is held back ends with status 0, so that the script runs on."""
    import signal

    from .programs import is_held_back

    def is_real(path: str | None) -> bool:
        return path is not None and not os.path.samefile(path, stand_in)

    found = (shutil.which(os.path.basename(stand_in), path=folder or ".") for folder in os.get_exec_path())
    program = next(filter(is_real, [os.environ.pop("AUTOHALF_TRIAL_PROGRAM", None), *found]), None)
    if program is None:
        print(f"{os.path.basename(stand_in)}: command not found", file=sys.stderr)
        sys.exit(127)
    if is_held_back(program, words):
        sys.exit(0)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(program, [program, *words])
