"""What the tuner hands to a supervisor."""

import os
import shutil
import sys
from dataclasses import dataclass, field

SETUP_FAILED = 97  # the supervisor's exit status when the protection could not be put in place
DEVICES = ("/dev", "/proc")  # always writable: the GPU, and the shared memory of loader workers
NO_SPACE = "autohalf: no space is left in the temporary folder"
LEAST_SPACE = 1 << 20
PAUSE, RESUME = b"p", b"r"  # on the supervisor's standard input, where it repeats each once that is done


@dataclass(frozen=True)
class Job:
    protection: str  # "overlay", "copy" (held by Landlock or macOS's sandbox) or "unenforced" (the copy alone)
    project: str
    folder: str  # the current one
    scratch: str  # deleted when the job ends
    command: list[str]  # relative to `folder`
    kept: list[str] = field(default_factory=list)  # where changes are real: caches, results, what the user allows
    sources: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)  # the user's own, which follow the command
    replacements: dict[str, str] = field(default_factory=dict)  # source file -> file that holds its converted text
    downloads: dict[str, str] = field(default_factory=dict)  # where the script looks -> what an earlier run fetched
    variables: dict[str, str] = field(default_factory=dict)  # added to the environment


def copy_root(scratch: str) -> str:
    return os.path.join(scratch, "copy")


def is_full(folder: str) -> bool:
    return shutil.disk_usage(folder).free < LEAST_SPACE


def python_module(name: str) -> list[str]:
    """Like `python -m`, without searching the user's folder: it may hold a `random.py`."""
    start = f"import sys; sys.path[0] = sys.prefix; import runpy; runpy.run_module({name!r}, run_name='__main__')"
    return [sys.executable, "-c", start]
