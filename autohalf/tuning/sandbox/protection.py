"""Chooses how trials are kept from the user's files, and explains the writes that it refused."""

import contextlib
import itertools
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...common.errors import CommandError
from .job import NO_SPACE, Job
from .launch import lack_of_space, new_scratch, run_job
from .shadow import NEVER_COPIED
from .uploads.policy import NOTE_PREFIX

EXPOSED = (
    "Trials would run in a copy of the project, and Python's own writes would be thrown away wherever they go. But a "
    "subprocess or C code could change the project's large files and folders, and anything outside the project"
)
_REFUSAL = re.compile(r"Permission denied|Read-only file system|Operation not permitted|autohalf keeps trials from")
_QUOTED_PATH = re.compile(r"['\"‘`]([^'\"’\n]+)['\"’]")
_BARE_PATH = re.compile(r"(\S*/\S+?|\S+?): (?:Permission|Read-only|Operation)")
_NOT_COPIED_UP = "Value too large for defined data type"  # EOVERFLOW
_FOREIGN_OWNER = "without root, it cannot hold changes to what belongs to another user or group"
_OUT_OF_SPACE = re.compile(
    r"^(?!.*(/torch_|shm|[Ss]hared memory)).*(No space left on device|Disk quota exceeded)", re.M
)
_MOST_ENTRIES_CHECKED = 5000
# Neither write would change any content, should the protection fail.
_TEST_WRITES = """
(echo changed > "$0") 2> /dev/null
for path; do
    if [ -d "$path" ]; then mkdir "$path/.autohalf-$$" && rmdir "$path/.autohalf-$$"; else true >> "$path"; fi || exit
done
"""


def choose_protection(wanted: str, project: Path, allow_unprotected: bool) -> str:
    """The first that is seen to work here."""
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
    scratch, places = new_scratch(), _places_to_try(project) if protection == "overlay" else []
    with tempfile.NamedTemporaryFile(prefix="autohalf-") as canary:
        command = ["/bin/sh", "-c", _TEST_WRITES, canary.name, *places]
        job = Job(protection, str(project), str(project), scratch, command, variables={"LC_ALL": "C"})
        outcome = run_job(job, os.environ, timeout=120)
        if outcome.status != 0:
            return _FOREIGN_OWNER if _NOT_COPIED_UP in outcome.output else outcome.output.strip() or "no answer"
        return "it let a write through" if canary.read() else None


def _places_to_try(project: Path) -> list[str]:
    """The project, and the smallest thing in it that a trial may change although it is not wholly the user's."""
    foreign = []
    for path in itertools.islice(_entries_of(project), _MOST_ENTRIES_CHECKED):
        with contextlib.suppress(OSError):
            found = os.lstat(path)
            is_changed = os.access(path, os.W_OK) or path.endswith((".py", ".ipynb"))  # sources are replaced
            is_plain = stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode)
            if (found.st_uid, found.st_gid) != (os.getuid(), os.getgid()) and is_changed and is_plain:
                foreign.append((found.st_size, path))
    return [str(project)] * os.access(project, os.W_OK) + [path for _, path in sorted(foreign)[:1]]


def _entries_of(project: Path) -> Iterator[str]:
    """Breadth first, and without other file systems, which an overlay treats apart."""
    folders = [str(project)]
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name not in NEVER_COPIED and not os.path.ismount(entry.path):
                    folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
                    yield entry.path


def _is_accepted(warning: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print(f"autohalf: {warning}\nGo on? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def held_back_uploads(output: str) -> list[str]:
    """A note for each host that a trial tried to send data to."""
    return [line.removeprefix(NOTE_PREFIX) for line in output.splitlines() if line.startswith(NOTE_PREFIX)]


def refused_write(output: str) -> str | None:
    """What to tell the user, if a trial's output shows a write that could not be thrown away."""
    if NO_SPACE in output or _OUT_OF_SPACE.search(output):
        return lack_of_space()
    for line in reversed(output.splitlines()):
        if _NOT_COPIED_UP in line:
            return f"the overlay refused a write: {_FOREIGN_OWNER}. Pass --protection copy"
        if _REFUSAL.search(line) and (paths := _QUOTED_PATH.findall(line) or _BARE_PATH.findall(line)):
            path = os.path.abspath(paths[-1])
            folder = next(str(folder) for folder in (Path(path), *Path(path).parents) if os.path.isdir(folder))
            if os.access(path if os.path.exists(path) else folder, os.W_OK):
                return (
                    f"a write to {path} could not be thrown away, so it was refused. "
                    f"To let trials really change that folder, pass --allow-write {folder}"
                )
    return None
