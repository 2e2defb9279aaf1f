"""Chooses how trials are kept from the user's files, and explains the writes that it refused."""

import os
import re
import sys
import tempfile
from pathlib import Path

from ...common.errors import CommandError
from .job import Job
from .launch import new_scratch, run_job

EXPOSED = (
    "Trials would run in a copy of the project, and Python's own writes would be thrown away wherever they go. But a "
    "subprocess or C code could change the project's large files and folders, and anything outside the project"
)
_REFUSAL = re.compile(r"Permission denied|Read-only file system|Operation not permitted|autohalf keeps trials from")
_QUOTED_PATH = re.compile(r"['\"‘`]([^'\"’\n]+)['\"’]")
_BARE_PATH = re.compile(r"(\S*/\S+?|\S+?): (?:Permission|Read-only|Operation)")


def choose_protection(wanted: str, project: Path, allow_unprotected: bool) -> str:
    """The first that is seen to work here."""
    if os.name != "posix":
        raise CommandError("tune needs Linux or macOS; on Windows, run it in WSL")
    failures = []
    for protection in {"auto": ("overlay", "copy"), "unenforced": ()}.get(wanted, (wanted,)):
        if (failure := _failure(protection, project)) is None:
            return protection
        failures.append(f"{protection}: {failure}")
    if wanted == "overlay":
        raise CommandError(f"this machine allows no overlay ({failures[0]}); try --protection copy")
    warning = f"the kernel will not keep trials from your files ({'; '.join(failures) or 'as you asked'}). {EXPOSED}."
    if not allow_unprotected and not _is_accepted(warning):
        raise CommandError(f"{warning} To accept that, pass --allow-unprotected")
    return "unenforced"


def _failure(protection: str, project: Path) -> str | None:
    """A job tries to overwrite a file of ours. It has to run, and the file has to survive."""
    with tempfile.NamedTemporaryFile(prefix="autohalf-") as canary:
        command = ["/bin/sh", "-c", '(echo changed > "$0") 2> /dev/null; true', canary.name]
        outcome = run_job(Job(protection, str(project), str(project), new_scratch(), command), os.environ, timeout=120)
        if outcome.status != 0:
            return outcome.output.strip() or "no answer"
        return "it let a write through" if canary.read() else None


def _is_accepted(warning: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print(f"autohalf: {warning}\nGo on? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def refused_write(output: str) -> str | None:
    """What to tell the user, if a trial's output shows a write that could not be thrown away."""
    for line in reversed(output.splitlines()):
        if _REFUSAL.search(line) and (paths := _QUOTED_PATH.findall(line) or _BARE_PATH.findall(line)):
            path = os.path.abspath(paths[-1])
            folder = next(str(folder) for folder in (Path(path), *Path(path).parents) if os.path.isdir(folder))
            if os.access(path if os.path.exists(path) else folder, os.W_OK):
                return (
                    f"a write to {path} could not be thrown away, so it was refused. "
                    f"To let trials really change that folder, pass --allow-write {folder}"
                )
    return None
