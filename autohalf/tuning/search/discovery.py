"""Runs a launch command up to its first backward pass, to learn which script it trains with."""

import importlib.metadata
import json
import os
import shlex
import shutil
import sys
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import __version__
from ...common import state_folder
from ...common.errors import CommandError, UnusableInput
from ..measurement import Plan
from ..probe.commands import FOUND
from ..request import Launch, Request
from ..sandbox.job import SETUP_FAILED
from ..sandbox.launch import Outcome
from ..sandbox.protection import refused_write
from ..sandbox.supervisor import remove_tree
from ..storage.store import read_json
from . import runner
from .budget import Budget
from .jobs import Jobs, last_lines, launcher

_OUR_FOLDER = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Discovery:
    script: str  # a file, or a module's name
    is_module: bool
    arguments: tuple[str, ...]
    python_path: list[str]
    launch: Launch | None  # None: the command is this interpreter with the script, so trials can do without it


def discover(command: Sequence[str], request: Request, protection: str, budget: Budget) -> Discovery:
    if not shutil.which(command[0]):
        hint = " To name a script, put it before the --." if command[0].endswith((".py", ".ipynb")) else ""
        raise UnusableInput(f"{command[0]} is not a command that can be run.{hint}")
    folder = state_folder.new_entry("runs")
    try:
        jobs = Jobs(request, protection, Path.cwd(), folder / "cache")
        _, outcome = jobs.run(
            folder, launcher(command, Plan()), runner.trial_environment(), request.trial_timeout, budget
        )
        if (found := read_json(folder / FOUND)) is None:
            raise CommandError(f"{shlex.join(command)} {_silence(outcome, request)}{last_lines(folder / 'output.txt')}")
    finally:
        remove_tree(folder)
    _require_watchable(found)
    program, arguments, is_here = tuple(found["program"]), tuple(found["arguments"]), found["folder"] == os.getcwd()
    file = _entry_file(found)
    is_main = file == found["files"][0]
    is_module = is_main and is_here and program[0] == "-m" and _is_in_this_folder(program[1], Path(file))
    written = list(program) if is_module else [command[1] if len(command) > 1 else ""]
    is_direct = (
        found["prefix"] == sys.prefix
        and os.path.basename(command[0]).startswith("python")
        and list(command[1:]) == [*written, *arguments]
        and (is_module or os.path.realpath(written[0]) == file)
    )
    launch = None if is_direct else Launch(tuple(command), found["python"], program)
    return Discovery(program[1] if is_module else file, is_module, arguments, found["path"], launch)


def _silence(outcome: Outcome, request: Request) -> str:
    if outcome.status == SETUP_FAILED:
        return "could not be isolated, so it was not run"
    if outcome.status is None:
        return f"did not train within {request.trial_timeout:g} s. If it is only slow to start, raise --trial-timeout"
    ending = f"failed with status {outcome.status}" if outcome.status else "ended"
    refusal = refused_write(outcome.output)
    return f"{ending} before any Python process of it made a backward pass{f': {refusal}' if refusal else ''}"


def _require_watchable(found: dict[str, Any]) -> None:
    if "unwatched" in found:
        raise CommandError(
            f"`{found['unwatched'][:200]}` was started without the PYTHONPATH that trials set, so it could not be "
            "watched and was stopped. Add to that variable instead of replacing it, as in "
            'PYTHONPATH="lib:$PYTHONPATH", and do without python -I and -E'
        )
    if "lacks_autohalf" in found:
        python = found["python"]
        pip = [python, "-m", "pip", "install"] if found["has_pip"] else ["uv", "pip", "install", "--python", python]
        raise CommandError(
            f"the command runs {python}, whose environment lacks this version of autohalf. Trials and the converted "
            f"script need it there. To install it:\n  {shlex.join([*pip, _requirement()])}"
        )
    if found["program"] == ["-"]:
        raise CommandError("the command gives Python its program on standard input; put that in a file")


def _requirement() -> str:
    """Where this installation came from, as pip has recorded it."""
    records = (found.read_text("direct_url.json") for found in importlib.metadata.distributions(name="autohalf"))
    if (origin := json.loads(next(records, None) or "null")) is None:
        return f"autohalf=={__version__}"
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    url = urllib.parse.urlsplit(origin["url"])
    return urllib.parse.unquote(url.path) if url.scheme == "file" else origin["url"]


def _entry_file(found: dict[str, Any]) -> str:
    """The main file, or for a console script the outermost of the project's own that was running."""
    for number, path in enumerate(map(Path, found["files"])):
        is_installed = {"site-packages", "dist-packages"} & set(path.parts) or path.is_relative_to(_OUR_FOLDER)
        is_script = number == 0 and found["program"] == [str(path)]
        if path.suffix == ".py" and not is_installed and (is_script or _is_the_projects(path, found["prefix"])):
            return str(path)
    raise CommandError(
        f"{shlex.join(found['program'])} trains, but with no Python file of the current folder. autohalf does not edit "
        "installed packages: install the project with `pip install -e .`, and run this from its folder"
    )


def _is_the_projects(path: Path, prefix: str) -> bool:
    in_environment = path.is_relative_to(prefix) and not Path.cwd().is_relative_to(prefix)
    return path.is_relative_to(Path.cwd()) and path.is_file() and not in_environment


def _is_in_this_folder(module: str, file: Path) -> bool:
    """Where `-m` of the commands looks for it."""
    stems = (Path.cwd() / top / module.replace(".", "/") for top in ("", "src"))
    return any(file in (stem.with_suffix(".py"), stem / "__main__.py") for stem in stems)
