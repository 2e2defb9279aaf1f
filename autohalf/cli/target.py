"""What `tune` and `explain` are to run: a script, or a launch command and the script that it starts."""

import argparse
import contextlib
import dataclasses
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autohalf_rules.analysis.patterns.division import own_process_group

from ..common.errors import CommandError, UnusableInput
from ..convert.conversion import Converter
from ..convert.output.terminal import say
from ..recipe import Recipe
from ..tuning.request import Request
from ..tuning.sandbox.protection import choose_protection
from ..tuning.search.budget import Budget, OutOfTime
from ..tuning.search.discovery import discover
from ..tuning.search.runner import begin_importing_torch
from .convert import checked_rules, converter_for, named_scripts, needed_for_float8, stated_settings

_NEVER_SEARCHED = ("dtype", "black_list", "white_list", "audit", "ddp", "fsdp")  # `base` alone holds them


class Target(NamedTuple):
    converter: Converter
    request: Request
    protection: str | None  # if it had to be chosen already
    budget: Budget


def target_of(arguments: argparse.Namespace) -> Target:
    stated = stated_settings(arguments) | ({"takeover": True} if arguments.keep_precision is False else {})
    stated |= {} if arguments.plain else needed_for_float8(Recipe.from_dict(stated), stated)
    options = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(Request)}
    options["storage"] = options["storage"] or os.environ.get("AUTOHALF_STORAGE")
    given: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in options.items() if v}
    request = Request(pinned=tuple(name for name in stated if name not in _NEVER_SEARCHED), **given)
    budget, protection = Budget(request.time_budget), None
    if arguments.script_arguments and not arguments.scripts and not arguments.module:
        checked_rules([*(arguments.select or ()), *(arguments.ignore or ())])  # before anything runs
        protection = choose_protection(request.protection, Path.cwd(), request.allow_unprotected)
        converter, request = _started_by_the_command(arguments, request, protection, budget)
    else:
        begin_importing_torch(request)
        converter = converter_for(named_scripts(arguments)[0], arguments)
    earlier = converter.earlier_recipe()
    base = Recipe.from_dict({name: getattr(earlier, name, False) for name in ("ddp", "fsdp")} | stated)
    return Target(converter, dataclasses.replace(request, base=base), protection, budget)


def _started_by_the_command(
    arguments: argparse.Namespace, request: Request, protection: str, budget: Budget
) -> tuple[Converter, Request]:
    command = request.script_arguments
    if request.nproc_per_node:
        raise UnusableInput("--nproc-per-node is for a script; a command starts its own ranks, as with torchrun")
    say(f"Running `{shlex.join(command)}` up to its first backward pass, to find the training script.")
    try:
        found = discover(command, request, protection, budget)
    except OutOfTime:
        raise CommandError("the time budget ended before the command began to train") from None
    named = argparse.Namespace(**vars(arguments) | {"module": found.script if found.is_module else None})
    # Its imports are followed along the path that the command gives it.
    with _python_path(found.python_path):
        converter = converter_for(found.script, named)
    say(f"It trains with: {shlex.join([*converter.project.command, *found.arguments])}")
    return converter, dataclasses.replace(request, script_arguments=found.arguments, launch=found.launch)


@contextlib.contextmanager
def _python_path(folders: list[str]) -> Iterator[None]:
    own, os.environ["PYTHONPATH"] = os.environ.get("PYTHONPATH"), os.pathsep.join(folders)
    try:
        yield
    finally:
        del os.environ["PYTHONPATH"]
        os.environ.update({} if own is None else {"PYTHONPATH": own})


def require_runnable(converter: Converter, request: Request, protection: str | None) -> str:
    """Fails before any trial runs. Returns the protection, which is chosen here unless it is given."""
    converter.convert(request.base)
    if not converter.trains:
        raise CommandError("this times training steps, and the script has no backward call; use convert for inference")
    for file in converter.project.files.values():
        # The converted text is written over the source, inside the protection.
        if folder := next(filter(file.path.is_relative_to, request.allow_write), None):
            raise UnusableInput(f"--allow-write {folder} would let trials replace {file.name}; name a smaller folder")
    protection = protection or choose_protection(request.protection, converter.project.root, request.allow_unprotected)
    earlier, analysis = converter.earlier_recipe(), converter.analysis
    if request.nproc_per_node and not ((earlier and earlier.ddp) or analysis.drivers or own_process_group(analysis)):
        raise CommandError("the script runs as one process; `autohalf convert --ddp --write` prepares it for torchrun")
    return protection
